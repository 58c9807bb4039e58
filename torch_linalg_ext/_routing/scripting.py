"""Lets TorchScript compile code that calls our functions."""

from collections.abc import Mapping
from typing import Any

import torch

from .._dispatch import private
from .._dispatch.primitive import NAMESPACE


def make_scriptable(functions: Mapping[str, Any], prefix: str = "") -> None:
    """Tells TorchScript that each function stands for the raw op of its name, as torch's own do."""
    ops = getattr(torch.ops, NAMESPACE)
    for name, function in functions.items():
        raw = next((raw for raw in (prefix + name, name) if hasattr(ops, raw)), None)
        if raw is not None:
            private.register_script_builtin(function, f"{NAMESPACE}::{raw}")
