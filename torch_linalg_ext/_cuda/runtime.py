"""Makes kernels ready on a GPU: compiles or finds them, loads them, and checks them."""

import re
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._dispatch import native, private
from .._dispatch.dtypes import MATRIX_DTYPES
from .._dispatch.gpus import Warnings
from . import check, nvrtc, recipes, simulator
from .compiler import Compiler, Source
from .errors import Unavailable
from .library import Library
from .recipes import Recipe

OLDEST = 75  # the kernels count on Turing's 64 KB of shared memory, and on its threads' independence
PROBE = ("solve", 0, torch.float32, 3, 3, 1, 1)  # the call that each GPU runs first
_LACKS = re.compile(r"cuda:(\d+) lacks <(.*)>")  # as csrc/launcher/recipes.cpp says it

_Result = TypeVar("_Result")


class Runtime:
    """Of the GPU's backend, or of the simulator."""

    def __init__(self, backend: native.Backend) -> None:
        self._backend, self._library = backend, Library(backend.path)
        find_tool = simulator.find_compiler if backend.name == "simulator" else nvrtc.find
        self.compiler = Compiler(find_tool, backend.path.parent / "include")
        self.launch = private.unwrapped(backend.ops.launch.default)
        self._outcomes: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}
        self._warnings = Warnings()

    def device_of(self, tensor: Tensor) -> int:
        return self._library.gpu_of(tensor.get_device())

    def recipes(
        self, kernel: str, flags: int, dtype: torch.dtype, m: int, n: int, k: int, batch: int = 1
    ) -> list[Recipe]:
        """What a call needs: nothing if the plan leaves it to ATen, and two if it splits the columns."""
        return [
            recipe
            for recipe in map(recipes.parse, self._lines(kernel, flags, dtype, m, n, k, batch))
            if isinstance(recipe, Recipe)
        ]

    def _lines(self, kernel: str, flags: int, dtype: torch.dtype, *sizes: int) -> list[str]:
        return self._library.recipes(
            self._backend.kernels[kernel][1] | flags, MATRIX_DTYPES.index(dtype), *sizes
        )

    def function(self, source: Source, name: str, device: int) -> int:
        """The handle, for `launch`, of the source's kernel of this name. Raises Unavailable."""

        def load() -> int:
            return self._library.load(
                self.compiler.image(source, self._library.capability(device)), name, device
            )

        return self._once((source, name, device), load)

    def warn(self, what: str, error: Unavailable) -> None:
        """Says that torch does this work instead, unless that has been said."""
        self._warnings.warn(f"CUDA tensors go to torch's own kernels for {what}: {error}", what)

    def probe(self, device: int) -> str:
        """Why none of our kernels can run on a device. Empty if one small one has."""
        try:
            if (capability := self._library.capability(device)) < OLDEST:
                return f"ours need compute capability {OLDEST / 10}, and this GPU has {capability / 10}"
            self._provide(self._lines(*PROBE)[0], device)
        except Unavailable as error:
            return str(error)
        return ""

    def retry(self, error: RuntimeError, op: Callable[..., _Result], *args: Any) -> _Result | None:
        """After op(*args) has raised, provides any kernels that it lacks and calls it again. None if one
        is unavailable; any other error is raised."""
        while lack := _LACKS.search(str(error)):
            try:
                self._provide(lack[2], int(lack[1]))
            except Unavailable as cause:
                self.warn(str(recipes.parse(lack[2])), cause)
                return None
            try:
                return op(*args)
            except RuntimeError as next_error:
                error = next_error
        raise native.translated(error) from None

    def _provide(self, line: str, device: int) -> None:
        def provide() -> None:
            recipe = recipes.parse(line)
            main, redo, *_ = *(self.function(source, recipes.ENTRY, device) for source in recipe.sources()), 0
            if isinstance(recipe, Recipe):
                self._check(recipe, (main, redo))
            self._library.provide(line, (main, redo))

        self._once((line, device), provide)

    def _check(self, recipe: Recipe, functions: Sequence[int]) -> None:
        def trial(count: int, operands: Sequence[Tensor | None]) -> None:
            request = self._backend.kernels[recipe.kernel][1] | recipe.flags
            problem = MATRIX_DTYPES.index(recipe.dtype), recipe.m, recipe.n, recipe.k, count
            self._library.try_out(functions, request, problem, operands)

        if not check.agrees(recipe, trial):
            raise Unavailable(
                f"our {recipe} gave a wrong result in its check; "
                "please report that, with the GPU's name and torch's version"
            )

    def _once(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        """Remembers the result, or a lasting failure. Threads wait for each other only over the same key."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._outcomes:
                try:
                    self._outcomes[key] = make()
                except Unavailable as error:
                    if error.transient:
                        raise
                    self._outcomes[key] = Unavailable(str(error))  # a traceback would keep tensors alive
        outcome: _Result = self._outcomes[key]
        if isinstance(outcome, Unavailable):
            raise Unavailable(str(outcome))
        return outcome


native.Backend.make_runtime = Runtime
