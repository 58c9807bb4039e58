"""torch's own OpInfo entries, aimed at our ops, with torch's op as the reference."""

import copy
import functools
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db as torch_op_db

from torch_linalg_ext import linalg

from .harness import (
    DOUBLE,
    OPS,
    as_tuple,
    assert_agree,
    bind,
    gradients,
    note,
    over,
)


def ours(name):
    return OPS.get(f"linalg.{name}" if name in ("cholesky_solve", "cholesky_inverse") else name)


def aimed(theirs):
    """A copy of torch's entry that calls our function, and keeps torch's as `ref`."""
    info = copy.copy(theirs)
    info.op, info.ref, info.decorators, info.skips = ours(theirs.name).op, theirs.op, (), ()
    if theirs.variant_test_name == "singular":
        info.op = lambda a, b: linalg.pinv(a @ b.mT)
    return info


# The variant left out is lstsq's first two outputs.
ENTRIES = [
    aimed(info) for info in torch_op_db if ours(info.name) and info.variant_test_name != "grad_oriented"
]


def their_samples(op, device, dtype, requires_grad=False):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of torch's generators call its own deprecated functions.
        return list(op.sample_inputs_func(op, device, dtype, requires_grad))


# Intended differences. Each function maps a result to the part on which we and torch must agree.


def without_signs(V):
    return V.unsqueeze(-2) * V.unsqueeze(-3).conj()


def eigh_up_to_signs(L, V):
    """We make each vector's pivot real and positive; torch returns whatever phase LAPACK leaves."""
    return L, without_signs(V)


def svd_up_to_signs(U, S, Vh):
    """As for eigh; and the vectors that complete U or V are any basis of their span."""
    k = S.shape[-1]
    return without_signs(torch.cat([U[..., :k], Vh[..., :k, :].mH], dim=-2)), S


def eig_up_to_order(L, V=None):
    """We sort the eigenvalues and fix the phases; torch returns them in the order that LAPACK finds them."""
    # A direction that parts conjugate pairs, whose real parts tie.
    order = (L.real + L.imag / torch.pi).argsort()
    if V is None:
        return (L.gather(-1, order),)
    return L.gather(-1, order), without_signs(V.gather(-1, order.unsqueeze(-2).expand_as(V)))


COMMON_PART = {
    "linalg.eigh": eigh_up_to_signs,
    "linalg.svd": svd_up_to_signs,
    "linalg.eig": eig_up_to_order,
    "linalg.eigvals": eig_up_to_order,
}


def torch_checks(op, sample):
    """Whether torch refuses a call that we refuse."""
    if op.name in ("isclose", "allclose"):
        # Only we take tensor tolerances, so torch fails earlier, on the argument's type.
        return not any(isinstance(x, torch.Tensor) for x in sample.kwargs.values())
    if op.name == "linalg.solve_triangular":
        # Given A and B of two dtypes, torch converts B; we refuse, as solve does.
        return sample.input.dtype == sample.args[0].dtype or not sample.input.is_floating_point()
    return True


def common_part(op, fn):
    def call(*args, **kwargs):
        return COMMON_PART.get(op.name, lambda *outputs: outputs)(*as_tuple(fn(*args, **kwargs)))

    return call


def torchs_type(error):
    """Our exceptions are those of torch 2.13, and stay so. Another release may refuse with another one."""
    is_pinned = torch.__version__.startswith("2.13.")
    return error.error_type if is_pinned else (RuntimeError, ValueError, TypeError, IndexError)


def layout(outputs):
    return [(x.shape, x.dtype, x.device) for x in outputs]


def test_torch_has_entries_for_our_names():
    assert {"isclose", "cholesky_solve", "linalg.solve", "linalg.eig"} <= {op.name for op in ENTRIES}


@over(ENTRIES)
def test_values(op, device, dtype):
    if op.name == "polar" and dtype == torch.float16:
        pytest.skip("ours is complex64, as eig's is; a torch that takes float16 here returns complex32")
    bound = torch.finfo(dtype).eps ** 0.5 if dtype.is_floating_point or dtype.is_complex else 0
    for sample in their_samples(op, device, dtype):
        with note(sample.summary()):
            (f, inputs), (g, _) = bind(op.op, sample), bind(op.ref, sample)
            actual, expected = f(*inputs), g(*inputs)
            assert layout(actual) == layout(expected)
            part = COMMON_PART.get(op.name, lambda *outputs: outputs)
            assert_agree(part(*actual), part(*expected), rtol=bound, atol=bound)


@over([op for op in ENTRIES if op.supports_autograd], DOUBLE)
def test_gradients(op, device, dtype):
    for sample in their_samples(op, device, dtype, requires_grad=True):
        grads = []
        with note(sample.summary()):
            for fn in (op.op, op.ref):
                smooth = functools.partial(op.gradcheck_wrapper, common_part(op, fn))
                f, inputs = bind(smooth, sample, lambda x: x.requires_grad)
                grads.append(gradients([y for y in f(*inputs) if y.requires_grad], inputs))
            assert_agree(*grads, rtol=1e-6, atol=1e-6)


@over([op for op in ENTRIES if op.error_inputs_func], (torch.float32,))
def test_their_wrong_calls(op, device, dtype):
    errors = list(op.error_inputs_func(op, device))
    assert errors
    for error in errors:
        sample = error.sample_input
        if op.name.startswith("linalg.") and sample.input.dtype == torch.float16:
            continue  # We compute it in float32.
        with note(sample.summary()), pytest.raises(torchs_type(error)):
            op(sample.input, *sample.args, **sample.kwargs)


@over([op for op in ENTRIES if not op.variant_test_name], (torch.float32,))
def test_torch_raises_the_same_type_for_our_wrong_calls(op, device, dtype):
    entry = ours(op.name)
    for error in entry.error_inputs_func(entry, device):
        sample = error.sample_input
        if error.error_type is not torch.linalg.LinAlgError and torch_checks(op, sample):
            with note(sample.name), pytest.raises(torchs_type(error)):
                op.ref(sample.input, *sample.args, **sample.kwargs)
