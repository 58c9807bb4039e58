"""The `OpInfo` subclass of the table, and the vocabulary in which entries are written."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.testing._internal.common_dtype import _dispatch_dtypes
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput

import torch_linalg_ext

from .operands import Array, Family, Operand, adjoint, ones, spoiled
from .traits import Traits

REAL_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
COMPLEX_DTYPES = (torch.complex64, torch.complex128)


class Case:
    """The arguments of one call, with an `Operand` in the place of each tensor."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.args, self.kwargs = args, kwargs
        self.is_small = False
        self.is_smooth = True

    def small(self) -> "Case":
        """Mark the case for the costly checks. An op marks one for each branch of its derivative."""
        self.is_small = True
        return self

    def not_smooth(self) -> "Case":
        """Leave the case out of samples that require grad: finite differences do not apply to it."""
        self.is_smooth = False
        return self

    def having(self, **kwargs: object) -> "Case":
        case = copy.copy(self)
        case.kwargs = self.kwargs | kwargs
        return case

    def build(self, device: str, dtype: torch.dtype, requires_grad: bool, seed: int) -> SampleInput:
        def value(position: int, arg: object) -> object:
            if not isinstance(arg, Operand):
                return arg
            rng = np.random.default_rng([seed, position if arg.stream is None else arg.stream])
            return arg.build(rng, device, dtype, requires_grad)

        first, *rest = (value(position, arg) for position, arg in enumerate(self.args))
        kwargs = {
            key: value(position, arg)
            for position, (key, arg) in enumerate(self.kwargs.items(), len(self.args))
        }
        return SampleInput(first, args=tuple(rest), kwargs=kwargs, name=repr(self))

    def __repr__(self) -> str:
        positional = [getattr(arg, "__name__", repr(arg)) for arg in self.args]
        return ", ".join(positional + [f"{key}={arg!r}" for key, arg in self.kwargs.items()])


class Wrong:
    """A call that raises `error`, with a message that starts with the op's name and matches `pattern`."""

    def __init__(self, case: Case, pattern: str, error: type[Exception] = RuntimeError) -> None:
        self.case, self.pattern, self.error = case, pattern, error


class ExtOpInfo(OpInfo):
    """An op of this package. `name` is its path below `torch_linalg_ext`, such as "linalg.solve".

    `sample_inputs` takes two keywords: `small_inputs_only`, for the few samples meant for costly checks, and
    `seed`, for other values in the same shapes. In the first sample, every tensor has a leading batch of 2.

    Args:
        cases: The samples.
        errors: The wrong calls. Those that raise `LinAlgError` are the ones that depend on values.
        traits: Those of an op on matrices.
        fields: The field names of the function's named tuple, if it returns one.
        raw_name: The op's name in `torch.ops.torch_linalg_ext` if it is not `name` with an underscore for
            the dot; empty if there is no raw op.
        overload: Chooses the raw op's overload from a call's keyword arguments.
        comparable: Maps the op's outputs, or the reference's, to what the contract determines of them.
        options: Fields of `OpInfo`.
    """

    def __init__(
        self,
        name: str,
        *,
        cases: Sequence[Case],
        errors: Sequence[Wrong],
        dtypes: Iterable[torch.dtype] = REAL_DTYPES + COMPLEX_DTYPES,
        traits: Traits | None = None,
        fields: Sequence[str] = (),
        raw_name: str | None = None,
        overload: Callable[[Mapping[str, object]], str] = lambda kwargs: "default",
        comparable: Callable[..., tuple[torch.Tensor, ...]] = lambda *outputs: outputs,
        **options: Any,
    ) -> None:
        differentiable = options.get("supports_autograd", True)
        defaults: dict[str, Any] = {
            "op": options.get("op") or attrgetter(name)(torch_linalg_ext),
            "dtypes": _dispatch_dtypes(dtypes),
            "sample_inputs_func": _sample_inputs,
            "error_inputs_func": _error_inputs,
            "method_variant": None,
            "inplace_variant": None,
            "supports_forward_ad": differentiable,
            "supports_fwgrad_bwgrad": differentiable,
            "gradcheck_wrapper": unwrapped,
            "gradcheck_fast_mode": True,
        }
        super().__init__(name, **(defaults | options))
        self.cases, self.errors, self.fields = cases, errors, tuple(fields)
        self.raw_name = name.replace(".", "_") if raw_name is None else raw_name
        self.overload, self.comparable, self.traits = overload, comparable, traits

    def message_pattern(self, detail: str) -> str:
        """A regular expression for an error message that starts with the op's name and holds `detail`."""
        name = self.raw_name.replace("linalg_", "linalg.") or self.name
        return rf"^{re.escape(name)}: .*{detail}"

    def raw_op(self, kwargs: Mapping[str, object]) -> Any:
        """The overload in `torch.ops.torch_linalg_ext` that takes these keyword arguments."""
        return getattr(getattr(torch.ops.torch_linalg_ext, self.raw_name), self.overload(kwargs))


