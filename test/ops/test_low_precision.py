"""float16 and bfloat16 are computed in float32, and autocast returns that float32."""

import pytest
import torch

from torch_linalg_ext.testing._op_db import op_db

from .harness import (
    HALF,
    assert_agree,
    assert_same,
    bind,
    first_sample,
    gradients,
    inexact,
    note,
    over,
    random_like,
    raw,
    samples,
)

pytestmark = pytest.mark.costly(20)

# A product has torch's rules instead.
LINALG = [op for op in op_db if op.name.startswith("linalg.") and op.name != "linalg.matmul"]


def widened(tensors):
    return [x.float() if x.is_floating_point() else x for x in tensors]


def narrowed(tensors, dtype):
    return [x.to(dtype) if x.is_floating_point() else x for x in tensors]


def squares(outputs):
    """The squared modulus depends on no phase."""
    return [x.abs().square() for x in outputs if x.requires_grad]


@over(LINALG, HALF)
def test_rounds_the_float32_result(op, device, dtype):
    for sample in samples(op, device, dtype):
        with note(sample.name):
            f, inputs = bind(raw(op, sample), sample)
            assert_agree(f(*inputs), narrowed(f(*widened(inputs)), dtype))


@over([op for op in LINALG if op.supports_autograd], HALF)
def test_rounds_the_float32_derivatives(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        f, inputs = bind(op, sample, lambda x: x.requires_grad)

        def actual(*tensors, f=f):
            return inexact(f(*tensors))

        def expected(*tensors, f=f):
            return tuple(narrowed(inexact(f(*widened(tensors))), dtype))

        with note(sample.name):
            grads = [gradients(squares(g(*inputs)), inputs) for g in (actual, expected)]
            assert_agree(*grads)
            tangents = random_like(inputs)
            assert_agree(*(torch.func.jvp(g, inputs, tangents)[1] for g in (actual, expected)))


@over([op for op in LINALG if op.supports_autograd], (torch.float32, *HALF))
def test_autocast_runs_in_float32(op, device, dtype):
    low = dtype if dtype in HALF else torch.bfloat16
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        for fn in (op, raw(op, sample)):
            f, inputs = bind(fn, sample, lambda x: x.requires_grad)
            with note(sample.name):
                expected = f(*widened(inputs))
                expected_grads = gradients(squares(expected), inputs)
                with torch.autocast(device, low):
                    outputs = f(*inputs)
                    # A backward pass that starts inside the block must not drop to 16 bits either.
                    grads = gradients(squares(outputs), inputs)
                assert_same(outputs, expected)
                assert_agree(grads, expected_grads)


@over(LINALG, (torch.float64, torch.complex64))
def test_autocast_leaves_other_dtypes_alone(op, device, dtype):
    f, inputs = bind(op, first_sample(op, device, dtype))
    expected = f(*inputs)
    with torch.autocast(device, torch.bfloat16):
        assert_same(f(*inputs), expected)


@over([op for op in LINALG if "solve" in op.name], (torch.float32,))
def test_autocast_accepts_mixed_operands(op, device, dtype):
    """An autocast matmul hands a 16-bit operand to a solve whose other operand is still float32."""
    f, (first, second, *rest) = bind(op, first_sample(op, device, dtype), torch.is_floating_point)
    for inputs in [(first.bfloat16(), second, *rest), (first, second.bfloat16(), *rest)]:
        expected = f(*widened(inputs))
        with torch.autocast(device, torch.bfloat16):
            assert_same(f(*inputs), expected)
