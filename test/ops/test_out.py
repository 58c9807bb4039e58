"""The `out=` argument of the public functions."""

import functools

import pytest
import torch

from torch_linalg_ext.testing._op_db import op_db

from .harness import SINGLE, as_tuple, assert_same, bind, first_sample, is_empty, note, over, samples

WITH_OUT = [op for op in op_db if op.supports_out]


def call_with_out(op, sample, out):
    return as_tuple(op(sample.input, *sample.args, **sample.kwargs, out=tuple(out) if op.fields else out[0]))


def expected_of(op, sample):
    f, inputs = bind(op, sample)
    with torch.no_grad():
        return f(*inputs)


def dense(x):
    return torch.full_like(x, 7)


def strided(x):
    return x.new_full((*x.shape, 2), 7)[..., 0]


def unsized(x):
    return x.new_empty(0)


@over(WITH_OUT, SINGLE)
def test_results_land_in_out(op, device, dtype):
    empty = next(filter(is_empty, samples(op, device, dtype)))
    for sample in [*samples(op, device, dtype, small=True), empty]:
        expected = expected_of(op, sample)
        for make in (dense, strided, unsized):
            with note(sample.name, make.__name__):
                out = [make(x) for x in expected]
                layouts = [(x.data_ptr(), x.stride()) for x in out]
                result = call_with_out(op, sample, out)
                assert all(x is y for x, y in zip(result, out, strict=True))
                assert_same(out, expected)
                assert make is unsized or layouts == [(x.data_ptr(), x.stride()) for x in out]


@over(WITH_OUT, SINGLE, first_only=True)
def test_out_of_another_shape_is_resized_with_a_warning(op, device, dtype):
    sample = first_sample(op, device, dtype)
    expected = expected_of(op, sample)
    out = [x.new_zeros(7) for x in expected]
    with pytest.warns(UserWarning, match="resized"):
        call_with_out(op, sample, out)
    assert_same(out, expected)


@over(
    [op for op in WITH_OUT if op.name.startswith("linalg.")],
    (torch.complex64, torch.float32),
    first_only=True,
)
def test_out_may_be_an_input(op, device, dtype):
    sample = first_sample(op, device, dtype)
    expected = expected_of(op, sample)
    inputs = {(x.shape, x.dtype): x for x in bind(op, sample)[1]}
    out = [inputs.pop((x.shape, x.dtype), dense(x)) for x in expected]
    assert_same(call_with_out(op, sample, out), expected)


@over(WITH_OUT, SINGLE, first_only=True)
def test_wrong_out_is_refused(op, device, dtype):
    refused = functools.partial(pytest.raises, RuntimeError, match=op.message_pattern(r"\bout\b"))
    sample = first_sample(op, device, dtype)
    expected = expected_of(op, sample)
    with refused():
        call_with_out(op, sample, [x.to(torch.bool) for x in expected])
    with refused():
        call_with_out(op, sample, [x.to("meta") for x in expected])
    if op.supports_autograd:
        with refused():
            call_with_out(op, first_sample(op, device, dtype, requires_grad=True), [*map(dense, expected)])
