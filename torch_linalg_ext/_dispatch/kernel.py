"""A kernel of csrc/kernels as Python sees it. All of that follows from its signature (core/signature.h)."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import direct, native, plan, thread
from .dtypes import MATRIX_DTYPES
from .shapes import broadcast_shapes

Tensors = tuple[Any, ...]  # of tensors; None stands for a zero derivative or an all-zero `info`
Spec = tuple[Sequence[int], torch.dtype]  # one output's shape without the batch, and its dtype

# The fields of a request, as csrc/bindings/ops.h defines them.
_FIRST_CONJUGATE, OMIT_CLEAN_INFO, INSIST = 1 << 8, 1 << 18, 1 << 19
COLUMN_MAJOR, AT_ONCE, ROUTED = 1 << 40, 1 << 41, 1 << 42

_OPERAND = re.compile(r"(real|complex|int)?\(((?:[^()]|\([^()]*\))*)\)(?: \?(\w+))?")
_OUTER_COMMA = re.compile(r",(?![^(]*\))")


class _Operand(NamedTuple):
    kind: str  # "real", "complex" or "int"; empty for the kernel's own dtype
    dims: list[str]
    needs: str  # the option without which an output does not exist

    def dtype(self, own: torch.dtype) -> torch.dtype:
        return {"": own, "real": own.to_real(), "complex": own.to_complex(), "int": torch.int32}[self.kind]


def _parse(operands: str) -> list[_Operand]:
    return [
        _Operand(kind, [dim.strip() for dim in _OUTER_COMMA.split(dims) if dim], needs)
        for kind, dims, needs in _OPERAND.findall(operands)
    ]


class Kernel:
    """The named kernel, with some of its options switched on for good: Kernel("det", "logarithm").

    The `flags` that the methods take add other options, as `bits` numbers them.
    """

    def __init__(self, name: str, *options: str) -> None:
        signature, known = native.cpu.signatures[name]
        inputs, _, outputs = signature.partition("->")
        self.name = name
        self.inputs, self._outputs = _parse(inputs), _parse(outputs)
        self.has_info = outputs.endswith("info")
        self.bits = {option: 1 << place for place, option in enumerate(known.split())}
        self.fixed_flags = sum(self.bits[option] for option in options)
        self.ranks = tuple(len(operand.dims) for operand in self.inputs)
        self._takes_complex = any(operand.kind == "complex" for operand in self.inputs)
        self._counts = [len(self.outputs(flags)) + self.has_info for flags in range(1 << len(self.bits))]

    def outputs(self, flags: int) -> list[_Operand]:
        """Those before `info`."""
        return [y for y in self._outputs if not y.needs or (flags | self.fixed_flags) & self.bits[y.needs]]

    def has_outputs(self, flags: int) -> list[bool]:
        """Whether each of the signature's outputs before `info` exists."""
        return [y in self.outputs(flags) for y in self._outputs]

    def sizes(self, operands: Sequence[Tensor | None]) -> dict[str, Any]:
        """The values of the signature's letters."""
        sizes = {"k": 0} | {
            dim: x.shape[place]
            for operand, x in zip(self.inputs, operands, strict=False)
            for place, dim in enumerate(operand.dims, -len(operand.dims))
            if x is not None and dim in ("m", "n", "k")
        }
        return {"m": sizes["n"]} | sizes

    def _specs(
        self, operands: list[_Operand], flags: int, dtype: torch.dtype, sizes: dict[str, Any]
    ) -> list[Spec]:
        names = sizes | {option: (flags | self.fixed_flags) & bit for option, bit in self.bits.items()}
        return [([eval(_compiled(dim), names) for dim in x.dims], x.dtype(dtype)) for x in operands]

    def input_specs(self, flags: int, dtype: torch.dtype, m: int, n: int, k: int) -> list[Spec]:
        return self._specs(self.inputs, flags, dtype, {"m": m, "n": n, "k": k})

    def specs(self, flags: int, *operands: Tensor) -> list[Spec]:
        """Of the outputs, `info` included."""
        specs = self._specs(self.outputs(flags), flags, operands[0].dtype, self.sizes(operands))
        return [*specs, ((), torch.int32)] if self.has_info else specs

    def scheme(self, flags: int, *operands: Tensor | None) -> str:
        """The plan for these operands, of which only the metadata is read. Empty means ATen."""
        first = next(x for x in operands if x is not None)
        backend = native.backend_for(first)
        if backend is None or first.dtype not in MATRIX_DTYPES:
            return ""
        return self.scheme_of(
            backend, flags, first.dtype, batch=self._batch(operands), **self.sizes(operands)
        )

    def _batch(self, operands: Sequence[Tensor | None]) -> int:
        pairs = zip(operands, self.ranks, strict=False)
        return math.prod(broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs if x is not None)))

    def scheme_of(
        self, backend: native.Backend, flags: int, dtype: torch.dtype, m: int, n: int, k: int, batch: int
    ) -> str:
        request = backend.kernels[self.name][1] | self.fixed_flags | flags | INSIST * plan.insisting
        return str(backend.scheme(request, MATRIX_DTYPES.index(dtype), m, n, k, batch))

    def __call__(self, flags: int, *operands: Any) -> Tensors | None:
        """The outputs and any `info` for plain tensors, or None if the plan leaves them to ATen."""
        first, current = operands[0], thread.current
        backend = native.for_cpu if first.is_cpu else native.backend_for(first)
        if direct.onlookers:
            flags |= self._show(backend, flags, operands)
        outputs = None
        if backend is not None:
            op, request = backend.kernels[self.name]
            request |= self.fixed_flags | flags | COLUMN_MAJOR * current.column_major
            if self._takes_complex or first.dtype.is_complex:
                for place, x in enumerate(operands):
                    if x is not None and native.reads_conjugated(x):
                        request |= _FIRST_CONJUGATE << place
            count = self._counts[flags % _FIRST_CONJUGATE]
            outputs = backend.launch(request, count, *operands)
            if outputs is not NotImplemented:
                if current.launches is not None:
                    current.launches.append((request, operands, outputs))
                return outputs
            outputs = self._dispatched(backend, op, request, operands)
        if current.launches is not None:
            current.launches.append((0, (), None))
        return outputs and outputs[:count]

    def _dispatched(self, backend: native.Backend, op: Any, request: int, operands: Tensors) -> Any:
        try:
            outputs = op(request, *operands)
        except RuntimeError as error:
            outputs = backend.recover(error, op, request, *operands) or (None,)
            if outputs[0] is None and plan.record:
                plan.record[-1] = plan.Ran(self.name, plan.ATEN, "")
        return None if outputs[0] is None else outputs

    def _show(self, backend: native.Backend | None, flags: int, operands: Tensors) -> int:
        """Tells the tests' record and `precompile` of a call. Returns the flags that the tests add."""
        dtype = operands[0].dtype
        if plan.record is not None:
            scheme = self.scheme(flags, *operands)
            plan.record.append(plan.Ran(self.name, backend.name if backend and scheme else plan.ATEN, scheme))
        if plan.precompiler is not None and dtype in MATRIX_DTYPES:
            batch, sizes = self._batch(operands), self.sizes(operands)
            plan.precompiler.kernel(self.name, self.fixed_flags | flags, dtype, batch=batch, **sizes)
        return INSIST * plan.insisting


@functools.cache
def _compiled(expression: str) -> Any:
    return compile(expression, "<signature>", "eval")
