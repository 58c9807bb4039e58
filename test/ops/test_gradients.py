"""First and second derivatives against finite differences, in reverse and forward mode."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import assert_close
from torch_linalg_ext.testing._op_db.entry import conjugate, hermitian_input

from .harness import (
    DEVICES,
    DIFFERENTIABLE,
    DISTINCT_DIFFERENTIABLE,
    DOUBLE,
    OPS,
    assert_agree,
    bind,
    bind_smooth,
    central_difference,
    detached,
    first_sample,
    gradients,
    inexact,
    is_empty,
    note,
    over,
    random_like,
    raw,
    samples,
)

# Fast mode multiplies atol by the number of elements, so the defaults would let real mistakes through.
TIGHT = {"atol": 1e-7, "rtol": 1e-5}
FIRST_ORDER = {"check_forward_ad": True, "check_batched_grad": True, "check_batched_forward_grad": True}
SECOND_ORDER = {"check_fwd_over_rev": True, "check_batched_grad": True}


@over(DIFFERENTIABLE, DOUBLE)
@pytest.mark.costly(20)
def test_gradcheck(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        with note(sample.name):
            assert gradcheck(*bind_smooth(op, op, sample), fast_mode=True, **FIRST_ORDER, **TIGHT)


@over(DIFFERENTIABLE, DOUBLE)
@pytest.mark.costly(8)
def test_gradgradcheck(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        with note(sample.name):
            f, inputs = bind_smooth(op, raw(op, sample), sample)
            cotangents = [x.requires_grad_() for x in random_like(f(*inputs))]
            assert gradgradcheck(f, inputs, cotangents, fast_mode=True, **SECOND_ORDER, **TIGHT)


def dot(xs, ys):
    return sum((x.conj() * y).real.sum() for x, y in zip(xs, ys, strict=True))


@over(DISTINCT_DIFFERENTIABLE, DOUBLE)
def test_directional_derivative_of_every_sample(op, device, dtype):
    """One direction costs little enough for all the shapes, those that ATen computes included."""
    for sample in samples(op, device, dtype, requires_grad=True):
        with note(sample.name):
            f, inputs = bind_smooth(op, raw(op, sample), sample)
            tangents = random_like(inputs, seed=1)
            with forward_ad.dual_level():
                duals = f(*map(forward_ad.make_dual, detached(inputs), tangents))
                pushed = [forward_ad.unpack_dual(x).tangent for x in duals]
            assert_agree(pushed, central_difference(f, detached(inputs), tangents), rtol=1e-5, atol=1e-5)
            outputs = f(*inputs)
            assert_close(dot(gradients(outputs, inputs), tangents), dot(random_like(outputs), pushed))


@over(DIFFERENTIABLE, (torch.complex128, torch.float64), first_only=True)
@pytest.mark.costly(4)
def test_empty_inputs_are_differentiable_twice(op, device, dtype):
    for sample in filter(is_empty, samples(op, device, dtype, requires_grad=True)):
        with note(sample.name):
            f, inputs = bind_smooth(op, op, sample)
            assert all(x.grad_fn is not None for x in f(*inputs))
            assert gradcheck(f, inputs, fast_mode=True, **FIRST_ORDER)
            assert gradgradcheck(f, inputs, fast_mode=True, **SECOND_ORDER)


@over(DIFFERENTIABLE, (torch.float32, torch.complex64))
def test_single_precision_gradients(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        with note(sample.name):
            f, inputs = bind_smooth(op, op, sample)
            wide = [x.to(torch.promote_types(x.dtype, torch.float64)) for x in inputs]
            assert_agree(gradients(f(*inputs), inputs), gradients(f(*wide), inputs), rtol=1e-4, atol=1e-4)


@over([op for op in DIFFERENTIABLE if op.name.endswith("_ex")], (torch.float32,))
def test_only_integers_and_placeholders_are_not_differentiable(op, device, dtype):
    f, inputs = bind(op, first_sample(op, device, dtype, requires_grad=True))
    outputs = f(*inputs)
    assert [x.requires_grad for x in outputs] == [bool(inexact([x])) and x.numel() > 0 for x in outputs]


ONE_TRIANGLE = [
    *[("cholesky", {"upper": upper}) for upper in (False, True)],
    *[(name, {"UPLO": UPLO}) for name in ("eigh_ex", "eigvalsh") for UPLO in "LU"],
    *[(name, {}) for name in ("matrix_sqrth", "matrix_logh", "matrix_exph")],
    ("matrix_powh", {"p": 0.3}),
    ("apply_spectral", {"fn": torch.sin}),
    ("pinv", {"hermitian": True}),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DOUBLE, ids=str)
@pytest.mark.parametrize(("name", "options"), ONE_TRIANGLE)
def test_reading_one_triangle_gives_hermitian_gradients(name, options, dtype, device):
    """The gradient is also the same whatever the other triangle holds."""
    unread = torch.ones(3, 3, dtype=torch.bool, device=device).triu(1)
    if options.get("upper") or options.get("UPLO") == "U":
        unread = unread.mT

    def gradient(A):
        result = getattr(linalg, name)(A.requires_grad_(), **options)
        return gradients(inexact(result if isinstance(result, tuple) else [result]), A)[0]

    for shape in [(3, 3), (1, 1, 3, 3)]:
        A = first_sample(OPS["linalg.cholesky"], device, dtype).input[0].reshape(shape)
        expected = gradient(A.clone())
        assert_close(expected, expected.mH)
        assert_close(gradient(A.masked_fill(unread, torch.nan)), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DOUBLE, ids=str)
@pytest.mark.parametrize("hermitian", [False, True])
def test_pinv_along_matrices_of_constant_rank(hermitian, dtype, device):
    def f(X, Y):
        if hermitian:
            return hermitian_input(linalg.pinv, X @ conjugate(X).mT, rtol=1e-8, hermitian=True)
        return linalg.pinv(X @ Y, rtol=1e-8)

    shapes = [torch.empty(shape, dtype=dtype, device=device) for shape in [(4, 2), (2, 3)]]
    factors = [x.requires_grad_() for x in random_like(shapes)]
    assert gradcheck(f, factors, fast_mode=True, **FIRST_ORDER, **TIGHT)
    assert gradgradcheck(f, factors, fast_mode=True, **SECOND_ORDER, **TIGHT)
