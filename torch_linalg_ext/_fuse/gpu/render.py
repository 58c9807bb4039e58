"""The text of a program's kernel, in which a thread runs one item; and of its setup, if that has a launch."""

import collections
import linecache
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..form.nodes import TRUE, Access, Buffer, Site
from ..form.statements import Loop, Output, Statement, reads, walk
from ..graph import word_dtype
from ..limits import Unsupported
from ..lower.kernels import kernel_named
from .expressions import TYPES, dot, elementwise, literal
from .layout import BY_VALUE, DENSE, STRIDED, THREADS, WARP, Layout, Variant

ENTRY = "fused_kernel"

_OPENING = (
    f'extern "C" __global__ void __launch_bounds__({THREADS}) {ENTRY}(const __grid_constant__ Arguments a) {{'
)
_MOST_STAGED_BYTES = 512  # of an item's tensor that passes through shared memory
_MOST_INLINED = 3  # calls of one kernel; more share a function
_MOST_IDLE = 200  # lines for which a shared word keeps a register, rather than be read again
_MOST_TABLE = 1 << 18


def _words(layout: Layout, position: int) -> int:
    shape, dtype = layout.form.inputs[position]
    return math.prod(shape) * (1 + dtype.is_complex)


def _arguments(layout: Layout, variant: Variant) -> list[str]:
    """In the order of run.py's launches: the pointers, and then the numbers."""
    form, pointers, numbers = layout.form, [], ["int64_t count"]
    for i in layout.used:
        if variant.inputs[i] == BY_VALUE:
            numbers.append(
                f"{'double' if form.inputs[i].is_differentiable else 'int64_t'} x{i}[{_words(layout, i)}]"
            )
            continue
        pointers.append(f"const {TYPES[word_dtype(form.inputs[i].dtype)]}* x{i}")
        if variant.inputs[i] == STRIDED:
            numbers.append(f"int64_t strides{i}[{1 + len(form.inputs[i].shape)}]")
    pointers += [f"{TYPES[y.buffer.dtype]}* y{y.buffer.position}" for y in layout.own_outputs]
    pointers += ["int32_t* statuses", "double* by_warps", "double* totals", "char* scratch", "char* once"]
    return [*pointers, "int64_t* places", "double* terms", *numbers]


