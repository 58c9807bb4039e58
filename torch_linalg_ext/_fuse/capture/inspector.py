"""The checks that each kind of object is unchanged, and what else it leads to."""

import builtins
import collections
import contextvars
import enum
import functools
import gc
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import kinds
from .bytecode import reading_of
from .changes import MISSING
from .guard import GuardWriter
from .numbers import Varying
from .paths import ATTRIBUTE, ITEM, Path
from .reach import CACHE, Found, Reach, functions_in
from .streams import Relay, Streams

_MOST_OBJECTS, _MOST_VALUES, _MOST_BYTES = 5000, 100_000, 1 << 20
_MOST_SEPARATE = 64  # plain values of a container that are checked one by one
_CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)
_HOOKS = ("ward_hooks", "ward_pre_hooks", "_hooks_with_kwargs", "_hooks_always_called")
_PARTS = {
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    collections.defaultdict: ("default_factory",),
}


def cached_by(wrapper: Any) -> list[Any]:
    """The keys and results in an lru_cache, which shows them to the garbage collector alone."""
    held = [
        x
        for x in gc.get_referents(wrapper)
        if not isinstance(x, (type, types.FunctionType)) and x is not vars(wrapper)
    ]
    table = next(x for x in reversed(held) if type(x) is dict and (wrapper.cache_info().currsize == len(x)))
    if wrapper.cache_info().maxsize is None:
        return [x for pair in table.items() for x in pair]
    links = held[: 2 * len(table)]  # in the order of their last use
    results = {id(key): result for key, result in zip(links[::2], links[1::2], strict=True)}
    return [x for key in table for x in (key, results[id(key)])]


def _value_of_variable(variable: contextvars.ContextVar[Any]) -> Any:
    return variable.get(MISSING)


def _are_hooks(path: Path, parent: Found | None) -> bool:
    return parent is not None and isinstance(parent.x, torch.nn.Module) and path.text.endswith(_HOOKS)


