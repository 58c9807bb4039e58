"""On random inputs, assert_close passes exactly when torch's does.

The inputs avoid the differences that docs/testing.md lists: integers are small, COO tensors are coalesced,
and no difference lies near its tolerance, where torch's 16-bit arithmetic would decide.
"""

import collections
import math
import random

import pytest
import torch

from torch_linalg_ext.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|quantize|invariant checks).*:UserWarning")

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64, torch.complex128]
SHAPES = [(), (0,), (1,), (37,), (2, 4), (4, 4), (2, 0), (2, 3, 2)]
SWITCHES = ["equal_nan", "check_dtype", "check_layout", "check_stride", "allow_subclasses"]
Two = collections.namedtuple("Two", "first second")

MATRIX_FORMS = [
    lambda a: a.mT.contiguous().mT,
    lambda a: a.to_sparse(),
    lambda a: a.to_sparse_csr(),
    lambda a: a.to_sparse_csc(),
    lambda a: a.to_sparse_bsr((2, 2)),
    lambda a: a.to_sparse_bsc((2, 2)),
]
FORMS = [
    lambda a: a,
    lambda a: a,
    lambda a: a if a.dtype == torch.bfloat16 else a.numpy(),
    lambda a: torch.nn.Parameter(a, requires_grad=a.is_floating_point()),
    lambda a: (
        torch.quantize_per_tensor(a.nan_to_num(0, 0, 0), 0.25, 0, torch.qint8)
        if a.dtype == torch.float32
        else a
    ),
]


def sometimes(rng, usual, alternatives, chance=0.08):
    return rng.choice(alternatives) if rng.random() < chance else usual


def random_tensors(rng):
    shape, dtype = rng.choice(SHAPES), rng.choice(DTYPES)
    inexact = dtype.is_floating_point or dtype.is_complex
    expected = [float(rng.randrange(4)) for _ in range(math.prod(shape))]
    actual = list(expected)
    if expected:
        k = rng.randrange(len(expected))
        if inexact:
            expected[k] = actual[k] = sometimes(rng, expected[k], [math.nan, math.inf, -math.inf], 0.2)
        actual[k] += sometimes(rng, 0, [2**-30, 2**-21, 2**-13, 2**-8, 1, 5] if inexact else [1, 5], 0.5)

    def build(values, dtype):
        return torch.tensor(values, dtype=torch.float64).view(shape).to(dtype)

    actual = build(actual, sometimes(rng, dtype, DTYPES[4:], 0.15))
    expected = sometimes(rng, build(expected, dtype), [torch.zeros(5, dtype=dtype)], 0.03)
    forms = FORMS + MATRIX_FORMS if actual.shape == expected.shape in [(2, 4), (4, 4)] else FORMS
    form = rng.choice(forms)
    return form(actual), sometimes(rng, form, forms, 0.15)(expected)


def random_scalars(rng):
    scalars = [None, True, False, 0, 3, 3.0, 3 + 1e-9, 3.001, 3 + 0j, 3 + 1e-9j, 3 + 1j, math.nan, math.inf]
    expected = rng.choice(scalars)
    return sometimes(rng, expected, scalars, 0.4), expected


def random_inputs(rng, depth=0):
    kind = rng.choice(["tensor"] * 4 + ["scalar"] + ["sequence", "mapping", "named"] * (depth < 2))
    if kind == "tensor":
        return random_tensors(rng)
    if kind == "scalar":
        return random_scalars(rng)
    actual, expected = zip(*(random_inputs(rng, depth + 1) for _ in range(2)), strict=True)
    if kind == "named":
        return Two(*actual), sometimes(rng, Two(*expected), [expected], 0.3)
    if kind == "sequence":
        return list(sometimes(rng, actual, [actual[:1]])), expected
    return dict(zip(sometimes(rng, "ab", ["ac", "ba"]), actual, strict=True)), dict(
        zip("ab", expected, strict=True)
    )


def random_options(rng):
    options = {name: rng.random() < 0.5 for name in SWITCHES if rng.random() < 0.5}
    if rng.random() < 0.4:
        options["rtol"], options["atol"] = rng.choice([(0, 0), (0, 1.5), (0.1, 0), (1e-5, 1e-3)])
    return options


def outcome(function, actual, expected, options):
    try:
        function(actual, expected, **options)
    except (AssertionError, TypeError, RuntimeError) as error:
        return error
    return None


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_torch(seed):
    rng = random.Random(seed)
    verdicts = collections.Counter()
    for _ in range(500):
        case = (*random_inputs(rng), random_options(rng))
        ours, theirs = outcome(assert_close, *case), outcome(torch.testing.assert_close, *case)
        assert not isinstance(ours, RuntimeError), (case, ours)
        if not isinstance(theirs, RuntimeError):  # That is no verdict: torch lacks a kernel for the input.
            assert (ours is None) == (theirs is None), (case, ours, theirs)
            verdicts[ours is None] += 1
    assert min(verdicts[True], verdicts[False]) > 120
