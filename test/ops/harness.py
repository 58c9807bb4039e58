"""Runs a test over the op table, and turns a sample into a function of its tensors."""

import contextlib

import pytest
import torch

from torch_linalg_ext.testing import assert_close
from torch_linalg_ext.testing._op_db import op_db

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
HALF = (torch.float16, torch.bfloat16)
SINGLE = (torch.float32, torch.complex64)
DOUBLE = (torch.float64, torch.complex128)

OPS = {op.name: op for op in op_db}
DIFFERENTIABLE = [op for op in op_db if op.supports_autograd]
_FIRST_EX = [f"linalg.{name}_ex" for name in ("solve", "inv", "cholesky", "pinv")]
MATRIX_OPS = [op for op in op_db if op.traits]


# An op and its _ex form share one body and its primitives, so the costly tests take the plain form. They
# also take the _ex forms that are checked on more of their outputs, and those that the first release had.
def _stands_for_twin(op):
    plain, ex = (OPS.get(op.name.removesuffix("_ex") + suffix) for suffix in ("", "_ex"))
    if not (plain and ex):
        return True
    return op is plain or ex.gradcheck_wrapper is not plain.gradcheck_wrapper or op.name in _FIRST_EX


DISTINCT = [op for op in op_db if _stands_for_twin(op)]
DISTINCT_DIFFERENTIABLE = [op for op in DISTINCT if op.supports_autograd]


def over(ops=op_db, dtypes=None, first_only=False):
    """Parametrize by op, device and dtype: each of `dtypes` that the op takes, or only the first of them."""

    def chosen(op):
        taken = [dtype for dtype in dtypes or sorted(op.dtypes, key=str) if dtype in op.dtypes]
        return taken[:1] if first_only else taken

    return pytest.mark.parametrize(
        ("op", "device", "dtype"),
        [
            pytest.param(op, device, dtype, id=f"{op.full_name}-{device}-{str(dtype).removeprefix('torch.')}")
            for op in ops
            for device in DEVICES
            for dtype in chosen(op)
        ],
    )


def samples(op, device, dtype, requires_grad=False, small=False, seed=0):
    # OpInfo.sample_inputs walks the whole Python stack on each call, which costs more than most tests here.
    return list(op.sample_inputs_func(op, device, dtype, requires_grad, small_inputs_only=small, seed=seed))


def first_sample(op, device, dtype, requires_grad=False, seed=0):
    return next(op.sample_inputs_func(op, device, dtype, requires_grad, seed=seed))


def tensors_of(sample):
    return [x for x in (sample.input, *sample.args, *sample.kwargs.values()) if isinstance(x, torch.Tensor)]


def is_empty(sample):
    return any(x.numel() == 0 for x in tensors_of(sample))


@contextlib.contextmanager
def note(*context):
    """Say which sample a failure belongs to."""
    try:
        yield
    except (Exception, pytest.fail.Exception):
        print("Failed on:", *context)
        raise


def as_tuple(result):
    outputs = result if isinstance(result, tuple) else (result,)
    return tuple(torch.tensor(x) if isinstance(x, bool) else x for x in outputs)


def matrices_for(op, *shape, dtype):
    """Random matrices of the kind that an op's traits name."""
    return op.traits.from_gaussian(torch.randn(shape, dtype=dtype))


def call_on(op, A):
    return as_tuple(op.op(*op.traits.arguments(A), **op.traits.options))


def inexact(outputs):
    return tuple(x for x in outputs if x.is_floating_point() or x.is_complex())


def raw(op, sample):
    """The `torch.ops` overload for a sample, or the function of an op that has none."""
    return op.raw_op(sample.kwargs) if op.raw_name else op.op


def function(op, sample):
    """The public function, or the raw op where that returns a Python bool, which cannot be traced."""
    return raw(op, sample) if op.name == "allclose" else op.op


def bind(fn, sample, free=lambda tensor: True):
    """Return `f` and the sample's `free` tensors, such that `f(*tensors)` is the tuple of fn's outputs."""
    arguments = dict(enumerate((sample.input, *sample.args))) | sample.kwargs
    keys = [key for key, x in arguments.items() if isinstance(x, torch.Tensor) and free(x)]
    fixed = {key: x for key, x in arguments.items() if key not in keys}
    positions, names = list(range(1 + len(sample.args))), list(sample.kwargs)

    def f(*tensors):
        values = dict(fixed)
        for index, key in enumerate(keys):
            values[key] = tensors[index]
        return as_tuple(fn(*[values[i] for i in positions], **{name: values[name] for name in names}))

    return f, tuple(arguments[key] for key in keys)


def bind_smooth(op, fn, sample, free=lambda x: x.requires_grad):
    """Like `bind`, from the tensors that require grad to outputs that finite differences can check."""
    wrapper = op.gradcheck_wrapper

    def smooth(*args, **kwargs):
        return inexact(as_tuple(wrapper(fn, *args, **kwargs)))

    return bind(smooth, sample, free)


def random_like(tensors, batch=(), seed=0):
    """Normal values that depend on the seed and the shapes alone."""
    generator = torch.Generator().manual_seed(seed)
    return tuple(
        torch.randn(
            (*batch, *x.shape),
            generator=generator,
            dtype=torch.complex128 if x.is_complex() else torch.float64,
        ).to(x.device, x.dtype)
        for x in tensors
    )


def detached(tensors):
    return tuple(x.detach() for x in tensors)


def gradients(outputs, inputs):
    """The gradient of a fixed random linear function of the outputs."""
    outputs = [x for x in outputs if x.requires_grad or x.shape != (0,)]  # qr's placeholder for Q is constant
    return torch.autograd.grad(outputs, inputs, random_like(outputs), materialize_grads=True)


def central_difference(f, inputs, tangents, step=1e-6):
    ahead, behind = (f(*(x + h * t for x, t in zip(inputs, tangents, strict=True))) for h in (step, -step))
    return tuple((x - y) / (2 * step) for x, y in zip(ahead, behind, strict=True))


def rounding(dtype, sample):
    """Tolerances for two right answers: a few dozen roundings for each row of the largest matrix."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return {}
    order = max(min(x.shape[-2:], default=1) if x.ndim > 1 else 1 for x in tensors_of(sample))
    bound = torch.finfo(dtype).eps * (2 if dtype in HALF else 40 * max(order, 1))
    return {"rtol": bound, "atol": bound}


def assert_same(actual, expected):
    """Equal shapes, dtypes and values, NaNs included, without the help of the isclose under test."""
    for x, y in zip(actual, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_agree(actual, expected, **tolerances):
    """Inexact outputs are close; the others, such as `info` and the answers of isclose, are the same."""
    for x, y in zip(actual, expected, strict=True):
        if inexact([y]):
            assert_close(x, y, **tolerances)
        else:
            assert_same([x], [y])
