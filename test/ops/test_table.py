"""The table covers the package, and torch's own test machinery can read it."""

import inspect

import pytest
import torch
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput

import torch_linalg_ext
from torch_linalg_ext.testing._op_db import op_db

from .harness import OPS, first_sample, is_empty, over, samples, tensors_of

SIMD_PACK = 16


def test_every_public_op_has_an_entry():
    linalg = torch_linalg_ext.linalg
    ops = {f"linalg.{name}" for name in linalg.__all__ if inspect.isfunction(getattr(linalg, name))}
    ops |= {name for name in torch_linalg_ext.__all__ if inspect.isbuiltin(getattr(torch, name, None))}
    assert ops == set(OPS) - {"linalg.eig_backward"}  # which has only its raw op
    assert len(OPS) == len(op_db)
    assert all(OPS[name].traits for name in ops if name.startswith("linalg."))


def test_every_raw_overload_has_a_sample():
    prefix = "torch_linalg_ext::"
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)}
    public = {name for name in registered if not name.startswith(prefix + "_")}
    sampled = {op.raw_op(x.kwargs).name() for op in op_db if op.raw_name for x in any_samples(op)}
    assert sampled == public


def any_samples(op):
    return samples(op, "cpu", torch.complex64 if torch.complex64 in op.dtypes else torch.float32)


@over(dtypes=(torch.float32, torch.complex64), first_only=True)
def test_samples_cover_the_hard_layouts(op, device, dtype):
    everything = samples(op, device, dtype)
    tensors = [x for sample in everything for x in tensors_of(sample)]
    assert any(is_empty(sample) for sample in everything)
    assert any(not x.is_contiguous() for x in tensors)
    assert any(x.ndim != 2 and x.ndim and len(x) > SIMD_PACK and len(x) % SIMD_PACK for x in tensors)
    assert all(len(x) == 2 for x in tensors_of(first_sample(op, device, dtype)))
    assert samples(op, device, dtype, small=True)[0].name == everything[0].name
    if op.name.startswith("linalg."):
        assert any(x.ndim > 1 and min(x.shape[-2:]) > 32 for x in tensors)


@pytest.mark.parametrize("name", ["isclose", "linalg.solve_ex"])
def test_entries_follow_the_opinfo_protocol(name):
    op = OPS[name]
    assert isinstance(op, OpInfo)
    assert torch.float32 in op.supported_dtypes("cpu")
    assert {type(sample) for sample in op.sample_inputs("cpu", torch.float32)} == {SampleInput}
    assert {type(error) for error in op.error_inputs("cpu")} == {ErrorInput}
