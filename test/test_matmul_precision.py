"""`torch.set_float32_matmul_precision` lets torch's products lose bits. It does not reach into our ops."""

import pytest
import torch

from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import errors, op_db

ENTRIES = [
    op for op in op_db if op.traits and not op.name.endswith(("_ex", "matmul")) and op.traits.takes(40, 40)
]


@pytest.fixture
def lower_precision(device):
    """Yields the switch, and undoes it afterwards."""
    yield lambda: torch.set_float32_matmul_precision("medium")
    torch.set_float32_matmul_precision("highest")


def outputs_and_gradient(op, arguments):
    A = arguments[0].detach().requires_grad_(op.supports_autograd)
    outputs = op.op(A, *arguments[1:], **op.traits.options)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    outputs = [y for y in outputs if (y.is_floating_point() or y.is_complex()) and y.numel() > 0]
    if op.supports_autograd:
        loss = sum((y * y.conj()).real.flatten().cumsum(0).mean() for y in outputs)
        outputs += torch.autograd.grad(loss, A)
    return [y.detach().cpu() for y in outputs]


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("op", ENTRIES, ids=lambda op: op.name)
def test_the_shapes_that_go_to_aten_keep_their_precision(op, device, lower_precision):
    A = op.traits.from_gaussian(torch.randn(2, 40, 40))
    arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in op.traits.arguments(A)]
    with plan.forced(plan.ATEN):
        expected = outputs_and_gradient(op, arguments)
        lower_precision()
        X = A.to(device)
        if errors.relative_errors((X @ X).cpu(), A.double() @ A.double()).max() < 1e-5:
            pytest.skip("this processor has no products of lower precision")
        for y, wanted in zip(outputs_and_gradient(op, arguments), expected, strict=True):
            assert errors.relative_errors(y, wanted).max() < 5e-5
