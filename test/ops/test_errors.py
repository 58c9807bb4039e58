"""Wrong calls raise the same error from the function and the raw op, on real, meta and fake tensors."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from torch_linalg_ext.testing._op_db import op_db
from torch_linalg_ext.testing._op_db.operands import Operand

from .error_messages import MESSAGES
from .harness import SINGLE, bind, first_sample, note, over, raw

over_ops = over(dtypes=SINGLE, first_only=True)


def error_inputs(op, device):
    return list(op.error_inputs_func(op, device))


def has_several_operands(op):
    return sum(isinstance(arg, Operand) for arg in op.cases[0].args) > 1


def raised(error, fn, convert=lambda x: x):
    f, inputs = bind(fn, error.sample_input)
    tensors = [convert(x) for x in inputs]
    with note(error.sample_input.name), pytest.raises(error.error_type, match=error.error_regex) as caught:
        f(*tensors)
    return f"{caught.type.__name__.lstrip('_')}: {caught.value}"


@over_ops
def test_messages(op, device, dtype):
    """Each matches its entry's pattern, and some ops' are pinned word for word. After changing one of those
    on purpose, run this test with EXPECTTEST_ACCEPT=1."""
    lines = [raised(error, op) + "\n" for error in error_inputs(op, device)]
    if op.name in MESSAGES:
        MESSAGES[op.name].assert_expected("".join(lines))


@over_ops
def test_raw_op_raises_the_same(op, device, dtype):
    for error in error_inputs(op, device):
        assert raised(error, raw(op, error.sample_input)) == raised(error, op)


@over_ops
def test_tensors_without_data_raise_the_same(op, device, dtype):
    for error in error_inputs(op, device):
        if error.error_type is not torch.linalg.LinAlgError:
            expected = raised(error, op)
            for fn in (op, raw(op, error.sample_input)):
                assert raised(error, fn, lambda x: x.to("meta")) == expected
                with FakeTensorMode() as mode:
                    assert raised(error, fn, mode.from_tensor) == expected


@over([op for op in op_db if op.name.endswith("_ex")], (torch.float32,))
def test_ex_form_reports_what_it_could_raise(op, device, dtype):
    errors = [error for error in error_inputs(op, device) if error.error_type is torch.linalg.LinAlgError]
    assert errors
    for error in errors:
        sample = error.sample_input
        info = op(sample.input, *sample.args, **sample.kwargs | {"check_errors": False}).info
        assert info.sign().tolist() == [0, 1, 0]


@over([op for op in op_db if has_several_operands(op)], SINGLE, first_only=True)
def test_operands_on_different_devices(op, device, dtype):
    sample = first_sample(op, device, dtype)
    other = "meta" if device == "cpu" else "cpu"
    for fn in (op, raw(op, sample)):
        f, inputs = bind(fn, sample)
        with pytest.raises(RuntimeError, match=op.message_pattern("device")):
            f(*inputs[:-1], inputs[-1].to(other))
