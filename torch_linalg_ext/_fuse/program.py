"""A program: a function's graph, and the derivatives that are taken of it. Exported models store its text.

    {"version": 1, "name": "update", "strict": false, "graph": {...}, "derivatives": [[kind, wrt, of], ...]}

Each derivative acts on the function so far; `wrt` lists inputs and `of` lists outputs. A "vjp" takes that
function's inputs and then cotangents of those outputs, and returns gradients for those inputs. A "jvp" takes
its inputs and then tangents of those inputs, and returns tangents of those outputs.

The text names ops only. Tapes are made from it where it runs, so they can change between releases.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .graph import Graph
from .limits import Unsupported
from .lowering import Lowering
from .memory import stand_in
from .scalars import Scalars

VERSION = 1

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Derivative(NamedTuple):
    kind: str
    wrt: tuple[int, ...]
    of: tuple[int, ...]


class Lowered(NamedTuple):
    scalars: Scalars
    outputs: list[list[int]]


class Program:
    def __init__(self, name: str, strict: bool, graph: Graph, derivatives: Sequence[Derivative] = ()) -> None:
        self.name, self.strict, self.graph, self.derivatives = name, strict, graph, tuple(derivatives)
        self.inputs, self.outputs = graph.inputs, graph.outputs
        for kind, wrt, of in derivatives:
            inputs, outputs = [self.inputs[i] for i in wrt], [self.outputs[i] for i in of]
            given, self.outputs = {"vjp": (outputs, inputs), "jvp": (inputs, outputs)}[kind]
            self.inputs = self.inputs + given
        self.ranks = tuple(len(slot.shape) for slot in self.inputs)
        self.tapes: dict[Any, Any] = {}  # execution.py's cache
        self._derived: dict[Derivative, Program] = {}

    def derived(self, derivative: Derivative) -> "Program":
        if derivative not in self._derived:
            derivatives = (*self.derivatives, derivative)
            self._derived.setdefault(derivative, Program(self.name, self.strict, self.graph, derivatives))
        return self._derived[derivative]

    @functools.cached_property
    def text(self) -> str:
        stored = {"version": VERSION, "name": self.name, "strict": self.strict}
        return json.dumps(
            stored | {"graph": self.graph.stored, "derivatives": self.derivatives}, separators=(",", ":")
        )

    def function(self, *, mapped: bool) -> Function:
        """The program on one item, in torch's ops."""
        function: Function = functools.partial(self.graph.run, mapped=mapped)
        # torch.func takes seconds to import, and plain autograd serves where nothing else is nested.
        plain = not mapped and all(kind == "vjp" for kind, _, _ in self.derivatives)
        for depth, (kind, wrt, of) in enumerate(self.derivatives, 1):
            if plain:
                function = functools.partial(_plain_vjp, function, wrt, of, depth < len(self.derivatives))
            else:
                function = functools.partial(_vjp if kind == "vjp" else _jvp, function, wrt, of)
        return function

    def lowered(self) -> Lowered:
        """It must be called in isolation."""
        lowering = Lowering(quiet=bool(self.derivatives))  # a derivative's forward pass has raised already
        inputs = [stand_in(*slot) for slot in self.inputs]
        for x in inputs:
            lowering.memory.add_input(x)
        with lowering:
            outputs = self.function(mapped=False)(inputs)
        arrays = [lowering.memory.read(y.detach()).keep_exact() for y in outputs]
        if [(y.shape, y.dtype) for y in arrays] != self.outputs:
            raise Unsupported("its outputs do not have the shapes and dtypes that it declares")
        return Lowered(lowering.scalars, [y.words for y in arrays])


@functools.lru_cache(256)
def parse(text: str) -> Program:
    try:
        stored = json.loads(text)
        version = stored["version"]
        if version == VERSION:
            derivatives = [Derivative(kind, tuple(wrt), tuple(of)) for kind, wrt, of in stored["derivatives"]]
            return Program(str(stored["name"]), bool(stored["strict"]), Graph(stored["graph"]), derivatives)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RuntimeError(f"fuse: the stored program is not valid: {error!r}") from error
    raise RuntimeError(
        f"fuse: the stored program has format {version!r}, but this torch_linalg_ext reads format {VERSION}"
    )


def _restricted(function: Function, inputs: Sequence[Tensor], wrt: Sequence[int], of: Sequence[int]) -> Any:
    """Some of the outputs, as a function of some of the inputs."""

    def restricted(*some: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wrt, some, strict=True))
        outputs = function([replaced.get(i, x) for i, x in enumerate(inputs)])
        return tuple(outputs[i] for i in of)

    return restricted


def _vjp(function: Function, wrt: Sequence[int], of: Sequence[int], inputs: Sequence[Tensor]) -> Any:
    primals, cotangents = inputs[: -len(of)], tuple(inputs[-len(of) :])
    return torch.func.vjp(_restricted(function, primals, wrt, of), *(primals[i] for i in wrt))[1](cotangents)


def _jvp(function: Function, wrt: Sequence[int], of: Sequence[int], inputs: Sequence[Tensor]) -> Any:
    primals, tangents = inputs[: -len(wrt)], tuple(inputs[-len(wrt) :])
    return torch.func.jvp(_restricted(function, primals, wrt, of), tuple(primals[i] for i in wrt), tangents)[
        1
    ]


def _plain_vjp(
    function: Function, wrt: Sequence[int], of: Sequence[int], nested: bool, inputs: Sequence[Tensor]
) -> Any:
    primals, cotangents = inputs[: -len(of)], inputs[-len(of) :]
    some = [
        x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in (primals[i] for i in wrt)
    ]
    outputs = _restricted(function, primals, wrt, of)(*some)
    pairs = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in some]
    outputs, cotangents = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, some, cotangents, create_graph=nested, materialize_grads=True)