class Inspector(Reach):
    def __init__(self, writer: GuardWriter, streams: Streams | None) -> None:
        super().__init__(writer)
        self._streams = streams
        self.data: list[tuple[Any, Path]] = []  # the values, tensors and containers
        self.numbers: dict[Any, tuple[Path, Any]] = {}  # by the key of its path
        self._functions: dict[int, list[Found]] = collections.defaultdict(list)  # by code, until that runs
        self._ran: dict[int, types.CodeType] = {}
        self._variables: set[tuple[int, str]] = set()
        self._values = 0

    def _drain(self) -> None:
        while self._queue and not self.is_over:
            self._visit(*self._queue.popleft())

    def _visit(self, x: Any, source: str, path: Path, parent: Found | None) -> None:
        writer, kind = self.writer, type(x)
        is_librarys = (
            parent is not None
            and isinstance(parent.x, types.ModuleType)
            and kinds.is_trusted(parent.x.__name__)
        )
        if not is_librarys and (
            kinds.is_value(x) or kinds.is_array(x) or isinstance(x, (Varying, Tensor, *_CONTAINERS))
        ):
            self.data.append((x, path))
        if kind is Varying:
            if self._streams and not x.claim(writer, source, path):
                self._give_up(f"another thread is tracing with {path.text}")
            self.numbers[path.key] = path, x.value
        elif kinds.is_value(x):
            writer.require_value(source, x, path)
            if isinstance(x, (int, float)) and kind is not bool:
                self.numbers[path.key] = path, x
        elif id(x) in self.found:
            writer.require(f"{source} is {self.found[id(x)].source}", path)
            self._adopt(parent, self.found[id(x)])
        elif kind is collections.OrderedDict and not x and _are_hooks(path, parent):
            writer.require(f"not {source}", path)  # a module has many, and their type does not matter
            self.changes.container(path, x, kind)
        elif len(self.found) >= _MOST_OBJECTS:
            self._stop(f"it can reach more than {_MOST_OBJECTS:,} objects, by way of {path.text}")
        else:
            is_fixed = isinstance(x, (type, types.ModuleType, enum.Enum, CACHE)) or kinds.is_inert(x)
            is_fixed |= kind is types.FunctionType and x.__closure__ is None and kinds.is_torchs(x.__module__)
            is_fixed |= kind is types.BuiltinFunctionType and isinstance(
                x.__self__, (type, types.ModuleType, type(None))
            )
            is_fixed |= callable(x) and is_librarys
            if is_fixed:
                writer.require(f"{source} is {writer.constant(x)}", path)
                path = Path.fixed(x, path.text)
            found = self.found[id(x)] = Found(
                x, writer.constant(x) if is_fixed else writer.variable(source), path
            )
            if isinstance(x, Tensor):
                writer.require_like(found.source, x, path)
            elif not is_fixed:
                writer.require(f"type({found.source}) is {writer.constant(kind)}", path)
            self._inspect(found, is_fixed)
            self._adopt(parent, found)

    def _attributes(self, found: Found, *names: str) -> None:
        for name in names:
            self._queue.append(
                (
                    getattr(found.x, name),
                    f"{found.source}.{name}",
                    found.path.to(ATTRIBUTE, name, found.path.text),
                    found,
                )
            )

    def _through(self, found: Found, function: Callable[[Any], Any]) -> None:
        """What no path leads to."""
        held = function(found.x)
        self._queue.append(
            (
                held,
                f"{self.writer.constant(function)}({found.source})",
                Path.fixed(held, found.path.text),
                found,
            )
        )

    def _inspect(self, found: Found, is_fixed: bool) -> None:
        x, source, writer = found.x, found.source, self.writer
        kind: Any = type(x)
        if isinstance(x, Tensor):
            self._add_space(found, None, "", ("grad", *vars(x)))
            self.changes.keys(found.path, vars(x))
        elif kind is types.FunctionType:
            self._inspect_function(found, is_fixed)
        elif kind is types.MethodType:
            self._attributes(found, "__self__", "__func__")
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType) and not is_fixed:
            writer.require(f"{source}.__name__ == {x.__name__!r}", found.path)
            self._attributes(found, "__self__")
        elif kind is types.BuiltinFunctionType:
            module = x.__module__ or getattr(x.__self__, "__module__", None)
            if not kinds.is_trusted(module) or kinds.is_impure(x):
                self._give_up(f"it calls {found.path.text}")
        elif isinstance(x, type):
            self._inspect_class(found)
        elif isinstance(x, types.ModuleType):
            self._add_space(found, vars(x), writer.constant(vars(x)))
        elif kinds.is_inert(x):
            pass
        elif kinds.is_array(x) and x.nbytes <= _MOST_BYTES and not x.dtype.hasobject:
            before = writer.constant((x.dtype, x.shape, x.tobytes()))
            writer.require(f"({source}.dtype, {source}.shape, {source}.tobytes()) == {before}", found.path)
            self.changes.array(found.path, x)
        elif kind is CACHE:
            self._through(found, cached_by)
            self._attributes(found, "__wrapped__")
        elif kind is contextvars.ContextVar:
            self._through(found, _value_of_variable)
        elif kind is weakref.ReferenceType:
            self._through(found, weakref.ReferenceType.__call__)
        elif kind is types.MappingProxyType:
            self._through(found, dict)
        elif kinds.is_transparent(kind) and kind is not Relay and x is not sys.modules:
            self._inspect_instance(found)
        else:
            if self._streams:
                self._streams.add(x, found.path)
            kind = type(x.source) if kind is Relay else kind
            self._give_up(f"it reads {found.path.text}, a {kind.__name__} that it cannot watch")

    def _inspect_function(self, found: Found, is_fixed: bool) -> None:
        x, module = found.x, found.x.__globals__.get("__name__")
        if kinds.is_trusted(module) and kinds.is_impure(x):
            return self._give_up(f"it calls {found.path.text}")
        if not is_fixed:
            self.writer.require(f"{found.source}.__code__ is {self.writer.constant(x.__code__)}", found.path)
        if kinds.is_trusted(module):  # a decorator's or a transform's, which holds the user's function
            return None if is_fixed else self._expand(found)
        if not kinds.is_torchs(module):
            self._add_space(found, vars(x), self.writer.variable(f"{found.source}.__dict__"))
        if id(x.__code__) in self._ran:
            self._expand(found)
            self._read_variables(x.__code__, x.__globals__)
        else:
            self._functions[id(x.__code__)].append(found)
        return None

    def _expand(self, found: Found) -> None:
        x, source = found.x, found.source
        if not source.startswith("c"):
            self.writer.require(f"{source}.__globals__ is {self.writer.constant(x.__globals__)}", found.path)
            self._attributes(found, "__defaults__", "__kwdefaults__")
        for i, (name, cell) in enumerate(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)):
            path = found.path.to(ATTRIBUTE, "__closure__").to(ITEM, i).to(ATTRIBUTE, "cell_contents", name)
            try:
                self._store(
                    cell,
                    "cell_contents",
                    cell.cell_contents,
                    f"{source}.__closure__[{i}].cell_contents",
                    path,
                    None,
                )
            except ValueError:  # which is empty
                self.writer.require(
                    f"{source}.__closure__[{i}] == {self.writer.constant(types.CellType())}", path
                )

    def _inspect_class(self, found: Found) -> None:
        x, writer = found.x, self.writer
        if kinds.is_trusted(x.__module__):
            return self._give_up(f"it calls {found.path.text}") if kinds.is_impure(x) else None
        if not kinds.is_transparent(x) and not issubclass(x, (Tensor, type, torch.autograd.Function)):
            return self._give_up(f"it uses {x.__name__}, a class that it cannot watch")
        source = writer.constant(vars(x))
        keys = (
            f"len({source}) == {len(vars(x))}"
            if kinds.is_torchs(x.__module__)
            else f"tuple({source}) == {writer.constant(tuple(vars(x)))}"
        )
        writer.require(keys, found.path)
        space = self._add_space(found, vars(x), source)
        # Python calls these with no name in any code, and with no frame that would show it.
        self._open(
            space,
            [
                name
                for name, y in vars(x).items()
                if name.startswith("__")
                and (callable(y) or hasattr(y, "__get__"))
                and not any(functions_in(y))
                and not kinds.is_inert(y)
            ],
        )
        for base in (*x.__bases__, type(x)):
            self._include(base, found)
        return None

    def _include(self, kind: type, found: Found) -> None:
        """A class that a check of the type has pinned."""
        if id(kind) not in self.found:
            self.found[id(kind)] = Found(kind, self.writer.constant(kind), Path.fixed(kind, kind.__name__))
            self._inspect_class(self.found[id(kind)])
        self._adopt(found, self.found[id(kind)])

    def _inspect_instance(self, found: Found) -> None:
        x, kind, source, writer = found.x, type(found.x), found.source, self.writer
        if hasattr(kind, "fused_parts"):
            return self._attributes(found, *kind.fused_parts)
        if (kind.__dictoffset__ or isinstance(x, threading.local)) and kind not in (
            collections.OrderedDict,
            staticmethod,
            classmethod,
        ):
            own = writer.variable(f"{source}.__dict__")
            writer.require_keys(own, vars(x), found.path)
            self.changes.keys(found.path, vars(x))
            self._add_space(found, vars(x), own)
        slots = [
            name
            for own in kind.__mro__
            if "__slots__" in vars(own)
            for name, y in vars(own).items()
            if type(y) is types.MemberDescriptorType
        ]
        if slots:
            self._add_space(found, None, "", slots)
        self._include(kind, found)
        if isinstance(x, _CONTAINERS):
            self._inspect_container(found)
        elif isinstance(x, (int, float, str)):
            base = next(base for base in (int, float, str) if isinstance(x, base))
            writer.require(f"{base.__name__}.__repr__({source}) == {base.__repr__(x)!r}", found.path)
        for holder, names in _PARTS.items():
            if isinstance(x, holder):
                self._attributes(found, *names)
        return None

    def _inspect_container(self, found: Found) -> None:
        x, source, writer, path = found.x, found.source, self.writer, found.path
        base = next(base for base in _CONTAINERS if isinstance(x, base))
        is_dict, is_exact = isinstance(x, dict), type(x) in (base, collections.defaultdict)
        keys = list(base.__iter__(x))
        members = [dict.__getitem__(x, key) for key in keys] if is_dict else keys
        self._values += len(keys)
        if self._values > _MOST_VALUES:
            return self._stop(f"it can reach more than {_MOST_VALUES:,} values, by way of {path.text}")
        if base not in (tuple, frozenset):
            self.changes.container(path, x, base)
        if not keys:
            return writer.require(
                f"not {source if is_exact else f'{writer.constant(base)}.__len__({source})'}", path
            )
        if type(x) is dict and all(type(key) is str for key in keys):
            writer.require_keys(source, x, path)
            return self._listed(found, writer.variable(f"[*{source}.values()]"), members, keys)
        listed = (
            source
            if is_exact and base in (list, tuple)
            else writer.variable(f"list({writer.constant(base)}.__iter__({source}))")
        )
        if is_dict:
            self._listed(found, listed, keys, None)
            listed = writer.variable(f"list({writer.constant(base)}.values({source}))")
        return self._listed(
            found, listed, members, keys if is_dict else range(len(keys)) if isinstance(x, Sequence) else None
        )

    def _listed(self, found: Found, source: str, members: list[Any], keys: Sequence[Any] | None) -> None:
        if (keys is None or len(members) > _MOST_SEPARATE) and all(map(kinds.is_value, members)):
            return self.writer.require(f"same_values({source}, {self.writer.constant(members)})", found.path)
        self._compares |= keys is None
        self.writer.require(f"len({source}) == {len(members)}", found.path)
        for i, y in enumerate(members):
            path = (
                Path.fixed(y, found.path.text)
                if keys is None or not kinds.is_value(keys[i])
                else found.path.to(ITEM, keys[i])
            )
            self._queue.append((y, f"{source}[{i}]", path, found))
        return None

    def _read_variables(self, code: types.CodeType, variables: dict[str, Any]) -> None:
        source, is_users = self.writer.constant(variables), not kinds.is_torchs(variables.get("__name__"))
        for name in reading_of(code).variables:
            if (id(variables), name) in self._variables:
                continue
            self._variables.add((id(variables), name))
            path = Path.fixed(variables, "").to(ITEM, name, name)
            if name in variables:
                self._store(variables, name, variables[name], f"{source}[{name!r}]", path, None)
            elif is_users:
                self.writer.require(f"{name!r} not in {source}", path)
                if kinds.is_impure(getattr(builtins, name, None)):
                    self._give_up(f"it calls {name}")