def _sample_inputs(
    op: ExtOpInfo,
    device: str,
    dtype: torch.dtype,
    requires_grad: bool = False,
    *,
    small_inputs_only: bool = False,
    seed: int = 0,
    **unused: object,
) -> Iterator[SampleInput]:
    for case in op.cases:
        if (case.is_small or not small_inputs_only) and (case.is_smooth or not requires_grad):
            yield case.build(device, dtype, requires_grad, seed)


def _error_inputs(op: ExtOpInfo, device: str, **unused: object) -> Iterator[ErrorInput]:
    dtype = torch.float32 if torch.float32 in op.dtypes else torch.complex64
    for wrong in op.errors:
        regex = op.message_pattern(wrong.pattern)
        yield ErrorInput(wrong.case.build(device, dtype, False, 0), error_type=wrong.error, error_regex=regex)


def ex_form(plain: ExtOpInfo, fields: Sequence[str] = (), **options: Any) -> ExtOpInfo:
    """The entry of the `_ex` form of an op: the same outputs, then `info`."""

    def ref(A: Array, *args: object, check_errors: bool = False, **kwargs: Any) -> tuple[Array, ...]:
        assert plain.ref is not None
        outputs = plain.ref(A, *args, **kwargs)
        batch = np.delete(A.shape, kwargs.get("dim", (-2, -1)))
        return *(outputs if plain.fields else (outputs,)), np.zeros(batch, np.int32)

    errors = [
        Wrong(wrong.case.having(check_errors=True), wrong.pattern, wrong.error)
        if wrong.error is torch.linalg.LinAlgError
        else wrong
        for wrong in plain.errors
    ]
    checked = plain.cases[0].having(check_errors=True)
    checked.is_small = False
    options.setdefault("gradcheck_wrapper", plain.gradcheck_wrapper)
    return ExtOpInfo(
        f"{plain.name}_ex",
        ref=ref,
        cases=[*plain.cases, checked],
        errors=errors,
        fields=(*(fields or plain.fields), "info"),
        traits=plain.traits,
        overload=plain.overload,
        comparable=plain.comparable,
        **options,
    )


def square_cases(matrix: Family, *args: object, **kwargs: object) -> list[Case]:
    """The shapes that every op of one square matrix is tried on."""
    shapes = [
        *[(1, 1), (2, 2), (3, 3), (1, 1, 3, 3), (2, 3, 5, 5), (9, 9), (32, 32)],
        *[(0, 0), (2, 0, 0), (0, 3, 3)],
        *[(19, 3, 3), (35, 4, 4)],  # past one SIMD pack and past two, with a tail
        (2, 33, 33),  # handed to ATen
    ]
    return [
        Case(matrix(2, 3, 3), *args, **kwargs).small(),
        Case(matrix(17, 3, 3).strided(), *args, **kwargs),
        *(Case(matrix(*shape), *args, **kwargs) for shape in shapes),
    ]


