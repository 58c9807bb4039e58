"""All that a function can read besides its items, found as it runs, and the checks that it is unchanged.

The walk starts at the function and its other arguments. It takes containers whole; and functions, objects,
classes and modules by the names in the code that has really run, each time before that code starts. An object
is checked by its type and contents rather than its identity, so a new one like it needs no new trace. What
the walk cannot see into makes the trace volatile.
"""

import contextlib
import importlib.util
import re
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import kinds
from .bytecode import reading_of
from .guard import GuardWriter
from .inspector import Inspector
from .paths import ATTRIBUTE, ITEM, Path
from .reach import Found
from .streams import Streams

_MEMBERS = ("_parameters", "_buffers", "_modules")  # where a module's __getattr__ looks
_GET_MEMBER, _SET_MEMBER = torch.nn.Module.__getattr__.__code__, torch.nn.Module.__setattr__.__code__
# Grad mode and autocast are not among these, since each of their states has its own traces.
_GETTER = re.compile(r"(is|are)_(?!grad|autocast).*_enabled$|get_(num_|float32_|deterministic_)")
_TENSOR_FACTS = (
    "requires_grad",
    "is_leaf",
    "device",
    "is_cuda",
    "is_cpu",
    "stride()",
    "is_contiguous()",
    "dim_order()",
    "storage_offset()",
    "is_conj()",
    "is_neg()",
    "grad_fn is None",
)


class Surroundings(Inspector):
    def __init__(
        self, roots: Sequence[Any], names: Sequence[str], writer: GuardWriter, streams: Streams | None = None
    ) -> None:
        """`streams` is for the walk of a whole function, whose guard takes the varying numbers."""
        super().__init__(writer, streams)
        self.handles_errors = self.asks_types = False
        self._nested: set[int] = set()  # the code of functions that followed code may define
        self._packages: set[str] = set()
        self._queue.extend(
            (x, f"roots[{i}]", Path(i, (), name), None)
            for i, (x, name) in enumerate(zip(roots, names, strict=True))
        )
        # Users add methods to Tensor, and code reaches those by way of the items.
        found = self.found[id(Tensor)] = Found(Tensor, writer.constant(Tensor), Path.fixed(Tensor, "Tensor"))
        self._add_space(found, vars(Tensor), writer.constant(vars(Tensor)))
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
            reading = reading_of(code)
            for found in filter(None, map(self.found.get, map(id, frame.f_locals.values()))):
                for space in found.spaces if not isinstance(found.x, Tensor) else ():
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
        # Torch names those of its arguments alone, which `enter` sees.
        self._names |= reading.attributes.difference(() if is_users else _MEMBERS)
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

    def _look_up(self, module: Any, name: str) -> None:
        """As Module.__getattr__ does, so that a large model's other layers need no checks."""
        found = self.found.get(id(module))
        if found is None or (id(module), name) in self._variables:
            return
        self._variables.add((id(module), name))
        path = found.path.to(ATTRIBUTE, name)
        for key in _MEMBERS:
            members, source = vars(module).get(key, {}), f"{found.spaces[0].source}[{key!r}]"
            if id(members) in self.found:  # whole, and perhaps before functional_call swapped the member
                if name in members:
                    return None
            elif name in members:
                return self._store(members, name, members[name], f"{source}[{name!r}]", path, found)
            self.writer.require(f"{name!r} not in {source}", path)
        return None

    # After the run.

    def variables(self) -> set[str]:
        """The names of the globals that were read, among others."""
        return {name for _, name in self._variables}

    def is_named(self, name: str) -> bool:
        """Whether the user's code has it as an attribute or a global."""
        return name in self._users_names or name in self.variables()

    def _settings_of(self, found: Found) -> list[str]:
        """How to read the settings of torch's that an object gives, which no walk can see."""
        x = found.x
        if isinstance(x, (types.FunctionType, types.BuiltinFunctionType)):
            return ["()"] if kinds.is_torchs(x.__module__) and _GETTER.match(x.__name__) else []
        if not type(x).__module__.startswith("torch.backends"):
            return []
        return [f".{name}" for name in sorted(self._users_names) if name.isidentifier()]

    def finish(self) -> None:
        """Adds the checks that depend on all the code that has run."""
        writer, facts = (
            self.writer,
            [fact for fact in _TENSOR_FACTS if fact.partition(" ")[0].rstrip("()") in self._users_names],
        )
        if not self.variables().isdisjoint(("getattr", "hasattr")):
            facts.append("__dict__.keys() | set()")
        for found in self.found.values():
            for fact in facts if isinstance(found.x, Tensor) else ():
                writer.require(
                    f"({found.source}.{fact}) == {writer.constant(eval(f'x.{fact}', {'x': found.x}))}",
                    found.path,
                )
            for setting in self._settings_of(found):
                with contextlib.suppress(AttributeError, RuntimeError, SyntaxError, TypeError):
                    if kinds.is_value(value := eval(f"x{setting}", {"x": found.x})):
                        writer.require_value(f"{found.source}{setting}", value, found.path)
        for space in self._spaces:
            if space.owner.x is Tensor or (
                isinstance(space.owner.x, (types.ModuleType, types.FunctionType))
                and not kinds.is_trusted(getattr(space.owner.x, "__name__", ""))
                and space.entries is not None
            ):
                absent = frozenset(self._users_names - space.names)
                keys = (
                    f"len({space.source}) == {len(space.names)}"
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
