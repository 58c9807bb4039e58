"""What eigh, svd and eig share: ties between values, and the phase of vectors."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.failure import (
    QUIET,
    Fallible,
    Policy,
)
from .._dispatch.inspection import is_capturing
from .._dispatch.kernel import OMIT_CLEAN_INFO, Kernel, Tensors
from .._dispatch.operator import Run
from .._dispatch.private import is_subclass_like
from .algebra import conj

_PIVOT_RATIO = 1 - 2.0**-8


def squared_modulus(x: Tensor) -> Tensor:
    x = x.resolve_conj()
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


def tie_ratio(values: Tensor) -> Any:
    """Values are tied when they differ by at most this share of the largest modulus."""
    return torch.sym_max(8, 2 * values.shape[-1]) * torch.finfo(values.dtype).eps


def tie_tolerance(values: Tensor) -> Tensor:
    """The gap up to which `values` are tied, with shape (..., 1)."""
    moduli = values.detach().abs()
    largest = moduli.amax(-1, keepdim=True) if values.shape[-1] > 0 else moduli.sum(-1, keepdim=True)
    return largest * tie_ratio(values)


def reciprocal_unless(dropped: Tensor, x: Tensor) -> Tensor:
    """1 / x, and zero where `dropped`, with derivatives that are zero there too."""
    if x.is_complex():
        return torch.where(dropped, 0, torch.where(dropped, 1, x).reciprocal())
    return torch.where(dropped, torch.inf, x).reciprocal()


def inverse_gaps(values: Tensor) -> Tensor:
    """F with F[i, j] = 1 / (values[j] - values[i]), and zero where the two are tied."""
    gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
    return reciprocal_unless(gaps.detach().abs() <= tie_tolerance(values).unsqueeze(-1), gaps)


def inverse_sums(values: Tensor) -> Tensor:
    """G with G[i, j] = 1 / (values[i] + values[j]), and zero where the sum is tied with zero."""
    sums = values.unsqueeze(-2) + values.unsqueeze(-1)
    return reciprocal_unless(sums.detach().abs() <= tie_tolerance(values).unsqueeze(-1), sums)


def _pivot_rows(V: Tensor) -> Tensor:
    """The row of each column's pivot: its first component within _PIVOT_RATIO of the largest."""
    sizes = squared_modulus(V.detach())
    large = sizes >= sizes.amax(-2, keepdim=True) * _PIVOT_RATIO**2
    return large.max(-2, keepdim=True).indices


def orient(V: Tensor) -> tuple[Tensor, Tensor]:
    """Makes the pivots of V's columns real and positive. Returns that V, and the factors that did it."""
    if V.numel() == 0:
        return V, V.new_ones((*V.shape[:-2], 1, V.shape[-1]))
    rows = _pivot_rows(V)
    pivots = V.gather(-2, rows)
    factors = pivots.sgn().conj()
    V = V * factors
    return V.scatter_(-2, rows, pivots.abs().to(V.dtype)) if V.is_complex() else V, factors


def _at_pivots(V: Tensor) -> Tensor:
    """The matrix that is 1 / v[k] at each column's pivot k, and zero elsewhere."""
    elsewhere = torch.arange(V.shape[-2], device=V.device).unsqueeze(-1) != _pivot_rows(V)
    return reciprocal_unless(elsewhere, V)


def has_phase(V: Tensor) -> bool:
    return V.is_complex() and V.shape[-2] > 0


def phase_drift(V: Tensor, dV: Tensor) -> Tensor:
    """i Im(dv[k] / v[k]) for each column. Subtracting v times this from dv keeps the pivot k real."""
    return 1j * (_at_pivots(V) * dV).imag.sum(-2, keepdim=True)


def phase_sensitivity(V: Tensor, gV: Tensor) -> Tensor:
    """Im(v^H g) for each column: how fast the loss changes as v is turned."""
    return (conj(V) * gV).imag.sum(-2, keepdim=True)


def pivot_cotangent(V: Tensor, sensitivity: Tensor) -> Tensor:
    """What a cotangent of V gains from the rule that pivots stay real: the adjoint of `phase_drift`."""
    return (-1j * sensitivity) * conj(_at_pivots(V))


def check_phase(op: str, sensitivity: Tensor, *cotangents: Tensor | None) -> None:
    """Raises if the loss depends on a vector's phase. Reads values, so it skips tensors that hide them."""
    if is_subclass_like(sensitivity) or is_capturing(sensitivity):
        return
    size = sensitivity.detach().abs()
    suspect = size > 1e-2
    if not suspect.any():
        return
    present = [g.detach() for g in cotangents if g is not None]
    norms = torch.stack([torch.linalg.matrix_norm(g, keepdim=True) for g in present]).norm(dim=0)
    if (suspect & (size > 1e-3 * norms) & size.isfinite()).any():
        raise _phase_error(op)


def _phase_error(op: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: complex vectors are defined only up to a factor e^(i phi), but the loss depends on this "
        "phase, so its gradient is ill-defined. Use a loss that does not, such as one of v v^H or of |v|."
    )


def fused_backward(kernel: Kernel, checked_op: str, outputs: Tensors, cotangents: Tensors) -> Tensors | None:
    """The gradient from a kernel, if the plan has one. The phase is checked if `checked_op` has a name."""
    check = bool(checked_op) and outputs[0].is_complex() and not is_capturing(outputs[0])
    results = kernel(kernel.bits["check_phase"] * check | OMIT_CLEAN_INFO, *outputs, *cotangents)
    if results is None:
        return None
    if check and results[1] is not None and results[1].any():
        raise _phase_error(checked_op)
    return results[:1]


class ValuesOnly(Fallible):
    """The values of a decomposition. Its vectors are computed only when a derivative needs them."""

    saved_ranks = (2,)
    whole: Fallible
    whole_options: ClassVar[tuple[Any, ...]] = ()
    position: ClassVar[int] = 0  # of the values among the whole decomposition's outputs

    def __init__(self, whole: Fallible) -> None:
        self.whole = whole
        super().__init__()

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def _whole_call(self, call: Call) -> Call:
        options = (*self.whole_options, *QUIET)
        return call._replace(
            saved=self.whole.save(call.saved, self.whole(*call.saved, *options)), options=options
        )

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        return (self.whole.jvp(self._whole_call(call), dA)[self.position],)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        cotangents = [g if i == self.position else None for i in range(len(self.whole.output_ranks))]
        return self.whole.vjp(self._whole_call(call), *cotangents)

    def values(self, run: Run, A: Tensor, policy: Policy) -> Any:
        """The values, from the whole decomposition at once if a backward pass is known to need it."""
        if A.requires_grad and torch.is_grad_enabled():
            return run(self.whole, A, *self.whole_options, *policy)[self.position]
        return run(self, A, *policy)[0]