def rectangular_cases(matrix: Family, **kwargs: object) -> list[Case]:
    """The shapes that every op of one matrix of any shape is tried on."""
    shapes = [
        *[(1, 1), (1, 4), (4, 1), (3, 3), (2, 3, 5, 5), (12, 9), (32, 32), (100, 3), (3, 60)],
        *[(0, 0), (0, 5), (5, 0), (0, 3, 2)],
        *[(19, 3, 3), (35, 2, 3)],  # past one SIMD pack and past two, with a tail
        *[(2, 35, 33), (33, 35)],  # handed to ATen
    ]
    return [
        Case(matrix(2, 5, 3), **kwargs).small(),
        Case(matrix(2, 4), **kwargs).small(),
        Case(matrix(17, 4, 3).strided(), **kwargs),
        *(Case(matrix(*shape), **kwargs) for shape in shapes),
    ]


def matrix_errors(*args: object, **kwargs: object) -> list[Wrong]:
    """The wrong calls of an op whose first argument is a matrix of any shape."""
    return [Wrong(Case(A, *args, **kwargs), r"\bA\b") for A in (ones(3), ones(3, 3).to(torch.int64))]


def square_errors(*args: object, **kwargs: object) -> list[Wrong]:
    return [*matrix_errors(*args, **kwargs), Wrong(Case(ones(2, 3), *args, **kwargs), r"\bA\b.*square")]


def value_error(value: float, cause: str, *args: object) -> Wrong:
    """A batch whose middle matrix is diag(1, value), which the op rejects for `cause`."""
    return Wrong(Case(spoiled(value), *args), rf"(?i:batch element) 1\b.*{cause}", torch.linalg.LinAlgError)


def non_finite_errors(*args: object) -> list[Wrong]:
    return [value_error(value, "(NaN|finite)", *args) for value in (np.nan, np.inf)]


def conjugate(x: torch.Tensor) -> torch.Tensor:
    """`conj` trips an assertion in gradcheck's batched forward mode; vmap has no `conj_physical`."""
    return 2 * x.real - x if x.is_complex() else x


def unwrapped(op: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """The `gradcheck_wrapper` of an op that finite differences can check as it is."""
    return op(*args, **kwargs)


def hermitian_input(op: Callable[..., Any], A: torch.Tensor, *args: object, **kwargs: object) -> Any:
    """A `gradcheck_wrapper` that keeps the perturbations of an op that reads one triangle Hermitian."""
    return op((A + conjugate(A).mT) / 2, *args, **kwargs)


def without_phase(V: torch.Tensor) -> torch.Tensor:
    """A smooth function of the columns of V that multiplying one of them by a phase does not change."""
    return V * conjugate(V.sum(-2, keepdim=True))


def projector(V: torch.Tensor) -> torch.Tensor:
    return V @ conjugate(V).mT


def from_triangle(A: Array, upper: bool = False) -> Array:
    """The Hermitian matrix that one triangle of A stands for."""
    strict = np.triu(A, 1) if upper else np.tril(A, -1)
    return np.asarray(strict + adjoint(strict) + A.real * np.eye(A.shape[-1]))


def pivot_index(V: Array) -> Array:
    """For each column, the first row whose modulus is within a factor 1 - 2^-8 of the largest."""
    size = np.abs(V)
    return np.asarray(np.argmax(size >= (1 - 2**-8) * size.max(-2, keepdims=True), axis=-2, keepdims=True))


def pivot_phase(V: Array) -> Array:
    """The row of unit numbers to divide the columns of V by, so that each pivot is real and positive."""
    if V.size == 0:
        return np.ones((*V.shape[:-2], 1, V.shape[-1]))
    pivot = np.take_along_axis(V, pivot_index(V), axis=-2)
    return np.asarray(pivot / np.abs(pivot))
