"""A program: a function's graph, and the derivatives that are taken of it. Exported models store its text.

    {"version": 2, "name": "update", "strict": false, "graph": {...}, "derivatives": [[kind, wrt, of], ...]}

Each derivative (derivatives.py) acts on the function so far. Version 2 adds the ops of control/, and the mark
on the nodes of a backward pass; a text of version 1 is valid as it is.

The text names ops only. Machine code is made from it where it runs, so that can change between releases.
"""

import functools
from collections.abc import Sequence
from typing import Any

from . import parting
from .derivatives import Derivative, Function
from .form.schedule import schedule
from .form.statements import Form
from .graph import Graph, Texts, text_of
from .lower.lowering import Lowered, lower

VERSION = 2


def _text(name: str, strict: bool, graph: Any, derivatives: Sequence[Derivative]) -> str:
    return text_of(
        {"version": VERSION, "name": name, "strict": strict, "graph": graph, "derivatives": derivatives}
    )


class Program:
    def __init__(self, name: str, strict: bool, graph: Graph, derivatives: Sequence[Derivative] = ()) -> None:
        self.name, self.strict, self.graph, self.derivatives = name, strict, graph, tuple(derivatives)
        self.inputs, self.outputs = graph.inputs, graph.outputs
        for kind, wrt, of in derivatives:
            inputs, outputs = [self.inputs[i] for i in wrt], [self.outputs[i] for i in of]
            given, self.outputs = {"vjp": (outputs, inputs), "jvp": (inputs, outputs)}[kind]
            self.inputs = self.inputs + given
        self.ranks = tuple(len(slot.shape) for slot in self.inputs)
        self.runners: dict[Any, Any] = {}  # execution.py's cache
        self.splits: dict[Any, Any] = {}  # stages.py's
        self.flows: dict[Any, Any] = {}  # operator.py's
        self._derived: dict[Derivative, Program] = {}
        self._lowered: list[Lowered] = []

    @staticmethod
    def of(name: str, strict: bool, stored: dict[str, Any], places: Sequence[str]) -> "Program":
        """Equal graphs share one program, and so all that is compiled for it."""
        text = _text(name, strict, stored, ())
        program = PROGRAMS.get(text)
        if program is None:
            program = Program(name, strict, Graph(stored))
        program.graph.places, PROGRAMS[text] = places, program
        return program

    def derived(self, derivative: Derivative) -> "Program":
        if derivative not in self._derived:
            derivatives = (*self.derivatives, derivative)
            self._derived.setdefault(derivative, Program(self.name, self.strict, self.graph, derivatives))
        return self._derived[derivative]

    @functools.cached_property
    def for_backward(self) -> "Program":
        graph = parting.for_backward(self.graph)
        return self if graph is self.graph else Program(self.name, self.strict, graph, self.derivatives)

    @functools.cached_property
    def text(self) -> str:
        return _text(self.name, self.strict, self.graph.stored, self.derivatives)

    def function(self, *, mapped: bool) -> Function:
        """The program on one item, in torch's ops."""
        function: Function = functools.partial(self.graph.run, mapped=mapped)
        for derivative in self.derivatives:
            function = functools.partial(derivative.applied, function)
        return function

    def _lower(self) -> Lowered:
        # A derivative's forward pass has raised already.
        return lower(self.function(mapped=False), self.inputs, self.outputs, quiet=bool(self.derivatives))

    def check(self) -> None:
        """Raises Unsupported unless it can be lowered."""
        if not self._lowered:
            self._lowered.append(self._lower())

    def form(self, shared: Sequence[bool], summed: Sequence[int]) -> Form:
        kept, self._lowered = self._lowered, []
        lowered = kept.pop() if kept else self._lower()
        return schedule(lowered.builder, self.inputs, lowered.outputs, shared, summed)


def _parse(stored: Any) -> Program:
    if stored["version"] not in (1, VERSION):
        raise RuntimeError(
            f"fuse: the stored program has format {stored['version']!r}, but this torch_linalg_ext reads "
            f"formats up to {VERSION}"
        )
    derivatives = [Derivative(kind, tuple(wrt), tuple(of)) for kind, wrt, of in stored["derivatives"]]
    return Program(str(stored["name"]), bool(stored["strict"]), Graph(stored["graph"]), derivatives)


PROGRAMS: Texts[Program] = Texts(_parse)
