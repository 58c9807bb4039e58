"""Wrapper subclasses, fake and meta tensors, and inference mode."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal import composite_compliance

from torch_linalg_ext.testing import assert_close

from .harness import (
    DISTINCT_DIFFERENTIABLE,
    SINGLE,
    as_tuple,
    assert_agree,
    assert_same,
    bind,
    bind_smooth,
    first_sample,
    function,
    note,
    over,
    raw,
    samples,
)

pytestmark = pytest.mark.costly(10)

COMPLEX_OR_REAL = (torch.complex64, torch.float32)


@over(dtypes=COMPLEX_OR_REAL, first_only=True)
def test_composite_compliance(op, device, dtype):
    def agree(actual, expected):
        assert_agree(as_tuple(actual), as_tuple(expected))

    for sample in samples(op, device, dtype, small=True):
        with note(sample.name):
            f, inputs = bind(function(op, sample), sample)
            composite_compliance.check_with_mode(f, inputs, {}, agree)
            composite_compliance.check_all_permutations(f, inputs, {}, agree)


@over(DISTINCT_DIFFERENTIABLE, COMPLEX_OR_REAL, first_only=True)
@pytest.mark.parametrize("mode", ["backward", "forward_ad"])
def test_composite_compliance_of_derivatives(op, device, dtype, mode):
    sample = first_sample(op, device, dtype, requires_grad=True)
    f, inputs = bind_smooth(op, raw(op, sample), sample)
    # Forward mode tries 4^k ways of wrapping k inputs and their tangents, so it is given two at a time.
    for start in range(0, len(inputs), 2):

        def g(*pair, start=start):
            others = [x.detach() for x in inputs]
            return f(*others[:start], *pair, *others[start + 2 :])

        check = getattr(composite_compliance, f"check_{mode}_formula")
        check(
            g,
            inputs[start : start + 2],
            {},
            assert_equal_fn=functools.partial(assert_close, rtol=1e-4, atol=1e-4),
        )


def metadata(tensors):
    """Strides count only where they move."""
    return [
        (
            x.shape,
            x.dtype,
            [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()],
        )
        for x in tensors
    ]


@over(dtypes=SINGLE)
def test_meta_outputs_describe_the_real_ones(op, device, dtype):
    for sample in samples(op, device, dtype):
        with note(sample.name):
            f, inputs = bind(raw(op, sample), sample)
            stand_ins = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs
            ]
            outputs = f(*stand_ins)
            assert all(x.is_meta for x in outputs)
            assert metadata(outputs) == metadata(f(*inputs))


@over(DISTINCT_DIFFERENTIABLE, COMPLEX_OR_REAL, first_only=True)
def test_fake_backward(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        with note(sample.name):
            f, inputs = bind(op, sample)
            with FakeTensorMode() as mode:
                fakes = [mode.from_tensor(x) for x in inputs]
                leaves = [x for x in fakes if x.requires_grad]
                outputs = [x for x in f(*fakes) if x.requires_grad]
                grads = torch.autograd.grad(outputs, leaves, [torch.ones_like(x) for x in outputs])
            assert [(x.shape, x.dtype, x.device) for x in grads] == [
                (x.shape, x.dtype, x.device) for x in leaves
            ]


@over(dtypes=SINGLE, first_only=True)
def test_inference_mode(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=op.supports_autograd, small=True):
        for fn in (function(op, sample), raw(op, sample)):
            with note(sample.name):
                f, inputs = bind(fn, sample)
                with torch.no_grad():
                    expected = f(*inputs)
                with torch.inference_mode():
                    inference_inputs = [x.clone() for x in inputs]
                    results = [f(*inputs), f(*inference_inputs)]
                for outputs in [*results, f(*inference_inputs)]:
                    assert not any(x.requires_grad for x in outputs)
                    assert_same(outputs, expected)
