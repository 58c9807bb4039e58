"""Python numbers that keep changing, as inputs of a program.

For one trace, such a number is replaced by a Varying. Arithmetic on it becomes part of the guard, which
computes it again at each call; so does a comparison, whose result must stay the same. Where Python or torch
needs the number itself, the guard asks for the same value.
"""

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..graph import HALVES
from .guard import GuardWriter
from .paths import Path

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

# Torch's functions that take a 0-d tensor for a number with the same result, and where.
_BINARY = (
    *(
        "add",
        "sub",
        "subtract",
        "mul",
        "multiply",
        "div",
        "divide",
        "true_divide",
        "truediv",
        "rsub",
        "rdiv",
        "pow",
    ),
    *("remainder", "fmod", "mod", "lt", "le", "gt", "ge", "eq", "ne"),
)
_PLACES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        (f"{prefix}{name}" for name in _BINARY for prefix in ("", "i", "r")), (0, 1, "other", "exponent")
    ),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), (1, 2, "min", "max")),
    **{"where": (1, 2), "lerp": (2, "weight"), "masked_fill": (2, "value"), "fill": (1,), "setitem": (2,)},
}
_INTO_FIRST = ("masked_fill", "fill", "setitem", "lerp")  # which convert the number to their tensor's dtype
_EXACT_POWERS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3)  # torch computes these in other ways


