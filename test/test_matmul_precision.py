"""`torch.set_float32_matmul_precision` lets torch's products lose bits. It does not reach into our ops."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only

from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import errors, op_db

ENTRIES = [
    op for op in op_db if op.traits and not op.name.endswith(("_ex", "matmul")) and op.traits.takes(40, 40)
]


def in_bfloat16(product):
    def kernel(A, B):
        if A.dtype == torch.float32:
            A, B = A.bfloat16().float(), B.bfloat16().float()
        return product(A, B, out=A.new_empty(0))

    return kernel


@pytest.fixture
def lower_precision():
    """Yields the switch, and undoes it. Few CPUs heed the setting, so their products are made to."""

    def switch():
        torch.set_float32_matmul_precision("medium")
        for product in (torch.mm, torch.bmm):
            library.impl(product.__name__, in_bfloat16(product), "CPU")

    with torch.library._scoped_library("aten", "IMPL") as library:
        yield switch
    torch.set_float32_matmul_precision("highest")


def outputs_and_gradient(op, arguments, device, dtype=torch.float32):
    arguments = tree_map_only(
        torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), arguments
    )
    A = arguments[0].detach().requires_grad_(op.supports_autograd)
    outputs = op.op(A, *arguments[1:], **op.traits.options)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    outputs = [y for y in outputs if (y.is_floating_point() or y.is_complex()) and y.numel() > 0]
    if op.supports_autograd:
        squares = torch.cat([(y * y.conj()).real.flatten() for y in outputs])
        loss = (squares * torch.arange(len(squares)).to(squares).cos()).sum()
        outputs += torch.autograd.grad(loss, A)
    return [y.detach().cpu() for y in outputs]


@pytest.mark.filterwarnings("ignore:.*tie", "ignore:(?s).*Overriding")
@pytest.mark.parametrize("op", ENTRIES, ids=lambda op: op.name)
def test_the_shapes_that_go_to_aten_keep_their_precision(op, device, lower_precision):
    A = op.traits.from_gaussian(torch.randn(2, 40, 40))
    evaluate = functools.partial(outputs_and_gradient, op, op.traits.arguments(A), device)
    with plan.forced(plan.ATEN):
        single, double = evaluate(), evaluate(torch.float64)
        lower_precision()
        X = A.to(device)
        if errors.relative_errors((X @ X).cpu(), A.double() @ A.double()).max() < 1e-5:
            assert X.is_cuda
            pytest.skip("this GPU has no products of lower precision")
        for y, *either in zip(evaluate(), single, double, strict=True):
            assert min(errors.relative_errors(y, wanted).max() for wanted in either) < 5e-5
