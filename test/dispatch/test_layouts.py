"""The drivers: every way that a batch can lie in memory, on every code path."""

import numpy as np
import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch.kernel import Kernel
from torch_linalg_ext._formulas.algebra import mm
from torch_linalg_ext.testing import assert_close

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "block of a larger matrix": lambda x: torch.nn.functional.pad(x, (1, 2, 1, 0))[..., 1:, 1:-2],
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "every other matrix": lambda x: x.repeat_interleave(2, -3)[..., ::2, :, :],
    "batch innermost": lambda x: x.movedim(-3, -1).contiguous().movedim(-1, -3),
    "batch dimensions exchanged": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "conjugate": lambda x: x.conj_physical().conj(),
    "negative conjugate": lambda x: torch._neg_view((-x).conj_physical().conj()),
}


def close_to_numpy(actual, expected):
    tolerance = 100 * torch.finfo(actual.dtype).eps
    assert_close(actual.cpu(), torch.from_numpy(expected), rtol=tolerance, atol=tolerance)


def dominant(*shape, dtype):
    return torch.randn(*shape, dtype=dtype) + 3 * shape[-1] * torch.eye(shape[-1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_product(backend, layout, dtype):
    for m, n, k in [
        (1, 1, 1),
        (2, 2, 2),
        (3, 3, 1),
        (3, 3, 3),
        (1, 5, 2),
        (4, 4, 4),
        (7, 3, 5),
        (6, 18, 17),
        (40, 2, 3),
    ]:
        A, B = torch.randn(2, 19, m, n, dtype=dtype), torch.randn(2, 19, n, k, dtype=dtype)
        product = mm(*(LAYOUTS[layout](x.to(backend.device)) for x in (A, B)))
        close_to_numpy(product, A.numpy() @ B.numpy())


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("columns", [31, 32, 33, 35, 64, 65, 1100])
def test_any_number_of_right_hand_sides(backend, columns, dtype):
    A, B = dominant(3, 3, 3, dtype=dtype), torch.randn(3, 3, columns, dtype=dtype)
    for layout in ("dense", "transposed"):
        X = linalg.solve(A.to(backend.device), LAYOUTS[layout](B.to(backend.device)))
        close_to_numpy(X, np.linalg.solve(A.numpy(), B.numpy()))


def test_broadcasting_in_more_dimensions_than_a_launch_holds(backend):
    A = dominant(2, 1, 3, 1, 2, 1, 2, 3, 3, dtype=torch.float64)
    B = torch.randn(1, 2, 1, 2, 1, 3, 1, 3, 40, dtype=torch.float64)
    X, info = linalg.solve_ex(A.to(backend.device), B.to(backend.device))
    close_to_numpy(X, np.linalg.solve(A.numpy(), B.numpy()))
    assert info.shape == A.shape[:-2] and not info.any()


def test_offsets_are_64_bit(backend):
    if backend.device == "cuda" and torch.cuda.mem_get_info()[0] < 9 * 2**30:
        pytest.skip("needs 9 GiB of free GPU memory")
    # Untouched pages of the host's memory cost nothing.
    storage = torch.empty(2**31 + 9, device=backend.device)
    A = storage.as_strided((2, 3, 3), (2**31, 3, 1))
    A.copy_(torch.stack([torch.eye(3), 2 * torch.eye(3)]))
    assert linalg.det(A).tolist() == [1, 8]
    assert linalg.det(storage.as_strided((2, 2), (2**31, 1))).item() == 0
    assert_close(linalg.svdvals(storage.as_strided((2, 1), (2**31, 1))).cpu(), torch.tensor([5**0.5]))


@pytest.mark.parametrize("name", ["solve", "inv", "det", "cholesky", "qr", "eigh", "svd", "pinv", "eig"])
@pytest.mark.parametrize("n", [3, 32])
def test_aten_does_no_arithmetic_and_no_copy_on_our_shapes(name, n):
    A = dominant(n, n, dtype=torch.complex64).mH.expand(50, n, n)
    arguments = (A, A[0]) if name == "solve" else (A,)
    with torch.profiler.profile(record_shapes=True) as profile:
        getattr(linalg, name)(*arguments)
    names = {
        event.name for event in profile.events() if event.input_shapes and len(event.input_shapes[0]) > 1
    }
    assert any(event.name.startswith("torch_linalg_ext.") for event in profile.events())
    assert not {name for name in names if "aten::linalg" in name or name in ("aten::copy_", "aten::clone")}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "name", ["inv", "det", "cholesky", "qr", "eigh", "svd", "pinv", "eig", "matrix_logh", "polar"]
)
def test_no_backward_uses_atens_product(name, create_graph):
    A = dominant(20, 4, 4, dtype=torch.float32).requires_grad_()
    outputs = getattr(linalg, name)(A)
    loss = sum(y.abs().sum() for y in (outputs if isinstance(outputs, tuple) else [outputs]))
    with torch.profiler.profile() as profile:
        torch.autograd.grad(loss, A, create_graph=create_graph)
    names = {event.name for event in profile.events()}
    assert any(name.startswith("torch_linalg_ext.") for name in names) and not names & {
        "aten::bmm",
        "aten::mm",
        "aten::matmul",
    }


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [
        ("solve", [(3, 3), (3,)]),
        ("solve", [(3, 3), (4, 1)]),
        ("inv", [(3, 4)]),
        ("inv", [(3,)]),
        ("eigh_backward", [(3, 3), (2,), (3, 3), (3,)]),
    ],
)
def test_the_private_op_refuses_operands_that_do_not_fit(kernel, shapes):
    with pytest.raises(RuntimeError, match="torch_linalg_ext"):
        Kernel(kernel)(0, *map(torch.ones, shapes))


def test_an_output_too_large_for_memory_raises_torchs_error():
    with pytest.raises(torch.OutOfMemoryError, match="could not allocate"):
        linalg.inv(torch.eye(3).expand(2**50, 3, 3))
