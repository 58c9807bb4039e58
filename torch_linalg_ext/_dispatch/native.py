"""Loads the compiled libraries."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import direct, private
from .gpus import Gpus

_LIBRARIES = Path(os.environ.get("TORCH_LINALG_EXT_LIBRARIES") or Path(__file__).parents[1] / "_lib")
_ISA_VARIABLE = "TORCH_LINALG_EXT_ISA"

_KERNEL_BIT = 20  # where a request holds the kernel's place, as in csrc/bindings/ops.h


class Backend:
    """One library: the kernels for an instruction set, for CUDA, or for its emulator or simulator."""

    make_runtime: ClassVar[Callable[..., Any]]  # from `_cuda/`, for a library that compiles as it goes

    def __init__(self, name: str) -> None:
        self.name, self.path = name, _LIBRARIES / f"{name}.so"
        namespace = f"_torch_linalg_ext_{name}"
        torch.ops.load_library(str(self.path))
        ops = self.ops = getattr(torch.ops, namespace)
        lines = [line.split(";") for line in ops.define_kernels().splitlines()]
        self.signatures = {kernel: (operands, options) for kernel, operands, options in lines}
        # The kernels read conjugate views in place, and derivatives are attached further up.
        self._library = torch.library.Library(namespace, "IMPL")
        for op in (*self.signatures, "is_close"):
            for key in ("Conjugate", "Autograd"):
                self._library.impl(op, torch.library.fallthrough_kernel, key)
        # For each kernel, its op and the request that names it.
        self.kernels = {
            kernel: (private.unwrapped(getattr(ops, kernel).default), place << _KERNEL_BIT)
            for place, kernel in enumerate(self.signatures)
        }
        self.scheme = functools.lru_cache(maxsize=4096)(private.unwrapped(ops.scheme.default))
        self.is_close = private.unwrapped(ops.is_close.default)
        self.functions = direct.connect(self.path) if name in ("avx512", "avx2", "baseline") else None
        self.launch = self.functions.launch if self.functions else lambda *_: NotImplemented
        self.runtime: Any = None
        if name in ("cuda", "simulator"):
            for key in ("Conjugate", "Negative", "Autograd"):
                self._library.impl("launch", torch.library.fallthrough_kernel, key)
            self.runtime = Backend.make_runtime(self)

    def probe(self, device: int) -> str:
        """Why the GPU's kernels must not run on this device. Empty if they may."""
        return str(self.runtime.probe(device))

    def recover(self, error: RuntimeError, op: Callable[..., Any], *args: Any) -> Any:
        """The result of op(*args), which has raised, if it only lacked a kernel. None if that kernel cannot
        be had, so that torch must serve."""
        if self.runtime is None:
            raise translated(error) from None
        return self.runtime.retry(error, op, *args)


load = functools.cache(Backend)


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
    return load(name)


cpu = _load_cpu()
assert cpu.functions
functions = cpu.functions
for_cpu: Backend | None = cpu  # unless the tests force another plan


def load_cuda() -> Backend | str:
    """The CUDA library, or the reason why there is none."""
    if torch.version.cuda is None:
        return "ours do not run on ROCm" if torch.version.hip else "this build of torch has no CUDA"
    if not (_LIBRARIES / "cuda.so").exists():
        return "torch_linalg_ext was built without ours; install it again, on Linux"
    try:
        return load("cuda")
    except (OSError, RuntimeError) as error:
        cause = error.__cause__ or error
        return f"torch_linalg_ext's library did not load ({cause}); install it again on this machine"


gpus = Gpus(load_cuda)


def backend_for(tensor: Tensor) -> Backend | None:
    """The library for a tensor's device, if we have one."""
    if tensor.is_cpu:
        return for_cpu
    if tensor.is_cuda:
        return gpus.library_for(tensor.get_device())
    if not tensor.is_meta:
        gpus.warnings.warn(
            f"{tensor.device.type} tensors go to torch's own kernels: ours run on CPUs and NVIDIA's GPUs."
        )
    return None


def reads_conjugated(tensor: Tensor) -> bool:
    # The dispatcher copies a negative view before a kernel sees it, which resolves both bits.
    return tensor.is_conj() and not tensor.is_neg()


def translated(error: RuntimeError) -> RuntimeError:
    """The exception to raise for one from a library, where they all become RuntimeError."""
    if "could not allocate" in str(error):
        return torch.OutOfMemoryError(f"{error}; the device is probably out of memory")
    return error