class Numbers:
    """The state that one trace's Varyings share."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()
        self.writer: Any = None
        self.recipes: dict[int, str] = {}  # by the id of a tensor: how the guard makes it

    def is_live(self) -> bool:
        """Other threads, and all code after the trace, get plain numbers."""
        return self._thread == threading.get_ident()

    def close(self) -> None:
        self._thread = None


class Varying:
    __slots__ = ("numbers", "path", "source", "value")
    __array_priority__ = 1000

    def __init__(self, numbers: Numbers, value: Any, source: str = "", path: Any = None) -> None:
        self.numbers, self.value, self.source, self.path = numbers, value, source, path

    def claim(self, writer: GuardWriter, source: str, path: Path) -> bool:
        """The walk has found it, at this place."""
        if not self.numbers.is_live():
            return False
        self.numbers.writer, self.source, self.path = writer, writer.variable(source), path
        writer.require(f"type({self.source}) is {writer.constant(type(self.value))}", path)
        return True

    def is_live(self) -> bool:
        return self.numbers.is_live() and bool(self.source)

    def pinned(self) -> Any:
        """Its value, which the guard will ask for."""
        if self.is_live():
            self.numbers.writer.require_value(self.source, self.value, self.path)
        return self.value

    def _derived(self, function: Callable[..., Any], text: str, *operands: Any) -> Any:
        if any(isinstance(x, Tensor) for x in operands):
            return NotImplemented
        if not self.is_live() or not all(isinstance(x, (int, float)) for x in operands):
            return function(*map(pinned, operands))
        writer = self.numbers.writer
        sources = [
            x.source if type(x) is Varying and x.is_live() else writer.constant(pinned(x)) for x in operands
        ]
        try:
            value = function(*(x.value if type(x) is Varying else x for x in operands))
        except ArithmeticError:
            return function(*map(pinned, operands))
        result = Varying(self.numbers, value, writer.variable(f"({text.format(*sources)})"), self.path)
        if type(value) is bool or not isinstance(value, (int, float)):
            return result.pinned()
        writer.require(f"type({result.source}) is {writer.constant(type(value))}", self.path)
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        self.pinned()
        return attribute

    def __bool__(self) -> bool:
        return bool(self._derived(bool, "bool({})", self))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return __import__("numpy").asarray(self.pinned(), *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*pinned(args), **pinned(kwargs or {}))


def _operation(name: str, text: str, is_reversed: bool = False) -> Callable[..., Any]:
    function = getattr(operator, name)
    return lambda x, *others: x._derived(function, text, *((*others, x) if is_reversed else (x, *others)))


def _on_the_value(name: str) -> Callable[..., Any]:
    return lambda x, *args: getattr(x.pinned(), f"__{name}__")(*pinned(args))


_METHODS = {
    **{name: _operation(name, f"{{}} {sign} {{}}") for name, sign in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"r{name}": _operation(name, f"{{}} {sign} {{}}", True) for name, sign in _ARITHMETIC.items()},
    **{name: _operation(name, text) for name, text in {"neg": "-{}", "pos": "+{}", "abs": "abs({})"}.items()},
    **{name: _on_the_value(name) for name in ("float", "int", "index", "hash", "repr", "str", "format")},
    **{name: _on_the_value(name) for name in ("round", "trunc", "floor", "ceil", "reduce_ex", "invert")},
    **{
        r + name: _on_the_value(r + name)
        for name in ("divmod", "and", "or", "xor", "lshift", "rshift")
        for r in ("", "r")
    },
}
for _name, _method in _METHODS.items():
    setattr(Varying, f"__{_name}__", _method)


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is Varying:
        return function(x)
    if type(x) in (list, tuple):
        return type(x)([_mapped(function, y) for y in x])
    if type(x) is slice:
        return slice(*_mapped(function, (x.start, x.stop, x.step)))
    return {key: _mapped(function, y) for key, y in x.items()} if type(x) is dict else x


def pinned(x: Any) -> Any:
    """With the values of its Varyings."""
    return _mapped(Varying.pinned, x)


def _values(x: Any) -> Any:
    return _mapped(lambda y: y.value, x)


def _text(x: Any, writer: GuardWriter) -> str:
    if type(x) in (list, tuple):
        return f"[{', '.join(_text(y, writer) for y in x)}]"
    return x.source if type(x) is Varying and x.is_live() else writer.constant(pinned(x))


def _leaves(x: Any) -> list[Any]:
    return [leaf for y in x for leaf in _leaves(y)] if type(x) in (list, tuple) else [x]


class Lifter:
    """Rewrites calls of torch so that numbers come as 0-d tensors: the Varyings, or with `every` all."""

    def __init__(self, numbers: Numbers, every: bool, made: Callable[[Any, Any], Tensor]) -> None:
        self._numbers, self._every, self._made = numbers, every, made

    def _tensor(self, data: Any, dtype: torch.dtype | None) -> Tensor:
        x, writer = self._made(_values(data), dtype), self._numbers.writer
        if writer and any(type(y) is Varying for y in _leaves(data)):
            self._numbers.recipes[id(x)] = (
                f"torch.tensor({_text(data, writer)}, dtype={x.dtype}, device='cpu')"
            )
        return x

    def _is_lifted(self, x: Any) -> bool:
        return (
            x.is_live()
            if type(x) is Varying
            else self._every and type(x) is not bool and isinstance(x, (int, float))
        )

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result; or NotImplemented, if the call must have the numbers themselves."""
        name = getattr(function, "__name__", "").strip("_")
        if name in ("tensor", "as_tensor", "new_tensor", "full", "full_like", "new_full"):
            return self._filled(function, name, args, kwargs)
        if name not in _PLACES:
            return NotImplemented
        given = dict(enumerate(args)) | kwargs
        places = [place for place in _PLACES[name] if place in given and self._is_lifted(given[place])]
        if "pow" in name:
            places = [
                place
                for place in places
                if type(given[place]) is Varying or given[place] not in _EXACT_POWERS
            ]
        tensors = [x for place, x in given.items() if isinstance(x, Tensor) and (name, place) != ("where", 0)]
        if not places or not tensors or (name not in _INTO_FIRST and len(tensors) > 1):
            return NotImplemented
        numbers = [place for place in _PLACES[name] if isinstance(given.get(place), (int, float))]
        dtype = tensors[0].dtype
        for place in numbers if name not in _INTO_FIRST and not dtype.is_floating_point else ():
            if (own := torch.result_type(tensors[0], _values(given[place]))) != dtype:
                dtype = torch.promote_types(dtype, own)
        if dtype in HALVES or not (
            dtype.is_floating_point
            or dtype.is_complex
            or (dtype == torch.int64 and name not in _INTO_FIRST and "pow" not in name)
        ):
            return NotImplemented
        given |= {place: self._tensor(given[place], dtype) for place in numbers}
        given = pinned(given) if len(given) > len(numbers) + len(tensors) else given
        args, kwargs = [given[i] for i in range(len(args))], {key: given[key] for key in kwargs}
        return torch.pow(*args[::-1]) if name == "rpow" else function(*args, **kwargs)

    def _filled(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        place = {"new_tensor": 1, "full": 1, "full_like": 1, "new_full": 2}.get(name, 0)
        leaves = _leaves(args[place]) if len(args) == place + 1 else []
        if not any(map(self._is_lifted, leaves)) or not all(isinstance(x, (int, float)) for x in leaves):
            return NotImplemented
        if "full" not in name and not any(type(x) is Varying for x in leaves):
            return NotImplemented  # the recorder lifts it
        like = function(
            *pinned(args[:place]),
            _mapped(lambda x: type(x.value)(0), args[place])
            if "full" not in name
            else type(_values(args[place]))(0),
            **pinned(kwargs),
        )
        return like.copy_(self._tensor(args[place], like.dtype))
