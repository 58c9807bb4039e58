"""A program's generated kernel, launched on plain tensors."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._cuda.compiler import Source
from ..._cuda.errors import Unavailable
from ..._dispatch import native
from ..._dispatch.inspection import is_capturing
from ..form.statements import Form, Output
from ..graph import HALVES
from ..limits import Unsupported
from ..tape.run import with_contiguous_items
from .layout import BY_VALUE, DENSE, STRIDED, THREADS, WARP, Layout, Variant
from .render import ENTRY, render

_MOST_BYTES = 1 << 30  # of scratch, for which the batch is cut into several launches
_MOST_BY_VALUE, _MOST_ARGUMENTS = 32, 512  # words of one tensor, and of a launch


def _by_value(x: Tensor) -> list[int]:
    words = (torch.view_as_real(x) if x.is_complex() else x).flatten().tolist()
    is_real = x.is_floating_point() or x.is_complex()
    return (
        list(struct.unpack(f"{len(words)}q", struct.pack(f"{len(words)}d", *words)))
        if is_real
        else list(map(int, words))
    )


def dense_source(form: Form) -> str:
    """For contiguous inputs."""
    runtime: Any = native.load("cuda").runtime
    return "\n".join(render(Layout(form), Variant((DENSE,) * len(form.inputs), False), runtime.recipes))


class Kernel:
    """Calling it is like calling a Tape, but gives None if it cannot be compiled."""

    def __init__(self, name: str, form: Form, runtime: Any) -> None:
        self.name, self.form, self.runtime = name, form, runtime
        self.signals, self.layout = list(form.signals), Layout(form)
        self._handles: dict[Any, list[int]] = {}

    def prepared(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], Variant]:
        """The inputs as the kernel takes them, and how they come."""
        form, layout = self.form, self.layout
        device, inputs, kinds = (
            operands[form.shared.index(False)].device,
            list(operands),
            [DENSE] * len(operands),
        )
        for i in layout.used:
            x, is_shared = (
                (inputs[i].float() if inputs[i].dtype in HALVES else inputs[i].resolve_conj().resolve_neg()),
                form.shared[i],
            )
            if (
                is_shared
                and x.is_cpu
                and (x.ndim == 0 or x.device != device)
                and x.numel() <= _MOST_BY_VALUE
                and i not in layout.addressed
            ):
                inputs[i], kinds[i] = x, BY_VALUE
                continue
            x = x.to(device)
            inputs[i] = with_contiguous_items(x, is_shared) if i in layout.addressed else x
            kinds[i] = DENSE if inputs[i].is_contiguous() else STRIDED
        return inputs, Variant(
            tuple(kinds), layout.terms > 0 and torch.are_deterministic_algorithms_enabled()
        )

    def sources(self, variant: Variant) -> list[Source]:
        return [Source(text) for text in render(self.layout, variant, self.runtime.recipes)]

    def __call__(self, operands: Sequence[Tensor], count: int) -> tuple[list[Tensor], Tensor | None] | None:
        form, (inputs, variant) = self.form, self.prepared(operands)
        first = operands[form.shared.index(False)]
        key = variant, first.get_device()
        try:
            if key not in self._handles:
                device = self.runtime.device_of(first)
                self._handles[key] = [
                    self.runtime.function(source, ENTRY, device) for source in self.sources(variant)
                ]
            outputs, statuses = self._launched(self._handles[key], inputs, variant, first, count)
        except (Unavailable, Unsupported) as error:
            self.runtime.warn(f"the fused function {self.name}", error)
            return None
        if not self.signals:
            return outputs, None
        if not is_capturing(statuses):
            return outputs, statuses if statuses.any() else None
        failures = sum(1 << bit for bit, signal in enumerate(self.signals) if signal.kind != "warn")
        for y, output in zip(outputs, form.outputs, strict=True):
            if output.is_summed and output.slot.is_differentiable:
                y.masked_fill_((statuses & failures).any(), math.nan)
        return outputs, None

    def _launched(
        self, handles: Sequence[int], inputs: Sequence[Tensor], variant: Variant, like: Tensor, count: int
    ) -> tuple[list[Tensor], Tensor]:
        layout, nothing = self.layout, like.new_empty(0)

        def buffer(size: int, dtype: torch.dtype, is_zero: bool = False) -> Tensor:
            return (like.new_zeros if is_zero else like.new_empty)(size, dtype=dtype) if size else nothing

        own = [
            like.new_empty((count, *shape), dtype=torch.float32 if dtype in HALVES else dtype)
            for (shape, dtype), *_ in layout.own_outputs
        ]
        statuses, once = (
            buffer(count * bool(self.signals), torch.int32),
            buffer(layout.once_bytes, torch.uint8),
        )
        totals, sums = buffer(layout.total_words, torch.float64, True), nothing
        terms = layout.terms * variant.is_deterministic
        each = layout.scratch_bytes + 16 * terms + 8 * layout.warp_words // WARP + 1
        chunk = max(_MOST_BYTES // each // THREADS, 1) * THREADS
        for start in range(0, max(count, 1), chunk):
            some = min(chunk, count - start)
            items, blocks = None if some == count else slice(start, start + some), -(-some // THREADS)
            pointers, numbers = self._arguments(inputs, variant, items)
            by_warps = buffer(-(-some // WARP) * layout.warp_words, torch.float64, True)
            # A term that an item does not reach adds zero, and those are spread over the places.
            places = torch.arange(terms * some, device=like.device) % layout.real_words if terms else nothing
            added = buffer(terms * some, torch.float64, True)
            pointers += [y if items is None else y[items] for y in (*own, statuses)]
            pointers += [
                by_warps,
                totals,
                buffer(layout.scratch_bytes * blocks * THREADS, torch.uint8),
                once,
                places,
                added,
            ]
            if len(pointers) + len(numbers) >= _MOST_ARGUMENTS:
                raise Unsupported("it has more tensors and numbers than a kernel can be given")
            if layout.has_setup and start == 0:
                self.runtime.launch(handles[0], 1, 1, 0, pointers, [some, *numbers])
            self.runtime.launch(handles[-1], blocks, THREADS, 0, pointers, [some, *numbers])
            if terms:
                totals[: layout.real_words].index_put_((places,), added, accumulate=True)
            if layout.warp_words:
                total = by_warps.view(-1, layout.warp_words).sum(0)
                sums = total if start == 0 else sums + total
        rest = iter(own)
        outputs = [
            self._sum(y, sums, totals) if y.is_summed else next(rest).to(y.slot.dtype)
            for y in self.form.outputs
        ]
        return outputs, statuses

    def _arguments(
        self, inputs: Sequence[Tensor], variant: Variant, items: slice | None
    ) -> tuple[list[Tensor], list[int]]:
        pointers, numbers = [], []
        for i in self.layout.used:
            x, is_shared = inputs[i], self.form.shared[i]
            if variant.inputs[i] == BY_VALUE:
                numbers += _by_value(x)
                continue
            pointers.append(x if is_shared or items is None else x[items])
            if variant.inputs[i] == STRIDED:
                numbers += [0] * is_shared + [stride * (1 + x.is_complex()) for stride in x.stride()]
        return pointers, numbers

    def _sum(self, output: Output, sums: Tensor, totals: Tensor) -> Tensor:
        layout, ((shape, dtype), buffer, *_) = self.layout, output
        words = (
            sums[layout.by_warps[buffer] :] if buffer in layout.by_warps else totals[layout.totals[buffer] :]
        )
        words = words[: buffer.words]
        if not output.slot.is_differentiable:
            return (
                words.view(torch.int64).view(shape).to(dtype, copy=True)
                if buffer.words
                else words.to(dtype).view(shape)
            )
        if dtype.is_complex:
            return torch.complex(words[::2], words[1::2]).view(shape).to(dtype, copy=True)
        return words.view(shape).to(dtype, copy=True)
