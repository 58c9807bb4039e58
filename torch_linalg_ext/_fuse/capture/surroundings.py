"""All that a function can read besides its items, found as it runs, and the checks that it is unchanged.

The walk starts at the function and its other arguments. It takes containers whole; and functions, objects,
classes and modules by the names in the code that has really run, each time before that code starts. An object
is checked by its type and contents rather than its identity, so a new one like it needs no new trace. What
the walk cannot see into makes the trace volatile.
"""

import builtins
import collections
import contextvars
import enum
import functools
import gc
import importlib.util
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import kinds
from .bytecode import reading_of
from .changes import MISSING, Changes
from .guard import GuardWriter
from .numbers import Varying
from .paths import ATTRIBUTE, ITEM, OWN, Path

_MOST_OBJECTS, _MOST_VALUES, _MOST_BYTES = 5000, 100_000, 1 << 20
_MOST_SEPARATE = 64  # plain values of a container that are checked one by one
_MEMBERS = ("_parameters", "_buffers", "_modules")  # where a module's __getattr__ looks
_GET_MEMBER, _SET_MEMBER = torch.nn.Module.__getattr__.__code__, torch.nn.Module.__setattr__.__code__
_TENSOR_FACTS = (
    "requires_grad",
    "is_leaf",
    "device",
    "is_cuda",
    "is_cpu",
    "stride()",
    "is_contiguous()",
    "grad_fn is None",
)
_CACHE = type(functools.lru_cache(len))
_CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)
_PARTS = {
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    collections.defaultdict: ("default_factory",),
}


@dataclass(eq=False)
class _Found:
    """An object that the walk has reached. `source` is its name in the guard."""

    x: Any
    source: str
    path: Path
    is_whole: bool = False  # whether code may read attributes that it does not name
    children: list["_Found"] = field(default_factory=list)
    spaces: list["_Space"] = field(default_factory=list)


@dataclass(eq=False)
class _Space:
    """The entries of a `__dict__` or the slots of an object, of which some have been visited."""

    owner: _Found
    entries: Any
    source: str  # of the dict; empty for slots
    unvisited: set[str]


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


def _functions_in(x: Any) -> Iterable[Any]:
    for _ in range(8):
        if type(x) is types.FunctionType:
            yield x
        if isinstance(x, property):
            yield from (f for f in (x.fget, x.fset) if type(f) is types.FunctionType)
        if not isinstance(x, (types.FunctionType, staticmethod, classmethod, _CACHE)):
            return
        x = getattr(x, "__wrapped__", None)


