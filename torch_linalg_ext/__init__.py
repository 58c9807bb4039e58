"""Fast, differentiable linear algebra for batches of small matrices in PyTorch."""

from . import linalg
from ._dispatch import native as _native
from ._ops.constructors import complex, polar
from ._ops.isclose import allclose, isclose

__version__ = "0.1.0"
__all__ = ["allclose", "complex", "cpu_instruction_set", "isclose", "linalg", "polar"]


def cpu_instruction_set() -> str:
    """The instruction set of the CPU kernels in use: "avx512", "avx2" or "baseline"."""
    return _native.cpu.name
