"""complex and polar: complex tensors from two real ones. Memory bounds them, so the kernels are ATen's."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_broadcast, check_dense
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.operator import Run, operator
from .._dispatch.primitive import Primitive
from .._dispatch.results import Out, deliver
from .._formulas.algebra import total


class _Constructor(Primitive):
    ranks = (0, 0)
    spares_unused = False
    names: ClassVar[tuple[str, str]]
    dtypes: ClassVar[tuple[torch.dtype, ...]]

    def specs(self, x: Tensor, y: Tensor) -> list[Spec]:
        return [((), x.dtype.to_complex())]

    def checked(self, run: Run, op: str, x: Tensor, y: Tensor) -> Any:
        first, second = self.names
        for name, operand in ((first, x), (second, y)):
            check_dense(op, name, operand)
            if operand.dtype not in self.dtypes:
                allowed = ", ".join(map(str, self.dtypes))
                raise NotImplementedError(
                    f"{op}: {name} must have one of the dtypes {allowed}, but got {operand.dtype}"
                )
        check_alike(op, first, x, second, y)
        check_broadcast(op, "shapes", **{first: x.shape, second: y.shape})
        return run(self, x, y)[0]


class _Complex(_Constructor):
    schema = "_complex(Tensor real, Tensor imag) -> Tensor"
    names = ("real", "imag")
    dtypes = (torch.float16, torch.float32, torch.float64)

    def compute(self, real: Tensor, imag: Tensor) -> Tensors:
        return (torch.complex(real, imag),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        # Only the result's shape is needed, and a copy of that survives writes to the result.
        return (operands[0].new_zeros(()).expand(outputs[0].shape),)

    def jvp(self, call: Call, *tangents: Tensor | None) -> Tensors:
        (zeros,) = call.saved
        return self(*(zeros if d is None else d for d in tangents))

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        g = g.resolve_conj()
        return g.real, g.imag


class _Polar(_Constructor):
    """Differentiated in terms of the angle, not the result, which has lost it where `abs` is not positive."""

    schema = "_polar(Tensor abs, Tensor angle) -> Tensor"
    names = ("abs", "angle")
    dtypes = (torch.float32, torch.float64)

    def compute(self, radius: Tensor, angle: Tensor) -> Tensors:
        return (torch.polar(radius, angle),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, d_radius: Tensor | None, d_angle: Tensor | None) -> Tensors:
        radius, angle = call.saved
        (direction,) = self(torch.ones_like(radius), angle)
        return (direction * total(d_radius, None if d_angle is None else 1j * (radius * d_angle)),)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        radius, angle = call.saved
        g, cos, sin = g.resolve_conj(), angle.cos(), angle.sin()
        return g.real * cos + g.imag * sin, radius * (g.imag * cos - g.real * sin)


_COMPLEX, _POLAR = _Complex(), _Polar()


@operator("complex(Tensor real, Tensor imag) -> Tensor", widened=())
def _complex(run: Run, real: Tensor, imag: Tensor) -> Any:
    return _COMPLEX.checked(run, "complex", real, imag)


@operator("polar(Tensor abs, Tensor angle) -> Tensor", ("abs", "angle"))
def _polar(run: Run, radius: Tensor, angle: Tensor) -> Any:
    return _POLAR.checked(run, "polar", radius, angle)


def complex(real: Tensor, imag: Tensor, *, out: Out = None) -> Tensor:
    """real + i imag. The two broadcast."""
    return deliver("complex", _complex(real, imag), out, exact=True)


def polar(abs: Tensor, angle: Tensor, *, out: Out = None) -> Tensor:
    """abs (cos angle + i sin angle). The two broadcast, and `abs` may be zero or negative."""
    return deliver("polar", _polar(abs, angle), out, exact=True)


routes.unrouted(_complex, _polar)
