"""Values, shapes and dtypes against NumPy, through the function and through the raw op."""

import numpy as np
import torch

from torch_linalg_ext.testing._op_db import op_db

from .harness import (
    SINGLE,
    as_tuple,
    assert_agree,
    assert_same,
    bind,
    first_sample,
    note,
    over,
    raw,
    rounding,
    samples,
)


def to_numpy(x):
    if x.is_floating_point() or x.is_complex():
        x = x.to(torch.promote_types(x.dtype, torch.float64))
    return x.cpu().numpy()


def reference(op, sample):
    """The reference's outputs, computed in double precision from the very values that the op is given."""

    def call(*args, **kwargs):
        def convert(x):
            return to_numpy(x) if isinstance(x, torch.Tensor) else x

        return op.ref(*map(convert, args), **{key: convert(x) for key, x in kwargs.items()})

    f, inputs = bind(call, sample)
    return tuple(torch.from_numpy(np.array(x)) for x in f(*inputs))


def promised_dtype(expected, dtype):
    """A real output has the input's precision; a complex one has at least single precision."""
    if expected.is_complex():
        return torch.promote_types(dtype, torch.complex64)
    return dtype.to_real() if expected.is_floating_point() else expected.dtype


@over()
def test_matches_reference(op, device, dtype):
    for sample in samples(op, device, dtype):
        with note(sample.name):
            f, inputs = bind(op, sample)
            actual, expected = f(*inputs), reference(op, sample)
            assert [(x.shape, x.dtype) for x in actual] == [
                (x.shape, promised_dtype(x, dtype)) for x in expected
            ]
            actual = [x.to("cpu", y.dtype) for x, y in zip(actual, expected, strict=True)]
            assert_agree(op.comparable(*actual), op.comparable(*expected), **rounding(dtype, sample))


@over([op for op in op_db if op.raw_name], (*SINGLE, torch.int64))
def test_raw_op_equals_function(op, device, dtype):
    for sample in samples(op, device, dtype):
        with note(sample.name):
            (f, inputs), (g, _) = bind(op, sample), bind(raw(op, sample), sample)
            outputs = g(*inputs)
            assert all(x.device == inputs[0].device for x in outputs)
            assert_same(f(*inputs), outputs)


@over(dtypes=SINGLE, first_only=True)
def test_result_type(op, device, dtype):
    sample = first_sample(op, device, dtype)
    result = op(sample.input, *sample.args, **sample.kwargs)
    if op.fields:
        assert len(result) == len(op.fields)
        assert all(getattr(result, field) is x for field, x in zip(op.fields, as_tuple(result), strict=True))
    else:
        assert type(result) is (bool if op.name == "allclose" else torch.Tensor)
