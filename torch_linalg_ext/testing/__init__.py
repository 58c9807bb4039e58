"""A mirror of `torch.testing`, and the kit that checks a linear-algebra op.

`assert_close`, `Pair` and `ErrorMeta` are defined here. `matrices`, `accuracy`, `errors` and `op_db` load
on first use. Any other public name resolves to `torch.testing`'s.
"""

import importlib
from typing import Any

import torch.testing

from ._assert_close.error_meta import ErrorMeta
from ._assert_close.function import assert_close
from ._assert_close.pair import Pair

# The lazy names stay out, so that a star import needs no test dependency.
__all__ = ["ErrorMeta", "Pair", "assert_close"]

_LAZY_MODULES = ("accuracy", "errors", "matrices")
_TEST_DEPENDENCIES = ("expecttest", "numpy")


def _load_op_db() -> Any:
    try:
        from ._op_db import op_db
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in _TEST_DEPENDENCIES:
            raise
        raise ModuleNotFoundError(
            f"{__name__}.op_db needs {missing}, which is not installed. "
            "Install the test extra: pip install 'torch_linalg_ext[test]'",
            name=missing,
        ) from error
    except AttributeError as error:  # Left as it is, it would read as "this module has no op_db".
        raise ImportError(f"{__name__}.op_db failed to load: {error}") from error
    return op_db


def __getattr__(name: str) -> Any:
    if name == "op_db":
        return _load_op_db()
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if not name.startswith("_") and hasattr(torch.testing, name):
        return getattr(torch.testing, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    mirrored = (name for name in dir(torch.testing) if not name.startswith("_"))
    return sorted({*__all__, *_LAZY_MODULES, "op_db", *mirrored})
