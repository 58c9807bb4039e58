"""Loads the compiled libraries and calls their kernels."""

import contextlib
import ctypes
import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import private

_LIBRARIES = Path(__file__).parents[1] / "_lib"
_ISA_VARIABLE = "TORCH_LINALG_EXT_ISA"

# Bits of a request, as csrc/bindings/ops.h defines them.
_FIRST_CONJUGATE, OMIT_CLEAN_INFO = 1 << 8, 1 << 14
_RUN_OPS = [f"run{inputs}" for inputs in range(1, 7)]


class Backend:
    """One library: the kernels for an instruction set, for CUDA, or for its emulation on the host."""

    def __init__(self, name: str) -> None:
        self.name = name
        namespace = f"_torch_linalg_ext_{name}"
        torch.ops.load_library(str(_LIBRARIES / f"{name}.so"))
        ops = getattr(torch.ops, namespace)
        # The kernels read conjugate views in place, and derivatives are attached further up.
        self._library = torch.library.Library(namespace, "IMPL")
        for op in (*_RUN_OPS, "is_close"):
            for key in ("Conjugate", "Autograd"):
                self._library.impl(op, torch.library.fallthrough_kernel, key)
        self.find_kernel = functools.cache(ops.find_kernel)
        self.runs = [private.unwrapped(getattr(ops, name).default) for name in _RUN_OPS]
        self.is_close = private.unwrapped(ops.is_close.default)


_load = functools.cache(Backend)


def instruction_sets() -> list[str]:
    """Those that this processor can run, the best first."""
    best_first = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
    return [*best_first.get(torch.backends.cpu.get_cpu_capability(), []), "baseline"]


def _load_cpu() -> Backend:
    available = instruction_sets()
    name = os.environ.get(_ISA_VARIABLE, "").lower() or available[0]
    if name not in available:
        raise ImportError(f"{_ISA_VARIABLE} is {name!r}, but this processor has {', '.join(available)}.")
    if not (_LIBRARIES / f"{name}.so").exists():
        raise ImportError(
            f"torch_linalg_ext's kernels are not in {_LIBRARIES}. In a checkout, run `make build`; "
            "if you installed it with pip, run Python from another directory."
        )
    return _load(name)


cpu = _load_cpu()


@contextlib.contextmanager
def cpu_backend(name: str) -> Iterator[None]:
    """Sends CPU tensors to another library, in every thread. For the tests."""
    global cpu
    previous, cpu = cpu, _load(name)
    try:
        yield
    finally:
        cpu = previous


def load_cuda() -> Backend | str:
    """The CUDA library, or the reason why there is none."""
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    if not (_LIBRARIES / "cuda.so").exists():
        return "torch_linalg_ext was built without them; install it again with nvcc on PATH"
    # The library needs torch's current stream, from a library that torch loads privately.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"), ctypes.RTLD_GLOBAL)
    return _load("cuda")


@functools.cache
def _cuda() -> Backend | None:
    backend = load_cuda()
    if isinstance(backend, Backend):
        return backend
    warnings.warn(
        f"CUDA tensors go to torch's own kernels, because ours are missing: {backend}.", stacklevel=2
    )
    return None


def backend_for(tensor: Tensor) -> Backend | None:
    """The library for a tensor's device, if we have one."""
    return cpu if tensor.is_cpu else _cuda() if tensor.is_cuda else None


def reads_conjugated(tensor: Tensor) -> bool:
    # The dispatcher copies a negative view before a kernel sees it, which resolves both bits.
    return tensor.is_conj() and not tensor.is_neg()


def run(backend: Backend, kernel: str, flags: int, *operands: Tensor) -> Any:
    """Runs csrc/kernels/<kernel>.h. Returns its outputs, padded with None to three, then `info`."""
    for position, operand in enumerate(operands):
        if operand.is_conj() and reads_conjugated(operand):
            flags |= _FIRST_CONJUGATE << position
    return call(backend.runs[len(operands) - 1], backend.find_kernel(kernel) | flags, *operands)


def call(op: Any, *args: Any) -> Any:
    """Calls an op of a library, whose exceptions all arrive as RuntimeError."""
    try:
        return op(*args)
    except RuntimeError as error:
        if "could not allocate" in str(error):
            raise torch.OutOfMemoryError(f"{error}; the device is probably out of memory") from None
        raise