class Surroundings:
    def __init__(self, roots: Sequence[Any], names: Sequence[str], writer: GuardWriter) -> None:
        self.writer = writer
        self.volatile = ""  # why no guard can vouch for the trace
        self.handles_errors = self.asks_types = self._compares = self._is_reflective = False
        self.numbers: dict[Any, tuple[Path, Any]] = {}  # by the key of its path
        self.found: dict[int, _Found] = {}
        self.changes = Changes()
        self._names, self._users_names = set[str](), set[str]()
        self._spaces: list[_Space] = []
        self._functions: dict[int, list[_Found]] = collections.defaultdict(list)  # by code, until that runs
        self._methods: dict[int, list[tuple[_Space, str]]] = collections.defaultdict(list)  # by code too
        self._ran: dict[int, types.CodeType] = {}
        self._nested: set[int] = set()  # the code of functions that followed code may define
        self._packages: set[str] = set()
        self._variables: set[tuple[int, str]] = set()
        self._queue: collections.deque[tuple[Any, str, Path, _Found | None]] = collections.deque()
        self._values = 0
        self._queue.extend(
            (x, f"roots[{i}]", Path(i, (), name), None)
            for i, (x, name) in enumerate(zip(roots, names, strict=True))
        )
        self._drain()

    # Code that starts.

    def is_followed(self, code: types.CodeType) -> bool:
        return id(code) in self._ran

    def enter(self, frame: types.FrameType) -> None:
        """Before a frame of code that is not trusted runs."""
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code is _GET_MEMBER:
            self._look_up(frame.f_locals["self"], frame.f_locals["name"])
        elif id(code) not in self._ran and self._is_reachable(code, str(module)):
            self._follow(code, frame.f_globals)
        if id(code) in self._ran and kinds.is_torchs(module):
            reading, found = reading_of(code), self.found.get(id(frame.f_locals.get("self")))
            for space in found.spaces if found else ():
                self._open(space, space.unvisited & reading.attributes)
            if reading.is_reflective and code is not _SET_MEMBER:
                self.lend(frame)
        self._drain()

    def lend(self, frame: types.FrameType) -> None:
        """Code that is not followed may read all of what it is given."""
        todo, seen = list(frame.f_locals.values()), set[int]()
        while todo:
            if id(x := todo.pop()) in self.found:
                self._make_whole(self.found[id(x)])
            elif type(x) in (list, tuple, dict) and id(x) not in seen:
                seen.add(id(x))
                todo += x.values() if type(x) is dict else x
        self._drain()

    def _is_reachable(self, code: types.CodeType, module: str) -> bool:
        """Methods such as `__call__` run without being named. Other code that the walk has not reached runs
        on behalf of trusted code or of Python itself, as an import or a finalizer does."""
        if id(code) in self._functions or id(code) in self._nested:
            return True
        for space, name in self._methods.pop(id(code), ()):
            self._open(space, space.unvisited & {name})
        self._drain()
        return id(code) in self._functions or module.partition(".")[0] in self._packages

    def _follow(self, code: types.CodeType, variables: dict[str, Any]) -> None:
        self._ran[id(code)] = code
        self._nested.update(id(x) for x in code.co_consts if isinstance(x, types.CodeType))
        reading, module = reading_of(code), str(variables.get("__name__"))
        is_users = not kinds.is_torchs(module)
        if is_users:
            self._packages.update({module.partition(".")[0]} - sys.stdlib_module_names)
            self._users_names |= reading.attributes
            self.handles_errors |= reading.handles_errors
            self._compares |= reading.compares
        self.asks_types |= is_users and "type" in reading.variables
        self._names |= reading.attributes - set(
            () if is_users else _MEMBERS
        )  # torch names those of `self` alone
        for space in self._spaces:
            self._open(space, space.unvisited & self._names_for(space.owner))
        for found in self._functions.pop(id(code), ()):
            self._expand(found)
        self._read_variables(code, variables)
        for name in reading.imports if is_users else ():
            name = importlib.util.resolve_name(name, variables.get("__package__"))
            for imported in {name, name.partition(".")[0]}:
                source = f"{self.writer.constant(sys.modules)}.get({imported!r})"
                self._queue.append(
                    (
                        sys.modules.get(imported),
                        source,
                        Path.fixed(sys.modules, "").to(ITEM, imported, imported),
                        None,
                    )
                )
        if is_users and reading.is_reflective and not self._is_reflective:
            self._is_reflective = True
            for found in list(self.found.values()):
                self._make_whole(found)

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

    def _look_up(self, module: Any, name: str) -> None:
        """As Module.__getattr__ does, so that a large model's other layers need no checks."""
        found = self.found.get(id(module))
        if found is None or (id(module), name) in self._variables:
            return
        self._variables.add((id(module), name))
        path = found.path.to(ATTRIBUTE, name)
        for key in _MEMBERS:
            members, source = vars(module).get(key, {}), f"{found.spaces[0].source}[{key!r}]"
            if name in members:
                return self._store(members, name, members[name], f"{source}[{name!r}]", path, found)
            self.writer.require(f"{name!r} not in {source}", path)

    # Objects.

    def _give_up(self, reason: str) -> None:
        self.volatile = self.volatile or reason
        self._queue.clear()

    def _drain(self) -> None:
        while self._queue and not self.volatile:
            self._visit(*self._queue.popleft())

    def _store(self, holder: Any, name: str, x: Any, source: str, path: Path, parent: _Found | None) -> None:
        self.changes.entry(path, holder, name)
        self._queue.append((x, source, path, parent))

    def _visit(self, x: Any, source: str, path: Path, parent: _Found | None) -> None:
        writer, kind = self.writer, type(x)
        if kind is Varying:
            if not x.claim(writer, source, path):
                self._give_up(f"another thread is tracing with {path.text}")
            self.numbers[path.key] = path, x.value
        elif kinds.is_value(x):
            writer.require_value(source, x, path)
            if isinstance(x, (int, float)) and kind is not bool:
                self.numbers[path.key] = path, x
        elif id(x) in self.found:
            writer.require(f"{source} is {self.found[id(x)].source}", path)
            self._adopt(parent, self.found[id(x)])
        elif len(self.found) >= _MOST_OBJECTS:
            self._give_up(f"it can reach more than {_MOST_OBJECTS:,} objects, by way of {path.text}")
        else:
            is_fixed = isinstance(x, (type, types.ModuleType, enum.Enum, _CACHE)) or kinds.is_inert(x)
            is_fixed |= kind is types.FunctionType and x.__closure__ is None and kinds.is_torchs(x.__module__)
            is_fixed |= kind is types.BuiltinFunctionType and isinstance(
                x.__self__, (type, types.ModuleType, type(None))
            )
            is_fixed |= (
                callable(x)
                and parent is not None
                and isinstance(parent.x, types.ModuleType)
                and kinds.is_trusted(parent.x.__name__)
            )
            if is_fixed:
                writer.require(f"{source} is {writer.constant(x)}", path)
                path = Path.fixed(x, path.text)
            found = self.found[id(x)] = _Found(
                x, writer.constant(x) if is_fixed else writer.variable(source), path
            )
            if not is_fixed:
                writer.require(f"type({found.source}) is {writer.constant(kind)}", path)
            self._inspect(found, is_fixed)
            self._adopt(parent, found)

    def _adopt(self, parent: _Found | None, found: _Found) -> None:
        if parent:
            parent.children.append(found)
        if self._is_reflective or (parent and parent.is_whole and not isinstance(found.x, types.ModuleType)):
            self._make_whole(found)

    def _attributes(self, found: _Found, *names: str) -> None:
        for name in names:
            self._queue.append(
                (
                    getattr(found.x, name),
                    f"{found.source}.{name}",
                    found.path.to(ATTRIBUTE, name, found.path.text),
                    found,
                )
            )

    def _through(self, found: _Found, function: Callable[[Any], Any]) -> None:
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

    def _inspect(self, found: _Found, is_fixed: bool) -> None:
        x, source, writer = found.x, found.source, self.writer
        kind: Any = type(x)
        if isinstance(x, Tensor):
            self._inspect_tensor(found)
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
        elif kind is _CACHE:
            self._through(found, cached_by)
            self._attributes(found, "__wrapped__")
        elif kind is contextvars.ContextVar:
            self._through(found, _value_of_variable)
        elif kind is weakref.ReferenceType:
            self._through(found, weakref.ReferenceType.__call__)
        elif kind is types.MappingProxyType:
            self._through(found, dict)
        elif kinds.is_transparent(kind):
            self._inspect_instance(found)
        else:
            self._give_up(f"it reads {found.path.text}, a {kind.__name__} that it cannot watch")

    def _inspect_tensor(self, found: _Found) -> None:
        x, source, writer = found.x, found.source, self.writer
        if x.layout == torch.strided and not x.is_nested:
            shape = writer.constant(tuple(map(int, x.shape)))
            writer.require(
                f"{source}.shape == {shape} and {source}.dtype is {writer.constant(x.dtype)}", found.path
            )
        self._add_space(found, None, "", ("grad", *vars(x)))

    def _inspect_function(self, found: _Found, is_fixed: bool) -> None:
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

    def _expand(self, found: _Found) -> None:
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

    def _inspect_class(self, found: _Found) -> None:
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
                and not any(_functions_in(y))
                and not kinds.is_inert(y)
            ],
        )
        for base in (*x.__bases__, type(x)):
            self._include(base, found)
        return None

    def _include(self, kind: type, found: _Found) -> None:
        """A class that a check of the type has pinned."""
        if id(kind) not in self.found:
            self.found[id(kind)] = _Found(kind, self.writer.constant(kind), Path.fixed(kind, kind.__name__))
            self._inspect_class(self.found[id(kind)])
        self._adopt(found, self.found[id(kind)])

    def _inspect_instance(self, found: _Found) -> None:
        x, kind, source, writer = found.x, type(found.x), found.source, self.writer
        if hasattr(kind, "fused_parts"):
            return self._attributes(found, *kind.fused_parts)
        if (kind.__dictoffset__ or isinstance(x, threading.local)) and kind not in (
            collections.OrderedDict,
            staticmethod,
            classmethod,
        ):
            own = writer.variable(f"{source}.__dict__")
            writer.require(f"tuple({own}) == {writer.constant(tuple(vars(x)))}", found.path)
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

    def _inspect_container(self, found: _Found) -> None:
        x, source, writer, path = found.x, found.source, self.writer, found.path
        base = next(base for base in _CONTAINERS if isinstance(x, base))
        is_dict, is_exact = isinstance(x, dict), type(x) in (base, collections.defaultdict)
        keys = list(base.__iter__(x))
        members = [dict.__getitem__(x, key) for key in keys] if is_dict else keys
        self._values += len(keys)
        if self._values > _MOST_VALUES:
            return self._give_up(f"it can reach more than {_MOST_VALUES:,} values, by way of {path.text}")
        if base not in (tuple, frozenset):
            self.changes.container(path, x, base)
        if not keys:
            return writer.require(
                f"not {source if is_exact else f'{writer.constant(base)}.__len__({source})'}", path
            )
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

    def _listed(self, found: _Found, source: str, members: list[Any], keys: Sequence[Any] | None) -> None:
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

    # Names.

    def _names_for(self, found: _Found) -> set[str]:
        is_librarys = isinstance(found.x, Tensor) or (
            isinstance(found.x, types.ModuleType)
            and (kinds.is_trusted(found.x.__name__) or found.path.text in ("sys", "os"))
        )
        return self._users_names if is_librarys else self._names

    def _add_space(self, found: _Found, entries: Any, source: str, names: Iterable[str] = ()) -> _Space:
        space = _Space(found, entries, source, {name for name in entries or names if isinstance(name, str)})
        found.spaces.append(space)
        self._spaces.append(space)
        for name in space.unvisited if isinstance(found.x, type) else space.unvisited & {"__getattr__"}:
            for function in _functions_in(entries.get(name)):
                self._methods[id(function.__code__)].append((space, name))
        self._open(space, space.unvisited & self._names_for(found))
        return space

    def _open(self, space: _Space, names: Iterable[str]) -> None:
        found = space.owner
        for name in sorted(names):
            space.unvisited.discard(name)
            if space.source:
                self._store(
                    found.x if isinstance(found.x, type) else space.entries,
                    name,
                    space.entries.get(name, MISSING),
                    f"{space.source}[{name!r}]",
                    found.path.to(OWN, name),
                    found,
                )
            elif name != "grad" or found.x.is_leaf:
                source = f"getattr({found.source}, {name!r}, {self.writer.constant(MISSING)})"
                self._store(
                    found.x,
                    name,
                    getattr(found.x, name, MISSING),
                    source,
                    found.path.to(ATTRIBUTE, name),
                    found,
                )

    def _make_whole(self, found: _Found) -> None:
        todo = [found]
        while todo:
            found = todo.pop()
            x = found.x
            module = (
                x.__name__
                if isinstance(x, types.ModuleType)
                else x.__module__
                if isinstance(x, type)
                else None
            )
            if (
                found.is_whole
                or isinstance(x, (Tensor, types.FunctionType))
                or kinds.is_trusted(module)
                or kinds.is_torchs(module)
            ):
                continue
            found.is_whole = self._compares = True
            for space in found.spaces:
                self._open(space, [name for name in space.unvisited if not name.startswith("__")])
            todo += (child for child in found.children if not isinstance(child.x, types.ModuleType))

    # After the run.

    def variables(self) -> set[str]:
        """The names of the globals that were read, among others."""
        return {name for _, name in self._variables}

    def finish(self) -> None:
        """Adds the checks that depend on all the code that has run."""
        writer, facts = (
            self.writer,
            [fact for fact in _TENSOR_FACTS if fact.partition(" ")[0].rstrip("()") in self._users_names],
        )
        for found in self.found.values():
            for fact in facts if isinstance(found.x, Tensor) else ():
                writer.require(
                    f"({found.source}.{fact}) == {writer.constant(eval(f'x.{fact}', {'x': found.x}))}",
                    found.path,
                )
        for space in self._spaces:
            if (
                isinstance(space.owner.x, (types.ModuleType, types.FunctionType))
                and not kinds.is_trusted(getattr(space.owner.x, "__name__", ""))
                and space.entries is not None
            ):
                absent = frozenset(self._users_names - {name for name in space.entries})
                keys = (
                    f"len({space.source}) == {len(space.entries)}"
                    if space.owner.is_whole
                    else f"{space.source}.keys().isdisjoint({writer.constant(absent)})"
                )
                writer.require(keys, space.owner.path)
        objects = [
            found.source
            for found in self.found.values()
            if not found.source.startswith("c") and not isinstance(found.x, (tuple, types.MethodType))
        ]
        if self._compares and len(objects) > 1:
            writer.require(
                f"len(set(map(id, ({', '.join(objects)})))) == {len(objects)}",
                Path.fixed(None, "which objects are the same"),
            )


def _value_of_variable(variable: contextvars.ContextVar[Any]) -> Any:
    return variable.get(MISSING)
