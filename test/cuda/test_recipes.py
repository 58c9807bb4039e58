"""The text that NVRTC gets for single ops, run on the simulator. tools/check_nvrtc.py compiles all of it."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import torch_linalg_ext
from torch_linalg_ext import linalg
from torch_linalg_ext._cuda import check, simulator
from torch_linalg_ext._cuda.recipes import ELEMENT_TYPES, Comparison
from torch_linalg_ext._dispatch import native, plan
from torch_linalg_ext._dispatch.dtypes import MATRIX_DTYPES
from torch_linalg_ext._dispatch.kernel import Kernel

from .support import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("error:CUDA tensors go to torch")

FLOAT, DOUBLE, COMPLEX = torch.float32, torch.float64, torch.complex64
OPS = {
    "solve": lambda module, A: module.solve(A, A[..., :3].cos()),
    "40 columns": lambda module, A: module.solve(A, A.repeat(1, 1, 1, 20).cos()),
    "lu": lambda module, A: module.lu_factor(A),
    "qr": lambda module, A: module.qr(A),
    "eigvalsh": lambda module, A: module.eigvalsh(A),
    "pinv": lambda module, A: module.pinv(A),
    "matrix_exp": lambda module, A: module.matrix_exp(A.contiguous() / 8),
}
CASES = [
    ("solve", (6, 6), DOUBLE, "thread"),
    ("40 columns", (2, 2), COMPLEX, "thread"),
    ("lu", (11, 3), FLOAT, "thread"),
    ("pinv", (5, 6), FLOAT, "thread"),
    ("solve", (17, 17), COMPLEX, "lockstep"),
    ("eigvalsh", (7, 7), DOUBLE, "lockstep"),
    ("pinv", (8, 9), FLOAT, "lockstep"),
    ("matrix_exp", (10, 10), COMPLEX, "team"),
    ("qr", (70, 3), DOUBLE, "team"),
]


@pytest.fixture
def device(target):
    with plan.forced("simulator" if target.device == "cpu" else None):
        yield target.device


@pytest.mark.parametrize(("name", "shape", "dtype", "scheme"), CASES, ids=str)
def test_each_scheme_beside_torch(device, name, shape, dtype, scheme):
    batch = (3, 50) if scheme == "thread" else (3, 3)
    A = torch.randn(*batch, *shape, dtype=dtype) + 6 * torch.eye(*shape)
    A[1, 1] = A[1, 1].triu().tril(1)
    for view in (lambda A: A, lambda A: A.mT.contiguous().mH.transpose(0, 1)[1:]):
        with plan.forced() as ran:
            actual = OPS[name](linalg, view(A.to(device)))
        assert [call.scheme for call in ran] == [scheme]
        tolerance = 1e-12 if dtype == DOUBLE else 1e-4
        assert_close(
            actual, OPS[name](torch.linalg, view(A)), rtol=tolerance, atol=tolerance, check_device=False
        )


def test_bidiagonal_matrices_are_redone(device):
    A = torch.randn(5, 6, 6)
    A[1::2] = torch.eye(6) + 64 * torch.ones(5).diag(1)
    assert_close(
        linalg.svdvals(A.to(device)).cpu().double().prod(-1), A.double().det().abs(), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.complex128], ids=str)
def test_isclose_beside_torch(device, dtype):
    a, b = (torch.randint(0, 4, size).to(dtype) for size in [(3, 700), (700,)])
    close = torch_linalg_ext.isclose(a.to(device), b.to(device), rtol=0.4, atol=0.1)
    assert torch.equal(close.cpu(), torch.isclose(a, b, rtol=0.4, atol=0.1))
    assert torch_linalg_ext.allclose(a.to(device), a.to(device))
    assert not torch_linalg_ext.allclose(a.to(device), b.to(device))


@pytest.mark.parametrize(("number", "dtype"), list(enumerate(ELEMENT_TYPES)), ids=str)
def test_isclose_has_its_types_in_the_librarys_order(number, dtype):
    x, device = torch.empty(1, dtype=dtype), simulator.new_device()
    with simulator.controlled(device=device), pytest.raises(RuntimeError, match=f"lacks <isclose {number}>"):
        native.load("simulator").is_close(x, x, None, None, 0.0, 0.0, 0)


@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_nvrtc_compiles_each_scheme(capability):
    runtime = native.load("cuda").runtime
    recipes = [
        runtime.recipes(name, 0, FLOAT, n, n, 0)[0] for name, n in [("inv", 3), ("det", 9), ("weigh", 20)]
    ]
    assert [recipe.scheme for recipe in recipes] == ["thread", "lockstep", "team"]
    for recipe in [*recipes, Comparison(torch.float16)]:
        assert runtime.compiler.compile(*recipe.sources(), capability).stack_bytes == 0


@pytest.mark.parametrize("name", native.cpu.signatures)
def test_the_check_on_first_use_passes_right_kernels(name):
    """On the emulator, whose methods and roundings differ from the CPU's as a GPU's do."""
    kernel, (op, request) = Kernel(name), native.load("emulator").kernels[name]
    letters = {dim for operand in kernel.inputs for dim in operand.dims}
    rectangles = [(7, 3)] if name.startswith("polar") else [(7, 3), (4, 9)]
    shapes = [(1, 1), (3, 3), (9, 9), *rectangles * ("m" in letters)]
    cases = itertools.product(range(1 << len(kernel.bits)), shapes)
    for (flags, (m, n)), dtype in zip(cases, itertools.cycle([*MATRIX_DTYPES, FLOAT, COMPLEX, DOUBLE])):
        for recipe in native.load("cuda").runtime.recipes(name, flags, dtype, m, n, 2 * ("k" in letters)):

            def trial(count, operands, flags=flags):
                results = op(request | flags, *operands[: len(kernel.inputs)])
                outputs = [y for y in operands[len(kernel.inputs) :] if y is not None]
                for y, result in zip(outputs, results, strict=False):
                    y.copy_(result)

            assert check.agrees(recipe, trial), recipe
