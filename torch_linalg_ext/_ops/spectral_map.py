"""The primitives of `apply_spectral`.

An op cannot take a Python function, so they take samples of it, in two copies. `values` and their divided
differences `weights` depend only on the function's parameters; the derivative with respect to A goes to A
itself, as in hermitian_function.py. `samples` stacks the eigenvalues and the function's jet on them,
which also depend on A. It gets no derivative here: the formula of the second derivative is written in it, so
that it can be differentiated further.
"""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import inspection
from .._dispatch.autograd import Call
from .._dispatch.failure import QUIET_EX, Fallible
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import OMIT_CLEAN_INFO, Kernel, Spec, Tensors
from .._dispatch.primitive import Primitive
from .._formulas.algebra import H, conj, diagonal, hermitian_part, mm, total
from .._formulas.congruence import checked_congruence, congruence, raise_outside
from .._formulas.divided_differences import in_basis, out_of_basis, second_derivative
from .._formulas.higher_order import unknown_curvature
from .._formulas.sampled_function import SampledFunction
from .eigh import EIGH

_WEIGHTED = Kernel("weighted_in_basis")
DOMAIN = "fn must be finite on the matrix's spectrum"


def is_finite(x: Tensor) -> bool:
    """Whether x is known to be, without a wait."""
    return is_free_to_read(x) and inspection.is_finite(x)


class _Displacement(Primitive):
    """How far A is from the point of the call: zero, with the identity as its derivative.

    The samples give the derivative with respect to a parameter only as a Taylor polynomial in this, so it
    refuses to be differentiated more than `order` times.
    """

    schema = "_linalg_displacement(Tensor A, int order) -> Tensor"
    ranks = (2,)
    spares_unused = False

    def specs(self, A: Tensor, _: int) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor, _: int) -> Tensors:
        return (torch.zeros_like(A),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        (A,), (order,) = call.saved, call.options
        if order == 0:
            raise NotImplementedError(
                "linalg.apply_spectral: a third derivative that takes A twice and a tensor that fn closes "
                "over must take that tensor last"
            )
        return (dA + self(A, order - 1)[0],)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        return self.jvp(call, g)


_DISPLACEMENT = _Displacement()


class _Derivative(Primitive):
    """The derivative at A in the direction of E's Hermitian part. It is self-adjoint in E."""

    schema = (
        "_linalg_spectral_derivative(Tensor A, Tensor E, Tensor weights, Tensor V, Tensor samples) -> Tensor"
    )
    ranks = (2, 2, 2, 2, 2)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor, E: Tensor, weights: Tensor, V: Tensor, samples: Tensor) -> Tensors:
        return _WEIGHTED(0, V, weights, E) or (out_of_basis(V, weights * in_basis(V, E)),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def _second(self, call: Call, G: Tensor) -> Tensor:
        # A third derivative goes through this decomposition, and is NaN at a tie.
        A, E, _, _, samples = call.saved
        (L, V, _), (points, *jet) = EIGH(A, *QUIET_EX), samples.unbind(-2)
        return second_derivative(SampledFunction(unknown_curvature(points, L, V, "eigh"), *jet), V, E, G)

    def _direction(self, call: Call) -> Any:
        """E in the eigenbasis, for the derivative with respect to the weights."""
        A, E, _, V, _ = call.saved
        return in_basis(V, E + _DISPLACEMENT(A, 0)[0])

    def jvp(self, call: Call, dA: Tensor | None, dE: Tensor | None, dW: Tensor | None, *_: Any) -> Tensors:
        A, _, *constants = call.saved
        return (
            total(
                None if dA is None else self._second(call, dA),
                None if dE is None else self(A, dE, *constants)[0],
                None if dW is None else out_of_basis(constants[1], dW * self._direction(call)),
            ),
        )

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        A, _, *constants = call.saved
        return (
            self._second(call, g) if call.needed[0] else None,
            self(A, g, *constants)[0] if call.needed[1] else None,
            (conj(in_basis(constants[1], g)) * self._direction(call)).real if call.needed[2] else None,
        )


_DERIVATIVE = _Derivative()


class _SpectralMap(Fallible):
    """V diag(values) V^H. `status` is the decomposition's `info`."""

    schema = (
        "_linalg_spectral_map(Tensor A, Tensor values, Tensor weights, Tensor V, Tensor samples, "
        "Tensor status, str caller, int mode) -> (Tensor, Tensor)"
    )
    ranks, output_ranks, saved_ranks = (2, 1, 2, 2, 2, 0), (2,), (2, 2, 2, 2)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype), ((), torch.int32)]

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        _, values, _, V, _, status = args
        if flags & OMIT_CLEAN_INFO and is_finite(values) and not status.any():
            return congruence(V, values), None
        return checked_congruence(V, values, status, ~values.isfinite())

    def compute(self, *args: Any) -> Tensors:
        _, values, _, _, samples, status, caller, mode = args
        X, info = super().compute(*args[:-2], "", mode)
        if caller and info is not None:
            self._raise_for(status, args[0], caller, mode)
            raise_outside(caller, info, samples.select(-2, 0), lambda: ~values.isfinite(), lambda *_: DOMAIN)
        return X, info

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], *operands[2:5]

    def jvp(
        self, call: Call, dA: Tensor | None, d_values: Tensor | None, dW: Tensor | None, *_: Any
    ) -> Tensors:
        A, weights, V, samples = call.saved
        return (
            total(
                None if dA is None else _DERIVATIVE(A, dA, weights, V, samples)[0],
                None if d_values is None else hermitian_part(mm(V * d_values.unsqueeze(-2), H(V))),
                None if dW is None else out_of_basis(V, dW * in_basis(V, _DISPLACEMENT(A, 1)[0])),
            ),
        )

    def fused_vjp(self, call: Call, g: Tensor) -> Tensors | None:
        _, weights, V, _ = call.saved
        return None if call.needed[1] else _WEIGHTED(0, V, weights, g)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        A, weights, V, samples = call.saved
        gA = _DERIVATIVE(A, g, weights, V, samples)[0] if call.needed[0] else None
        if not call.needed[1]:
            return (gA,)
        G, gW = in_basis(V, g), None
        if call.needed[2] and not call.unwatched:
            gW = (conj(G) * in_basis(V, _DISPLACEMENT(A, 1)[0])).real
        return gA, diagonal(G).real, gW


SPECTRAL_MAP = _SpectralMap()