class _Renderer:
    def __init__(
        self, layout: Layout, variant: Variant, recipe_of: Callable[..., Any], is_setup: bool
    ) -> None:
        self.layout, self.form, self.variant, self.is_setup = layout, layout.form, variant, is_setup
        self.recipe_of = recipe_of
        self.lines: list[str] = []
        self.head: list[str] = []
        self.headers = {"cuda/fused.h": None}
        self.depth, self.place, self.staged_bytes = 1, "", 0
        self.defined: set[Any] = set()
        self.renamed: dict[int, str] = {}
        self.last_uses: dict[int, int] = {}  # of the words of shared inputs, as lines
        self.tables = {table: f"table{i}" for i, table in enumerate(self.form.buffers("table"))}
        self.scratch = {buffer: f"scratch{i}" for i, buffer in enumerate(self.form.buffers("scratch"))}
        self.calls = collections.Counter(
            x.detail for x in walk([*self.form.setup, *self.form.body]) if x.op == "call"
        )
        self.functions: dict[Site, str] = {}

    def emit(self, *lines: str) -> None:
        self.lines += ("  " * self.depth + line for line in lines)

    def name(self, x: int) -> str:
        if x in self.form.constants:
            return literal(self.form.constants[x], self.form.dtypes[x])
        return self.renamed.get(x, f"v{x}")

    def define(self, x: int, text: str, qualifier: str = "const ") -> None:
        self.emit(f"{qualifier}{TYPES[self.form.dtypes[x]]} {self.name(x)} = {text};")

    def text(self) -> str:
        form, layout = self.form, self.layout
        if self.is_setup:
            self._declare_scratch(form.shared_scratch)
            self._top_level(form.setup)
            self.emit(*(f"{self._handed(x)} = v{x};" for x in layout.handed))
        else:
            self.emit("const Items items(a.count);", "if (items.count <= 0) return;")
            self.emit(*["int64_t term = items.own;"] * (self.variant.is_deterministic and layout.terms > 0))
            self._declare_scratch(self.scratch)
            self._top_level([*([] if layout.has_setup else form.setup), *form.body])
            self._finish()
        for table, name in self.tables.items():
            if table.words > _MOST_TABLE:
                raise Unsupported(
                    f"it makes a constant of more than {_MOST_TABLE:,} entries", "make it outside"
                )
            entries = ", ".join(literal(x, table.dtype) for x in table.table.tolist())  # type: ignore[union-attr]
            self.head.append(f"__device__ const {TYPES[table.dtype]} {name}[] = {{{entries}}};")
        staging = f"  __shared__ double staging[{THREADS // WARP}][{self.staged_bytes // 8}];"
        return "\n".join(
            [
                *(f'#include "{header}"' for header in self.headers),
                "\nusing namespace fused;\n\nstruct Arguments {",
                *(f"  {field};" for field in _arguments(layout, self.variant)),
                "};\n",
                *self.head,
                _OPENING,
                *[staging] * (self.staged_bytes > 0),
                *self.lines,
                "}\n",
            ]
        )

    # Inputs and memory.

    def _handed(self, x: int) -> str:
        return f"at<{TYPES[self.form.dtypes[x]]}>(a.once, {self.layout.handed[x]})"

    def _declare_scratch(self, buffers: Iterable[Buffer]) -> None:
        layout = self.layout
        for buffer in (buffer for buffer in self.scratch if buffer in buffers):
            kind, name = TYPES[buffer.dtype], self.scratch[buffer]
            if buffer in layout.local:
                self.emit(f"{kind} {name}[{buffer.words}];")
            elif buffer in layout.scratch:  # with a column for each thread
                self.emit(
                    f"{kind}* const {name} = items.column<{kind}>(a.scratch, {layout.scratch[buffer]});"
                )
            else:
                self.emit(f"{kind}* const {name} = &at<{kind}>(a.once, {layout.shared_scratch[buffer]});")

    def _is_staged(self, words: int, dtype: torch.dtype) -> bool:
        if not (dtype.is_floating_point and 1 < words <= _MOST_STAGED_BYTES // dtype.itemsize):
            return False
        self.staged_bytes = max(self.staged_bytes, WARP * (words | 1) * dtype.itemsize)
        return True

    def _start(self, position: int) -> str:
        """Of this thread's item in an input."""
        if self.form.shared[position]:
            return "0"
        is_dense = self.variant.inputs[position] == DENSE
        return f"items.own * {_words(self.layout, position) if is_dense else f'a.strides{position}[0]'}"

    def _fetch(self, values: Iterable[int]) -> None:
        """Inputs are read just before their first use, which keeps fewer registers live."""
        form = self.form
        for x in values:
            if x in form.words and form.shared[form.words[x][0]]:
                line = len(self.lines)
                if line - self.last_uses.get(x, line) > _MOST_IDLE:
                    self.renamed[x] = f"v{x}_{line}"
                    self.defined.remove(x)
                self.last_uses[x] = line
            if x in self.defined or not (x in form.words or (x in self.layout.handed and not self.is_setup)):
                continue
            self.defined.add(x)
            self.define(x, self._word(*form.words[x], form.dtypes[x]) if x in form.words else self._handed(x))

    def _word(self, position: int, word: int, dtype: torch.dtype) -> str:
        kind, (shape, whole), words = (
            self.variant.inputs[position],
            self.form.inputs[position],
            _words(self.layout, position),
        )
        if kind == BY_VALUE:
            return f"a.x{position}[{word}]"
        if kind == DENSE and not self.form.shared[position] and self._is_staged(words, dtype):
            if f"x{position}" not in self.defined:
                self.defined.add(f"x{position}")
                self.emit(
                    f"{TYPES[dtype]} x{position}[{words}];",
                    f"items.load(x{position}, a.x{position}, staging[threadIdx.x / {WARP}]);",
                )
            return f"x{position}[{word}]"
        terms = [self._start(position), str(word)]
        if kind == STRIDED:
            entry, terms[1] = divmod(word, 1 + whole.is_complex)[0], str(word % (1 + whole.is_complex))
            for dim in reversed(range(len(shape))):
                entry, index = divmod(entry, shape[dim])
                terms += [f"{index} * a.strides{position}[{1 + dim}]"] * (index > 0)
        return f"a.x{position}[{' + '.join(term for term in terms if term != '0') or 0}]"

    def _element(self, buffer: Buffer, word: str) -> str:
        if buffer.kind == "input":
            return f"a.x{buffer.position}[{self._start(buffer.position)} + {word}]"
        if buffer.kind == "output":
            return f"a.y{buffer.position}[items.own * {buffer.words} + {word}]"
        name = self.tables.get(buffer) or self.scratch[buffer]
        return f"{name}[{word} * threads()]" if buffer in self.layout.scratch else f"{name}[{word}]"

    def _address(self, access: Access, index: int) -> str:
        return f"add(int64_t({access.offset}), mul(int64_t({access.scale}), {self.name(index)}))"

    def _add_to_sum(self, buffer: Buffer, word: str, value: str) -> str:
        layout = self.layout
        if buffer in layout.by_warps:
            row = f"items.first / {WARP} * {layout.warp_words}"
            return f"items.add_up(a.by_warps[{row} + {layout.by_warps[buffer]} + {word}], {value});"
        place = f"{layout.totals[buffer]} + {word}"
        if not buffer.dtype.is_floating_point:
            return f"if (items.exists) add_to_integer(a.totals + {place}, {value});"
        if self.variant.is_deterministic:
            return f"if (items.exists) a.places[term] = {place}, a.terms[term] = {value}, term += a.count;"
        return f"if (items.exists) atomicAdd(a.totals + {place}, double({value}));"

    def _write(self, op: str, access: Access, index: int, value: int) -> None:
        buffer, term = access.buffer, self.name(value)
        if buffer in self.layout.by_warps or buffer in self.layout.totals:
            write = self._add_to_sum(buffer, "word", term)
        else:
            target = self._element(buffer, "word")
            condition = "if (items.exists) " * (buffer.kind == "output")
            write = f"{condition}{target} = {f'add({target}, {term})' if op == 'add_to' else term};"
        self.emit(
            f"if (const int64_t word = {self._address(access, index)}; within(word, {buffer.words})) {write}"
        )

    def _fill(self, buffer: Buffer, value: str, condition: str = "") -> None:
        loop = f"for (int64_t i = 0; i < {buffer.words}; ++i) {self._element(buffer, 'i')} = {value};"
        self.emit(f"if ({condition}) {loop}" if condition else loop)

    # Statements.

    def _top_level(self, statements: Sequence[Statement]) -> None:
        for y in self.layout.own_outputs if not self.is_setup else ():
            if y.buffer.accumulates:
                self._fill(y.buffer, "0", "items.exists")
        for statement in statements:
            self._fetch(reads(statement))
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        op, results, operands, detail, place = statement
        if place and place != self.place:
            file, _, line = place.rpartition(":")
            self.emit(
                f"// {linecache.getline(file, int(line)).strip().rstrip(chr(92))}".encode(
                    "ascii", "replace"
                ).decode()
            )
        self.place, names, dtypes = place, list(map(self.name, operands)), self.form.dtypes
        if op == "loop":
            self._loop(detail)
        elif op == "call":
            self._call(detail, results, names)
        elif op == "clear":
            self._fill(detail.buffer, "0")
        elif op in ("store", "add_to"):
            self._write(op, detail, *operands)
        elif op == "load":
            word = f"kept_within({self._address(detail, operands[0])}, {detail.buffer.words})"
            self.define(results[0], self._element(detail.buffer, word))
        elif op == "dot":
            self.define(results[0], dot(names, dtypes[results[0]], detail))
        else:
            self.define(results[0], elementwise(op, names, dtypes[operands[-1]], dtypes[results[0]]))

    def _loop(self, loop: Loop) -> None:
        for x, first in zip(loop.carried, loop.firsts, strict=True):
            self.define(x, self.name(first), "")
        condition = "" if loop.enter == TRUE else f"if ({self.name(loop.enter)}) "
        step = f"v{loop.step}"
        self.emit(f"{condition}FUSED_LOOP for (int64_t {step} = 0; {step} < {loop.length}; ++{step}) {{")
        self.depth += 1
        for statement in loop.body:
            self._statement(statement)
        self.emit(
            *(f"const auto next{x} = {self.name(y)};" for x, y in zip(loop.carried, loop.nexts, strict=True))
        )
        self.emit(*[f"const bool again = {self.name(loop.again)};"] * (loop.again != TRUE))
        self.emit(*(f"v{x} = next{x};" for x in loop.carried), *["if (!again) break;"] * (loop.again != TRUE))
        self.depth -= 1
        self.emit("}")

    def _call(self, site: Site, results: Sequence[int | None], operands: Sequence[str]) -> None:
        kind = TYPES[site.dtype]
        if site not in self.functions:
            problem = kernel_named(site.kernel).sizes(
                [x and torch.empty(x[0], device="meta") for x in site.inputs]
            )
            recipes = self.recipe_of(
                site.kernel, site.flags, site.dtype.to_complex() if site.is_complex else site.dtype, **problem
            )
            if not recipes:
                raise Unsupported(f"the kernel {site.kernel} does not take these sizes on a GPU")
            recipe, absent = (
                recipes[0]._replace(k=problem["k"]),
                sum((x is None) << i for i, x in enumerate(site.inputs)),
            )
            self.headers[recipe.header], self.functions[site] = None, f"{site.kernel}{len(self.functions)}"
            inlining = (
                "__forceinline__"
                if self.calls[site] <= _MOST_INLINED and recipe.scheme == "thread"
                else "__noinline__"
            )
            self.head.append(
                f"__device__ {inlining} void {self.functions[site]}(const {kind}* in, {kind}* out) {{\n"
                f"  tle::InThread<{recipe.fixed}, {absent}>::run(in, out);\n}}\n"
            )
        number = len(self.lines)
        self.emit(
            f"const {kind} inputs{number}[] = {{{', '.join(operands) or 0}}};",
            f"{kind} outputs{number}[{len(results)}];",
        )
        self.emit(f"{self.functions[site]}(inputs{number}, outputs{number});")
        for word, x in enumerate(results):
            if x is not None:
                self.define(x, f"outputs{number}[{word}]")

    # Outputs.

    def _finish(self) -> None:
        """While a graph is being captured nothing can mend an item that fails, so it gets NaN."""
        signals = self.form.signals
        self._fetch(signals.values())
        if signals:
            bits = " | ".join(f"{self.name(x)} << {bit}" for bit, x in enumerate(signals.values()))
            self.emit(f"if (items.exists) a.statuses[items.own] = {bits};")
        failed = " || ".join(self.name(x) for signal, x in signals.items() if signal.kind != "warn")
        self.emit(*[f"const bool failed = {failed};"] * bool(failed))
        for output in self.form.outputs:
            self._fetch(output.words or ())
            self._output(
                output,
                literal(math.nan, output.buffer.dtype) if failed and output.slot.is_differentiable else "",
            )

    def _output(self, output: Output, spoiled: str) -> None:
        buffer, words = output.buffer, list(map(self.name, output.words or ()))
        if output.is_summed:
            return self.emit(*(self._add_to_sum(buffer, str(word), x) for word, x in enumerate(words)))
        words = [f"failed ? {spoiled} : {x}" for x in words] if spoiled else words
        if self._is_staged(len(words), buffer.dtype):
            self.emit(f"const {TYPES[buffer.dtype]} y{buffer.position}[] = {{{', '.join(words)}}};")
            self.emit(
                f"items.store(y{buffer.position}, a.y{buffer.position}, staging[threadIdx.x / {WARP}]);"
            )
        elif words:
            self.emit(
                *(
                    f"if (items.exists) {self._element(buffer, str(word))} = {x};"
                    for word, x in enumerate(words)
                )
            )
        elif spoiled and buffer.words:
            self._fill(buffer, spoiled, "failed && items.exists")
        return None


def render(layout: Layout, variant: Variant, recipe_of: Callable[..., Any]) -> list[str]:
    """The kernels, in the order of their launches."""
    return [
        _Renderer(layout, variant, recipe_of, is_setup).text()
        for is_setup in (True, False)[not layout.has_setup :]
    ]
