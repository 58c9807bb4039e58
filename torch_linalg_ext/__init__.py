"""Fast, differentiable linear algebra for batches of small matrices in PyTorch."""

import importlib as _importlib
import typing as _typing

from . import linalg, optimize
from ._backend import registration as _registration
from ._cuda.precompile import precompile
from ._dispatch import compile_cache as _compile_cache
from ._dispatch import native as _native
from ._formulas.ties import TieWarning
from ._fuse.control.flow import scan, while_loop
from ._fuse.function import fuse
from ._fuse.unfused import set_fusing
from ._ops.constructors import complex, polar
from ._ops.isclose import allclose, isclose
from ._routing import scripting as _scripting
from ._routing.enable import disable, enable
from ._routing.override import override
from ._routing.report import report

__version__ = "0.1.0"
__all__ = [
    "TieWarning",
    "allclose",
    "complex",
    "cpu_instruction_set",
    "disable",
    "enable",
    "fuse",
    "isclose",
    "linalg",
    "optimize",
    "override",
    "polar",
    "precompile",
    "report",
    "scan",
    "set_fusing",
    "while_loop",
]

_scripting.make_scriptable({name: getattr(linalg, name) for name in linalg.__all__}, "linalg_")
_scripting.make_scriptable({"complex": complex, "isclose": isclose, "polar": polar})

_compile_cache.tag_cache_keys()
_registration.register()


def cpu_instruction_set() -> str:
    """The instruction set of the CPU kernels in use: "avx512", "avx2" or "baseline"."""
    return _native.cpu.name


if _typing.TYPE_CHECKING:
    from . import testing as testing
else:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return _importlib.import_module(f"{__name__}.testing")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
