"""Every op of ours, and each ATen op that has a rule, on the samples of their tables."""

import itertools

import pytest
import torch
from ops.harness import DISTINCT, bind, function, note, samples
from torch.testing._internal.common_methods_invocations import op_db as torch_op_db

from torch_linalg_ext import fuse
from torch_linalg_ext._fuse.lower.rules import RULES

from .oracle import assert_agree, check


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("op", DISTINCT, ids=lambda op: op.full_name)
@pytest.mark.costly(15)
def test_our_op(op, dtype, device):
    dtype = next(x for x in (dtype, dtype.to_real(), dtype.to_complex()) if x in op.dtypes)
    for sample in samples(op, device, dtype, op.supports_autograd, small=True):
        # The wrapper makes the outputs free of phases, which only the reference would check.
        wrapped = op.gradcheck_wrapper
        item, tensors = bind(lambda *args, **kwargs: wrapped(function(op, sample), *args, **kwargs), sample)  # noqa: B023
        with note(sample):
            check(item, *(torch.stack([x, x]) for x in tensors), differentiate=op.supports_autograd)


# Torch's entries for the rules whose names differ. The others are reached through decompositions or views.
OTHER_ENTRIES = {"linalg.vector_norm", "__getitem__", "matmul", "nn.functional.relu", "zero_", "fill"}
NAMES = {name.split(".")[0] for name in RULES} - {"slice_scatter"}  # whose samples are all large
ENTRIES = [op for op in torch_op_db if op.name in NAMES | OTHER_ENTRIES]
MOST_SAMPLES, MOST_ENTRIES = 4, 500
# What is refused rather than lowered.
REFUSALS = (
    "of complex numbers|bits of integers|tensors as exponents|a mask that depends|sorting more than"
    "|float16|no lowering"
)


def agrees_or_is_refused(op, sample):
    """Returns whether it was fused."""
    leaves, structure = torch.utils._pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    if not places or any(leaves[i].numel() > MOST_ENTRIES for i in places):
        return False

    def item(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = structure.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        return op(first, *args, **kwargs)

    tensors = [leaves[i] for i in places]
    try:
        actual = fuse(item, strict=True)(*(x[None] for x in tensors))
    except RuntimeError as error:
        pytest.RaisesExc(RuntimeError, match=REFUSALS).matches(error) or pytest.fail(str(error))
        return False
    assert_agree(torch.utils._pytree.tree_map(lambda y: y[0], actual), item(*tensors), ulps=200)
    return True


@pytest.mark.parametrize("op", ENTRIES, ids=lambda op: op.full_name)
@pytest.mark.costly(30)
def test_aten_op(op):
    fused = 0
    for dtype in (torch.float32, torch.complex128, torch.int64, torch.bool):
        # Which of two equal integers `topk` takes is not defined.
        if op.supports_dtype(dtype, "cpu") and (op.name != "topk" or dtype.is_floating_point):
            found = list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), 60))
            most = MOST_SAMPLES if dtype == torch.float32 else 1
            for sample in found[:: -(-len(found) // most)]:
                with note(dtype, sample):
                    fused += agrees_or_is_refused(op, sample)
    assert fused
