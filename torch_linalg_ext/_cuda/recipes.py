"""The text of the kernel for a recipe, which is a line from csrc/launcher/recipes.cpp."""

from typing import NamedTuple

import torch

from .._dispatch.dtypes import MATRIX_DTYPES
from .compiler import Source

ENTRY = "run"  # the name of each of these kernels
_MOST_FIXED = 32

# In the order of ElementType, in csrc/compare/comparison.h.
ELEMENT_TYPES = {
    torch.uint8: "uint8_t",
    torch.uint16: "uint16_t",
    torch.uint32: "uint32_t",
    torch.uint64: "uint64_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "tle::Half",
    torch.bfloat16: "tle::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex32: "tle::ComplexHalf",
    torch.complex64: "tle::Complex<float>",
    torch.complex128: "tle::Complex<double>",
}


def _text(headers: list[str], threads: str, argument: str, body: str) -> str:
    includes = "".join(f'#include "{header}"\n' for header in headers)
    head = f"__launch_bounds__({threads}) {ENTRY}(const __grid_constant__ {argument} launch)"
    return f'{includes}\nextern "C" __global__ void {head} {{\n  {body};\n}}\n'


class Comparison(NamedTuple):
    """For isclose and allclose."""

    dtype: torch.dtype

    def __str__(self) -> str:
        return f"isclose of {self.dtype}"

    def sources(self) -> list[Source]:
        body = f"tle::compare_all<{ELEMENT_TYPES[self.dtype]}>(launch)"
        return [
            Source(_text(["cuda/compare.h"], "tle::kCompareThreads", "tle::Comparison", body), contract=False)
        ]


class Recipe(NamedTuple):
    """For a kernel of csrc/kernels."""

    kernel: str
    scheme: str  # "thread", "lockstep" or "team"
    dtype: torch.dtype
    m: int
    n: int
    k: int
    flags: int
    words: int  # the real numbers in the workspace of one problem
    team_size: int
    shared_words: int  # of a warp, or of a plain team
    redo_team_size: int  # of the teams that then redo bidiagonal matrices; 0 if there are none

    def __str__(self) -> str:
        columns = f" with {self.k} columns" if self.k > 1 else ""
        return f"{self.kernel} of {self.m}x{self.n} {self.dtype}{columns}"

    @property
    def header(self) -> str:
        return f"kernels/{self.kernel}.h"

    @property
    def _typed(self) -> str:
        return f"tle::{self.kernel.title().replace('_', '')}, {ELEMENT_TYPES[self.dtype]}"

    @property
    def fixed(self) -> str:
        """The C++ type of the kernel with these sizes and options (csrc/cuda/sizes.h)."""
        return f"tle::Fixed<{self._typed}, {self.m}, {self.n}, {self.k}, {self.flags}>"

    def sources(self) -> list[Source]:
        """Of the kernel, and of any that redoes bidiagonal matrices."""
        any_size = f"tle::AnySize<{self._typed}, {self.flags}>"
        if self.scheme == "team":
            # A long dimension counts points or samples, so it may change with every call.
            is_long = max(self.m, self.n, self.k) > _MOST_FIXED
            return [Source(self._by_teams(any_size if is_long else self.fixed, "false"))]
        runner = (
            f"ByThread<{self.fixed}>"
            if self.scheme == "thread"
            else f"ByLockstep<{self.fixed}, {self.team_size}>"
        )
        main = Source(self._text([], f"tle::run_warps<tle::{runner}>(launch, {self.shared_words})"))
        return [main, Source(self._by_teams(any_size, "true"), quick=True)] if self.redo_team_size else [main]

    def _by_teams(self, sized: str, bidiagonal_only: str) -> str:
        return self._text(["cuda/rolled.h"], f"tle::run_teams<{sized}, {bidiagonal_only}>(launch)")

    def _text(self, first: list[str], body: str) -> str:
        return _text([*first, "cuda/grid.h", self.header], "tle::kBlockThreads", "tle::Launch", body)


def parse(line: str) -> Recipe | Comparison:
    name, kind, *numbers = line.split()
    if name == "isclose":
        return Comparison(list(ELEMENT_TYPES)[int(kind)])
    dtype, *rest = map(int, numbers)
    return Recipe(name, kind, MATRIX_DTYPES[dtype], *rest)
