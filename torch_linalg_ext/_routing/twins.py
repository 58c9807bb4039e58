"""Gives a routed call torch's own results and errors if one of its matrices fails or is not finite.

In eager mode the call then goes back to torch. A traced graph cannot do that, so it holds a twin of the
primitive, which does it when it runs, and which lays out its matrices as torch does.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _ops  # noqa: F401 (it defines the primitives)
from .._dispatch import private, routes, thread
from .._dispatch.autograd import Call
from .._dispatch.failure import ANY_PHASE, MASKED, Fallible
from .._dispatch.inspection import is_capturing, is_finite
from .._dispatch.kernel import Tensors
from .._dispatch.primitive import Primitive
from .._dispatch.shapes import broadcast_shapes
from .._ops.eig import eigvals_by_torch
from .._ops.solve import solve_adjoint_by_torch

_linalg = torch.linalg


def unless_failed(primitive: Primitive, compute: Callable[..., Tensors], args: tuple[Any, ...]) -> Any:
    """compute(*args), or None if a matrix is seen to fail. A GPU is asked only if the call waits anyway."""
    try:
        outputs = compute(*args)
    except torch.linalg.LinAlgError:
        return None
    if isinstance(primitive, Fallible):
        info = outputs[-1]
        if info is not None and private.is_subclass_like(info):  # as a fused program can ask it
            return None if info.any() else outputs
        may_read = info is not None and (info.is_cpu or (args[-2] and not is_capturing(info)))
        return None if may_read and info.count_nonzero().item() else outputs
    y = outputs[-1]
    if private.is_subclass_like(y):
        return outputs if y.isfinite().all() else None
    return None if y.is_cpu and not is_finite(y) else outputs


@contextlib.contextmanager
def _thread_has(name: str, value: Any) -> Iterator[None]:
    previous = getattr(thread.current, name)
    setattr(thread.current, name, value)
    try:
        yield
    finally:
        setattr(thread.current, name, previous)


class _Twin(Primitive):
    by_torch: Callable[..., Any]  # of the primitive's arguments; it may leave out a clean `info`
    by_columns: bool

    def compute(self, *args: Any) -> Tensors:
        with _thread_has("column_major", self.by_columns):
            outputs: Tensors | None = unless_failed(self, super().compute, args)
        if outputs is not None:
            return outputs
        with private.disable_autocast(), thread.on_torch():
            result = self.by_torch(*args)
        results = [result] if isinstance(result, Tensor) else list(result)
        batch, specs = self.batch_shape(args), self.specs(*args)
        results += [args[0].new_zeros((), dtype=torch.int32)] * (len(specs) - len(results))
        return tuple(
            y.detach().to(dtype).expand((*batch, *shape)).clone()
            for y, (shape, dtype) in zip(results, specs, strict=True)
        )

    def laid_out(self, y: Tensor, args: tuple[Any, ...]) -> Tensor:
        if self.by_columns and y.ndim == len(self.batch_shape(args)) + 2:
            return super().laid_out(y.mT, args).mT.detach()
        return super().laid_out(y, args)

    def for_backward(self, args: tuple[Any, ...]) -> Primitive:
        chosen: Any = super().for_backward(args)
        return TWINS.get(chosen) or chosen

    def pull_back(self, call: Call, cotangents: Tensors) -> Tensors:
        with _thread_has("twins", TWINS):
            return super().pull_back(self._unmasked(call), cotangents)

    def push_forward(self, call: Call, tangents: Tensors) -> Tensors:
        with _thread_has("twins", TWINS):
            return super().push_forward(self._unmasked(call), tangents)

    def _unmasked(self, call: Call) -> Call:
        """Torch differentiates a failed matrix like any other."""
        if isinstance(self, Fallible) and call.options[-1] == MASKED and call.saved[-1].is_cpu:
            return call._replace(saved=call.saved[:-1], options=(*call.options[:-1], ANY_PHASE))
        return call


def _either_form(name: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        *operands, caller, mode = args
        if caller and mode != MASKED:
            return getattr(_linalg, name)(*operands)
        return getattr(_linalg, f"{name}_ex")(*operands, check_errors=bool(caller))

    return call


def _with_whole_batch(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """So that B cannot be mistaken for vectors."""
    batch = broadcast_shapes(A.shape[:-2], B.shape[:-2])
    return A.expand(*batch, -1, -1), B.expand(*batch, -1, -1)


def _solve(A: Tensor, B: Tensor, *policy: Any) -> Any:
    return _either_form("solve")(*_with_whole_batch(A, B), *policy)


def _lstsq(A: Tensor, B: Tensor, rcond: float | None = None, driver: str | None = None) -> Tensors:
    X, _, rank, _ = _linalg.lstsq(*_with_whole_batch(A, B), rcond, driver=driver)
    return X, rank if rank.numel() else rank.new_full((), min(A.shape[-2:]))


def _lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, adjoint: bool) -> Any:
    LU, B = _with_whole_batch(LU, B)
    return _linalg.lu_solve(LU, pivots.expand(LU.shape[:-1]), B, adjoint=adjoint)


# By the names of the primitives that routed calls run.
_BY_TORCH: dict[str, Callable[..., Any]] = {
    "cholesky": _either_form("cholesky"),
    "cholesky_inverse_routed": lambda L, *_: torch.cholesky_inverse(L),
    "cholesky_solve": lambda L, B: torch.cholesky_solve(B, L),
    "cholesky_solve_routed": lambda L, B: torch.cholesky_solve(B, L),
    "det": _linalg.det,
    "eig": lambda A, *_: _linalg.eig(A),
    "eigh": lambda A, *_: _linalg.eigh(A),
    "eigvals": lambda A, *_: eigvals_by_torch(A),
    "eigvalsh": lambda A, *_: _linalg.eigvalsh(A),
    "inv": _either_form("inv"),
    "lstsq": lambda A, B, rcond, *_: _lstsq(A, B, float(rcond)),
    "lstsq_in_any_units": lambda A, B, *_: _lstsq(A, B),
    "lstsq_of_full_rank": lambda A, B, *_: _lstsq(A, B, driver="gels"),
    "lstsq_routed": lambda A, B, *_: _lstsq(A, B),
    "lu_factor": lambda A, _, *policy: _either_form("lu_factor")(A, *policy),
    "lu_solve": _lu_solve,
    "matrix_exp": _linalg.matrix_exp,
    "pinv_routed": lambda A, atol, rtol, hermitian, *_: _linalg.pinv(
        A, atol=atol, rtol=rtol, hermitian=hermitian
    ),
    "qr": lambda A, complete: _linalg.qr(A, "complete" if complete else "reduced"),
    "qr_r": lambda A: _linalg.qr(A, "r").R,
    "slogdet": _linalg.slogdet,
    "solve": _solve,
    "solve_adjoint": lambda A, B, *_: solve_adjoint_by_torch(A, B),
    "solve_triangular": lambda A, B, upper, unit: _linalg.solve_triangular(
        A, B, upper=upper, unitriangular=unit
    ),
    "svd": lambda A, full, *_: _linalg.svd(A, full),
    "svdvals": lambda A, *_: _linalg.svdvals(A),
    "tapped_eig": lambda A, *_: (*_linalg.eig(A), torch.zeros_like(A)),
}
_BY_TORCH |= {f"parted_{name}": _BY_TORCH[name] for name in ("eig", "eigh", "svd", "tapped_eig")}
_BY_TORCH["lstsq_truncated"] = _BY_TORCH["lstsq"]
_BY_ROWS = ("matrix_exp", "pinv_routed")


def _twin_of(primitive: Primitive, name: str) -> Primitive:
    members = {
        "schema": primitive.schema.replace("(", "_as_torch(", 1),
        "by_torch": staticmethod(_BY_TORCH[name]),
        "by_columns": name not in _BY_ROWS,
    }
    twin: Primitive = object.__new__(type(type(primitive).__name__, (_Twin, type(primitive)), members))
    vars(twin).update(vars(primitive))
    Primitive.__init__(twin)
    return twin


def _twins() -> dict[Primitive, Primitive]:
    named = {primitive.schema.partition("(")[0]: primitive for primitive in Primitive.defined}
    twins = {named[f"_linalg_{name}"]: _twin_of(named[f"_linalg_{name}"], name) for name in _BY_TORCH}
    return twins | {ours: twins[routed] for ours, routed in routes.substitutes.items()}


TWINS = _twins()
