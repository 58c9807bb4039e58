"""Compiles every kernel with NVRTC, under each of its schemes, and prints what that took. It needs no GPU.

It fails if a kernel does not compile, or if a thread that should hold its matrix in registers does not. Each
scheme is compiled at the largest square that it takes, where that is the most likely.
"""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from torch_linalg_ext._cuda.errors import Unavailable
from torch_linalg_ext._cuda.recipes import ELEMENT_TYPES, Comparison, Recipe
from torch_linalg_ext._cuda.runtime import OLDEST
from torch_linalg_ext._dispatch import native
from torch_linalg_ext._dispatch.dtypes import MATRIX_DTYPES
from torch_linalg_ext._dispatch.kernel import Kernel

_RECENT = 90
# A table of constants may be on the stack, and the assembler spills a few words to fit more blocks on a
# multiprocessor. A workspace takes several times this much.
_MOST_STACK_BYTES = 128
_SAMPLE = [(torch.float32, _RECENT), (torch.complex128, OLDEST)]

_RUNTIME = native.load("cuda").runtime


def _recipes(name: str, dtype: torch.dtype) -> Iterator[Recipe]:
    kernel = Kernel(name)
    flags = max(range(1 << len(kernel.bits)), key=lambda flags: len(kernel.outputs(flags)))
    has_columns = any("k" in operand.dims for operand in kernel.inputs)
    squares = (_RUNTIME.recipes(name, flags, dtype, n, n, n * has_columns) for n in range(1, 33))
    return iter({recipe.scheme: recipe for recipe in itertools.chain(*squares)}.values())


def _compile(job: tuple[Recipe | Comparison, int]) -> tuple[bool, str]:
    recipe, capability = job
    scheme = getattr(recipe, "scheme", "thread")
    title = f"{recipe!s:66}{scheme:9}sm_{capability:<4}"
    start = time.process_time()
    try:
        main, *_ = [_RUNTIME.compiler.compile(source, capability) for source in recipe.sources()]
    except Unavailable as error:
        return False, f"{title}FAILED: {error}"
    passed = scheme != "thread" or main.stack_bytes <= _MOST_STACK_BYTES
    figures = (
        f"{time.process_time() - start:5.1f} s{main.registers:5} registers{main.stack_bytes:6} bytes of stack"
    )
    return passed, f"{title}{figures}{'' if passed else '  FAILED'}"


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="names from csrc/kernels, or isclose; all by default")
    parser.add_argument(
        "--all", action="store_true", help="every dtype for both architectures, not one for each"
    )
    arguments = parser.parse_args()
    targets = list(itertools.product(MATRIX_DTYPES, (_RECENT, OLDEST))) if arguments.all else _SAMPLE
    jobs: list[tuple[Recipe | Comparison, int]] = []
    for name in arguments.kernels or [*native.cpu.signatures, "isclose"]:
        if name == "isclose":
            jobs += itertools.product(map(Comparison, ELEMENT_TYPES), (_RECENT, OLDEST))
        else:
            jobs += [
                (recipe, capability) for dtype, capability in targets for recipe in _recipes(name, dtype)
            ]
    failures = 0
    with ProcessPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        for passed, line in pool.map(_compile, jobs):
            print(line, flush=True)
            failures += not passed
    print(f"{len(jobs) - failures} of {len(jobs)} kernels passed.")
    sys.exit(failures > 0)


if __name__ == "__main__":
    _main()
