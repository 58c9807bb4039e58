"""Fills the cache ahead of time, on a machine that needs no GPU."""

import contextlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import torch

from .._dispatch import direct, native, plan
from .compiler import Source
from .recipes import Comparison
from .runtime import OLDEST, PROBE


class Precompiler:
    """Collects the text of the kernels that a GPU would run in the place of the CPU's."""

    def __init__(self) -> None:
        runtime = native.load("cuda").runtime
        assert runtime
        self.runtime = runtime
        self.sources: set[Source] = set()
        self.kernel(*PROBE)

    def source(self, *sources: Source) -> None:
        self.sources.update(sources)

    def kernel(
        self, name: str, flags: int, dtype: torch.dtype, m: int, n: int, k: int, batch: int = 1
    ) -> None:
        for recipe in self.runtime.recipes(name, flags, dtype, m, n, k, batch):
            self.source(*recipe.sources())

    def comparison(self, dtype: torch.dtype) -> None:
        self.source(*Comparison(torch.uint8 if dtype == torch.bool else dtype).sources())


def _capability(text: str) -> int:
    if not isinstance(text, str) or not re.fullmatch(r"\d+\.\d", text) or int(text.replace(".", "")) < OLDEST:
        raise ValueError(
            f'precompile: a compute capability is a string such as "9.0", and at least "{OLDEST / 10}", '
            f"but got {text!r}"
        )
    return int(text.replace(".", ""))


@contextlib.contextmanager
def precompile(capability: str, *others: str) -> Iterator[None]:
    """Compiles, for GPUs of these compute capabilities, the kernels that the block runs on CPU tensors.

    The block runs as it otherwise would. When it ends, the kernels go to the cache on disk, where a
    process with the same versions of torch and of this package finds them.
    """
    capabilities = [_capability(text) for text in (capability, *others)]
    previous, precompiler = plan.precompiler, Precompiler()
    plan.precompiler = precompiler
    try:
        with direct.looking_on():
            yield
    finally:
        plan.precompiler = previous
    if previous:
        previous.source(*precompiler.sources)
    compiler = precompiler.runtime.compiler
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = product(precompiler.sources, capabilities)
        for job in [pool.submit(compiler.image, *job, must_store=True) for job in jobs]:
            job.result()
