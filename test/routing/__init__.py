"""`enable()`, `override()` and their routes. `enabled` is `enable()` for one block, as `override()` is."""

import contextlib

import torch_linalg_ext


@contextlib.contextmanager
def enabled():
    torch_linalg_ext.enable()
    try:
        yield
    finally:
        torch_linalg_ext.disable()
