"""Which of Python's objects are plain values, whose code reads nothing, and which hide state."""

import collections
import datetime
import decimal
import functools
import re
import sys
import threading
import types
from typing import Any

import torch

# Their functions read nothing but their arguments, so their code is not followed.
_TRUSTED = frozenset(
    """torch torch_linalg_ext numpy builtins abc bisect cmath collections contextlib copy copyreg dataclasses
    decimal enum fractions functools heapq itertools math numbers operator pprint re statistics string
    textwrap types typing typing_extensions warnings weakref einops packaging __future__""".split()  # noqa: SIM905
)
# But the objects of these keep the user's settings,
_FOLLOWED = ("torch.nn.", "torch.distributions.", "torch.ao.", "torch.fx.graph_module")
# and these read the world.
_IMPURE_MODULES = ("numpy.random", "torch.utils.data", "torch.hub", "torch.distributed", "torch.random")
_IMPURE_NAMES = frozenset(
    (
        *("open", "input", "eval", "exec", "globals", "__import__", "breakpoint", "id"),
        *("load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap", "datetime64", "initial_seed"),
    )
)

_VALUES: tuple[Any, ...] = (
    *(type(None), type(...), type(NotImplemented), range, decimal.Decimal),
    *(bool, int, float, complex, str, bytes),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
    *(datetime.date, datetime.datetime, datetime.timedelta, re.Pattern),
)
# These hold no state that code can read, or none that can change.
_INERT: tuple[Any, ...] = (
    *(object, types.CodeType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias, types.UnionType),
    *(type(threading.Lock()), type(threading.RLock()), torch.jit.ScriptFunction),
)
_INERT_NAMES = (
    "_tuplegetter",
    "_abc_data",
    "ufunc",
    "_ArrayFunctionDispatcher",
    "OpOverload",
    "OpOverloadPacket",
)
# Classes written in C whose contents the guards know.
_KNOWN_LAYOUTS: tuple[type, ...] = (
    *(collections.OrderedDict, collections.defaultdict, dict, list, tuple, set, frozenset, collections.deque),
    *(types.SimpleNamespace, functools.partial, property, staticmethod, classmethod, threading.local),
    *(float, int, str, BaseException, object),
)


def is_value(x: Any) -> bool:
    """Whether it cannot change, and another of its type with the same repr serves as well."""
    kind = type(x)
    if kind in _VALUES or (kind is slice and all(map(is_value, (x.start, x.stop, x.step)))):
        return True
    numpy = sys.modules.get("numpy")
    return bool(numpy) and issubclass(kind, (numpy.number, numpy.bool_, numpy.dtype))  # type: ignore[union-attr]


def same_value(x: Any, y: Any) -> bool:
    """It tells 1 from 1.0 and True, and 0.0 from -0.0, and finds NaN equal to itself."""
    return type(x) is type(y) and is_value(x) and (x == y or x != x) and repr(x) == repr(y)


def is_array(x: Any) -> bool:
    return "numpy" in sys.modules and type(x) is sys.modules["numpy"].ndarray


def is_inert(x: Any) -> bool:
    kind = type(x)
    return (
        kind in _INERT or kind.__name__ in _INERT_NAMES or kind.__module__ in ("typing", "typing_extensions")
    )


@functools.lru_cache(1024)
def is_trusted(module: Any) -> bool:
    if not isinstance(module, str) or module.startswith(_IMPURE_MODULES):
        return False
    return module.partition(".")[0].lstrip("_") in _TRUSTED and (
        module == "torch.nn.functional" or not module.startswith(_FOLLOWED)
    )


def is_torchs(module: Any) -> bool:
    return str(module).partition(".")[0] == "torch"


def is_impure(x: Any) -> bool:
    """Of a function or a class from a trusted module."""
    return getattr(x, "__name__", "") in _IMPURE_NAMES


@functools.lru_cache(1024)
def is_transparent(kind: type) -> bool:
    """Whether an instance holds nothing but a `__dict__`, slots and what a known base holds."""
    base = next(known for known in _KNOWN_LAYOUTS if issubclass(kind, known))
    slots = sum(
        type(x) is types.MemberDescriptorType
        for own in kind.__mro__
        if "__slots__" in vars(own)
        for x in vars(own).values()
    )
    more = (kind.__dictoffset__ != 0 and base.__dictoffset__ == 0) + (
        kind.__weakrefoffset__ > 0 and base.__weakrefoffset__ == 0
    )
    if sys.version_info >= (3, 11) and base.__itemsize__ == 0:  # which keeps the dict before the object
        more -= kind.__dictoffset__ < 0 and base.__dictoffset__ == 0
    return kind.__basicsize__ <= base.__basicsize__ + 8 * (slots + more)
