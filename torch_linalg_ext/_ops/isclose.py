"""isclose and allclose."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, plan, routes
from .._dispatch.checks import check_alike, check_broadcast, check_dense, checked_tolerance
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.operator import Operator, Run
from .._dispatch.primitive import Primitive
from .._fallbacks.isclose import isclose_by_aten

_EQUAL_NAN, _CONJUGATE, _REDUCE = 1, 2, 4  # the flags of csrc/bindings/ops.h

_SINGLE = (torch.float16, torch.bfloat16, torch.float32, torch.complex32, torch.complex64)
_INTEGERS = (
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
)
# The dtype in which each dtype's tolerances are applied.
_TOLERANCE_DTYPES = dict.fromkeys(_SINGLE, torch.float32) | dict.fromkeys(
    (torch.float64, torch.complex128, torch.bool, *_INTEGERS), torch.float64
)


class _IsClose(Primitive):
    differentiable = False
    reduces = False

    def __init__(self, overload: str, tolerance: str) -> None:
        name = "_allclose" if self.reduces else "_isclose"
        parameters = f"Tensor a, Tensor b, {tolerance} rtol, {tolerance} atol, bool equal_nan"
        self.schema = f"{name}{overload}({parameters}) -> Tensor"
        self.ranks = (0,) * (4 if tolerance == "Tensor" else 2)
        super().__init__()

    def specs(self, *_: Any) -> list[Spec]:
        return [((), torch.bool)]

    def compute(self, a: Tensor, b: Tensor, rtol: Any, atol: Any, equal_nan: bool) -> Tensors:
        if plan.precompiler is not None:
            plan.precompiler.comparison(a.dtype)
        backend = native.backend_for(a)
        close = None if backend is None else self._by_kernel(backend, a, b, rtol, atol, equal_nan)
        if close is not None:
            return (close,)
        close = isclose_by_aten(a, b, rtol, atol, equal_nan)
        return (close.all() if self.reduces else close,)

    def _by_kernel(
        self, backend: native.Backend, a: Tensor, b: Tensor, rtol: Any, atol: Any, equal_nan: bool
    ) -> Any:
        # Conjugating both sides changes nothing, so only their difference in that counts.
        conjugate = native.reads_conjugated(a) != native.reads_conjugated(b)
        flags = _EQUAL_NAN * equal_nan | _CONJUGATE * conjugate | _REDUCE * self.reduces
        tolerances = (rtol, atol, 0.0, 0.0) if isinstance(rtol, Tensor) else (None, None, rtol, atol)
        try:
            return backend.is_close(a, b, *tolerances, flags)
        except RuntimeError as error:
            return backend.recover(error, backend.is_close, a, b, *tolerances, flags)


class _AllClose(_IsClose):
    """The one primitive that reduces its batch."""

    reduces = True

    def __init__(self, overload: str, tolerance: str) -> None:
        self.elementwise = _IsClose(overload, tolerance)
        super().__init__(overload, tolerance)

    def fake(self, *args: Any) -> Any:
        return args[0].new_empty((), dtype=torch.bool)

    def batched(self, info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        close, _ = self.elementwise.batched(info, in_dims, *args)
        return close.unsqueeze(-1).flatten(1).all(1), 0


def _number(op: str, name: str, value: float) -> float:
    if not value >= 0:
        raise RuntimeError(f"{op}: {name} must be greater than or equal to zero, but got {value}")
    return float(value)


def _tolerance(op: str, a: Tensor, name: str, value: float | Tensor) -> float | Tensor:
    if not isinstance(value, Tensor):
        return _number(op, name, value)
    return checked_tolerance(op, "input", a, name, value, _TOLERANCE_DTYPES[a.dtype])


def _define(op: str, overload: str, tolerances: str, primitive: _IsClose) -> Operator:
    def body(run: Run, a: Tensor, b: Tensor, rtol: Any, atol: Any, equal_nan: bool) -> Any:
        check_dense(op, "input", a)
        check_alike(op, "input", a, "other", b)
        if a.dtype not in _TOLERANCE_DTYPES:
            kind = "quantized dtype" if a.is_quantized else "dtype"
            raise NotImplementedError(f"{op}: input has the {kind} {a.dtype}, which is not supported")
        rtol, atol = _tolerance(op, a, "rtol", rtol), _tolerance(op, a, "atol", atol)
        tolerance_shapes = {"rtol": rtol.shape, "atol": atol.shape} if overload else {}
        check_broadcast(op, "shapes", input=a.shape, other=b.shape, **tolerance_shapes)
        return run(primitive, a, b, rtol, atol, equal_nan)[0]

    return Operator(
        f"{op}{overload}(Tensor self, Tensor other, {tolerances}, bool equal_nan=False) -> Tensor", body, ()
    )


def _define_both(overload: str, tolerance: str, tolerances: str) -> dict[str, Operator]:
    reducing = _AllClose(overload, tolerance)
    primitives = {"isclose": reducing.elementwise, "allclose": reducing}
    return {op: _define(op, overload, tolerances, primitive) for op, primitive in primitives.items()}


# A call takes the first overload that fits, and a tensor of one element would pass for a float.
_WITH_TENSORS = _define_both(".Tensor", "Tensor", "Tensor rtol, Tensor atol")
_WITH_NUMBERS = _define_both("", "float", "float rtol=1e-05, float atol=1e-08")


def _compare(
    op: str, a: Tensor, b: Tensor, rtol: float | Tensor, atol: float | Tensor, equal_nan: bool
) -> Any:
    if not isinstance(rtol, Tensor) and not isinstance(atol, Tensor):
        return _WITH_NUMBERS[op](a, b, rtol, atol, equal_nan)

    def as_tensor(name: str, value: float | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return torch.full(
            (), _number(op, name, value), dtype=torch.float64, device=getattr(a, "device", None)
        )

    rtol, atol = as_tensor("rtol", rtol), as_tensor("atol", atol)
    return _WITH_TENSORS[op](a, b, rtol, atol, equal_nan)


def isclose(
    input: Tensor,
    other: Tensor,
    rtol: float | Tensor = 1e-05,
    atol: float | Tensor = 1e-08,
    equal_nan: bool = False,
) -> Tensor:
    """Where `input == other`, or `|input - other|` is finite and at most `atol + rtol * |other|`.

    With `equal_nan` two NaNs are close; a complex number is NaN when either part is. Integer differences
    are exact, and 16-bit floats are compared in float32. The tolerances may be tensors that broadcast.
    """
    return _compare("isclose", input, other, rtol, atol, equal_nan)


def allclose(
    input: Tensor,
    other: Tensor,
    rtol: float | Tensor = 1e-05,
    atol: float | Tensor = 1e-08,
    equal_nan: bool = False,
) -> bool:
    """Whether `isclose` holds everywhere, with no temporary. The raw op returns that as a 0-d tensor."""
    return bool(_compare("allclose", input, other, rtol, atol, equal_nan))


def _is_permuted(*operands: Tensor) -> bool:
    """Whether torch's result is. The first operand that moves along two dimensions gives their order."""
    strides = [
        [0 if size == 1 else stride for size, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True)]
        for x in operands
    ]
    return any(
        next((x[inner] > x[outer] for x in strides if outer < len(x) and x[inner] and x[outer]), False)
        for inner, outer in itertools.combinations(range(max(map(len, strides))), 2)
    )


@routes.alias("isclose", level="above autograd", widens=False)
def _routed_isclose(run: Run, a: Tensor, b: Tensor, *options: Any) -> Any:
    if _is_permuted(a, b):
        raise routes.Declined("torch's result has the order of these operands' strides")
    return _WITH_NUMBERS["isclose"].body(run, a, b, *options)


@routes.alias("allclose", level="above autograd", widens=False)
def _routed_allclose(run: Run, a: Tensor, b: Tensor, *options: Any) -> bool:
    return bool(_WITH_NUMBERS["allclose"].body(run, a, b, *options))
