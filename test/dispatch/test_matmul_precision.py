"""`torch.set_float32_matmul_precision` lets torch's products lose bits. It does not reach into our ops."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only

from torch_linalg_ext._dispatch import plan
from torch_linalg_ext._fallbacks import precision
from torch_linalg_ext.testing import errors, op_db

ENTRIES = [
    op for op in op_db if op.traits and not op.name.endswith(("_ex", "matmul")) and op.traits.takes(40, 40)
]


PRODUCTS = ["mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv"]  # oneDNN takes these on a CPU
SOLVES = ["linalg_solve_triangular", "linalg_lu_solve", "cholesky_solve", "cholesky_inverse"]  # and cuBLAS
WAYS = ["medium", "high", "as on a GPU"]


def rounding_first(original):
    def kernel(keys, *args, **kwargs):
        def rounded(x):
            return x.bfloat16().float() if x.dtype == torch.float32 else x

        return original.call_boxed(keys, *tree_map_only(torch.Tensor, rounded, args), **kwargs)

    return kernel


@pytest.fixture
def lower_precision(monkeypatch):
    """Yields the switch, and undoes it. Few CPUs heed the setting, so their kernels are made to, in the
    `out=` forms too, which ATen's own routines call."""

    def switch(way):
        torch.set_float32_matmul_precision("medium" if way == "medium" else "high")
        names = PRODUCTS
        if way == "as on a GPU":
            names = PRODUCTS + SOLVES
            monkeypatch.setattr(precision, "_has_lossy_solves", precision.has_lossy_products)
        ops = [getattr(getattr(torch.ops.aten, name), form) for name in names for form in ("default", "out")]
        for op, original in [(op, torch.library.get_kernel(op, "CPU")) for op in ops]:
            library.impl(op, rounding_first(original), "CPU", with_keyset=True)

    with torch.library._scoped_library("aten", "IMPL") as library:
        yield switch
    torch.set_float32_matmul_precision("highest")


@pytest.mark.filterwarnings("ignore:(?s).*Overriding")
@pytest.mark.parametrize(
    "routine", [torch.linalg.matrix_exp, torch.linalg.pinv, torch.linalg.inv], ids=lambda f: f.__name__
)
def test_the_stand_ins_reach_inside_atens_routines(routine, lower_precision):
    A = torch.randn(2, 40, 40) / 20 + torch.eye(40)
    lower_precision("as on a GPU")
    assert errors.relative_errors(routine(A), routine(A.double())).min() > 1e-4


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
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("op", ENTRIES, ids=lambda op: op.name)
def test_the_shapes_that_go_to_aten_keep_their_precision(op, way, device, lower_precision):
    A = op.traits.from_gaussian(torch.randn(2, 40, 40))
    A = A / 4 if op.name == "linalg.det" else A  # or its square overflows
    evaluate = functools.partial(outputs_and_gradient, op, op.traits.arguments(A), device)
    with plan.forced(plan.ATEN):
        single, double = evaluate(), evaluate(torch.float64)
        lower_precision(way)
        X = A.to(device)
        if errors.relative_errors((X @ X).cpu(), A.double() @ A.double()).max() < 1e-5:
            assert X.is_cuda
            pytest.skip("this GPU has no products of lower precision")
        for y, *either in zip(evaluate(), single, double, strict=True):
            assert min(errors.relative_errors(y, wanted).max() for wanted in either) < 5e-5
