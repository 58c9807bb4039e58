"""Runs every kernel on aarch64, under qemu, and compares its results with this processor's.

The calls are those that the ops of op_db make, forward and backward. They are replayed through
csrc/standalone, which needs no torch. On Debian: apt install g++-aarch64-linux-gnu qemu-user.
"""

import functools
import math
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import build_kernels
import build_units
from torch_linalg_ext._dispatch import native, plan
from torch_linalg_ext._dispatch.dtypes import MATRIX_DTYPES
from torch_linalg_ext._dispatch.kernel import OMIT_CLEAN_INFO, Kernel
from torch_linalg_ext.testing import op_db

# Unrolled and looped squares, one that is worked on in blocks, and a tall and a wide shape.
_SHAPES = [(2, 2), (3, 3), (6, 6), (9, 9), (36, 36), (7, 4), (4, 7)]
_BATCH = 7  # a whole pack and part of one
_MOST_COLUMNS = 32  # of one launch
_SCRATCH = build_kernels.ROOT / "build/aarch64"


class _Call(NamedTuple):
    kernel: str
    label: str
    request: bytes
    outputs: list[Tensor]


def _recording(calls: list[_Call], kernel: Kernel, op: Callable[..., Any], request: int, *inputs: Any) -> Any:
    outputs = [y.clone() for y in op(request & ~OMIT_CLEAN_INFO, *inputs) if y is not None]
    sizes = kernel.sizes(inputs)
    if outputs and sizes["k"] <= _MOST_COLUMNS:
        given = [(x, rank) for x, rank in zip(inputs, kernel.ranks, strict=True) if x is not None]
        batch = torch.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in given))
        whole = [x.detach().expand((*batch, *x.shape[x.ndim - rank :])) for x, rank in given]
        line = " ".join(
            map(
                str,
                [
                    kernel.name,
                    MATRIX_DTYPES.index(inputs[0].dtype),
                    *(sizes[letter] for letter in "mnk"),
                    request & 0xFF,
                    math.prod(batch),
                    sum(1 << place for place, x in enumerate(inputs) if x is not None),
                ],
            )
        )
        data = b"".join(x.numpy(force=True).tobytes() for x in whole)
        calls.append(_Call(kernel.name, line, f"{line}\n".encode() + data, outputs))
    return op(request, *inputs)


def _exercise(op: Any, A: Tensor) -> None:
    arguments = op.traits.arguments(A.requires_grad_(op.supports_autograd))
    results = op.op(*arguments, **op.traits.options)
    results = [y for y in (results if isinstance(results, tuple) else [results]) if y.requires_grad]
    if results:
        sum((y.abs() * torch.rand(y.shape)).sum() for y in results).backward()


def _record() -> list[_Call]:
    calls: list[_Call] = []
    for name, (op, request) in native.cpu.kernels.items():
        native.cpu.kernels[name] = functools.partial(_recording, calls, Kernel(name), op), request
    torch.manual_seed(0)
    with plan.forced(insist=True):
        for dtype in MATRIX_DTYPES:
            for op in op_db:
                if op.traits and dtype in op.dtypes and not op.name.endswith("_ex"):
                    for shape in (shape for shape in _SHAPES if op.traits.takes(*shape)):
                        _exercise(op, op.traits.from_gaussian(torch.randn(_BATCH, *shape, dtype=dtype)))
            if dtype.is_complex:  # On the CPU, no op of these sizes takes this step alone.
                for m, n in _SHAPES:
                    A, B = (torch.randn(_BATCH, k, k, dtype=dtype).triu() + 4 * torch.eye(k) for k in (m, n))
                    Kernel("schur_sylvester")(0, A, B, torch.randn(_BATCH, m, n, dtype=dtype))
    return calls


def _replay(calls: list[_Call]) -> bytearray:
    units = build_units.matrix_units("baseline", is_gcc=True, unrolled=True)
    units.append(build_units.Unit("main", build_units.SOURCES / "standalone/main.cpp", ["-O1"]))
    build_kernels.compile_targets(_SCRATCH, {"standalone": units}, ["aarch64-linux-gnu-g++"], ["-static"])
    requests = b"".join(call.request for call in calls)
    return bytearray(subprocess.check_output(["qemu-aarch64", _SCRATCH / "standalone"], input=requests))


def _error(actual: Tensor, expected: Tensor) -> float:
    """In units of what is allowed: nothing for integers, and else half of the digits."""
    if actual.dtype == torch.int32:
        return 0 if torch.equal(actual, expected) else math.inf
    if not torch.equal(actual.isfinite(), expected.isfinite()):
        return math.inf
    difference, size = (x.abs().nan_to_num(0, 0).max() for x in (actual - expected, expected))
    return float(difference / size) / torch.finfo(actual.dtype).eps ** 0.5 if difference else 0


def _comparable(kernel: str, outputs: list[Tensor]) -> list[Tensor]:
    if kernel != "complex_schur":
        return outputs
    T, V, W = outputs  # Rounding decides the order of the eigenvalues, and the phases of the vectors.
    return [V @ T @ W.mH, W.mH @ V, T.tril(-1), T.diagonal(0, -2, -1).abs().sort().values]


def _take(answers: bytearray, like: Tensor) -> Tensor:
    data = answers[: like.nbytes]
    del answers[: like.nbytes]
    return torch.frombuffer(data, dtype=like.dtype).view(like.shape)


def _main() -> None:
    calls = _record()
    if missed := set(native.cpu.signatures) - {call.kernel for call in calls}:
        sys.exit(f"No op called {', '.join(sorted(missed))}.")
    answers, failures = _replay(calls), []
    for call in calls:
        here = [y for y in call.outputs if y.numel()]
        there = [_take(answers, y) for y in here]
        errors = map(_error, _comparable(call.kernel, there), _comparable(call.kernel, here))
        if (error := max(errors, default=0)) > 1:
            failures.append(f"{call.label}: {error:.3g} times too far off")
    if failures or answers:
        sys.exit("\n".join(failures) or "The driver wrote more than the outputs.")
    print(f"All {len(native.cpu.signatures)} kernels agree on aarch64, in {len(calls):,} calls.")


if __name__ == "__main__":
    _main()
