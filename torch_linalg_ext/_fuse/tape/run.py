"""A tape, loaded into a library and run on plain tensors."""

import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._dispatch import native, private
from ..form.statements import Form, walk
from ..graph import HALVES
from .assembly import assemble

# Tapes to free at the next load. A garbage collection may run under a tracer, where no op must be called.
_unwanted: list[tuple[native.Backend, int]] = []


def with_contiguous_items(x: Tensor, is_shared: bool) -> Tensor:
    """A batch that repeats one item is not written out."""
    if is_shared or not len(x) or x.is_contiguous():
        return x.contiguous()
    return (
        x if x[0].is_contiguous() else x[0].contiguous().expand_as(x) if x.stride(0) == 0 else x.contiguous()
    )


class Tape:
    """Calling it returns the outputs and, unless no item has a signal, a bit for each item's signals."""

    def __init__(self, form: Form, backend: native.Backend) -> None:
        self.signals = list(form.signals)
        self._number = int(backend.ops.load_tape(torch.tensor(assemble(form, backend), dtype=torch.int64)))
        weakref.finalize(self, _unwanted.append, (backend, self._number))
        for _ in range(len(_unwanted)):
            library, unwanted = _unwanted.pop()
            library.ops.free_tape(unwanted)
        self._run = private.unwrapped(backend.ops.run_tape.default)
        self._tables = [buffer.table for buffer in form.buffers("table")]
        self._has_loops = any(x.op == "loop" for x in walk([*form.setup, *form.body]))
        addressed = {buffer.position for buffer in form.buffers("input")}
        self._prepared = [
            (i, form.shared[i])
            for i, (shape, dtype) in enumerate(form.inputs)
            if i in addressed or len(shape) > 2 or dtype not in (torch.float32, torch.float64)
        ]
        self._narrowed = [(i, y.slot.dtype) for i, y in enumerate(form.outputs) if y.slot.dtype in HALVES]
        self._outputs = len(form.outputs)

    def __call__(self, operands: Sequence[Tensor], count: int) -> tuple[list[Tensor], Tensor | None]:
        inputs = [*operands, *self._tables]
        for i, is_shared in self._prepared:
            x = operands[i]
            inputs[i] = with_contiguous_items(x.float() if x.dtype in HALVES else x, is_shared)
        interruptible = self._has_loops and threading.current_thread() is threading.main_thread()
        while True:
            try:
                outputs = self._run(self._number, count, inputs, interruptible)
                break
            except RuntimeError as error:
                if "torch_linalg_ext: interrupted" not in str(error):
                    raise native.translated(error) from None
            interruptible = False  # Python's handler has let the program go on
        statuses = outputs.pop() if len(outputs) > self._outputs else None
        for i, dtype in self._narrowed:
            outputs[i] = outputs[i].to(dtype)
        return outputs, statuses
