"""A plain call that is repeated gives what a first call gives, whatever has changed in between."""

import contextlib
import gc
import math
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from ops.harness import MATRIX_OPS, as_tuple, matrices_for
from routing import enabled
from torch.testing import assert_close

from torch_linalg_ext import linalg, override
from torch_linalg_ext._dispatch import direct


def outcome(function, arguments, options, with_gradients):
    leaves = [
        x.clone().requires_grad_(with_gradients and x.dtype.is_floating_point | x.dtype.is_complex)
        if isinstance(x, torch.Tensor)
        else x
        for x in arguments
    ]
    try:
        outputs = as_tuple(function(*leaves, **options))
    except RuntimeError as error:
        return type(error), str(error)
    moving = [y for y in outputs if y.requires_grad]
    wanted = [x for x in leaves if getattr(x, "requires_grad", False)]
    gradients = (
        torch.autograd.grad(moving, wanted, [y.detach() for y in moving], allow_unused=True) if moving else ()
    )
    return [(y.stride(), y.requires_grad, y._is_view()) for y in outputs], [*outputs, *gradients]


def assert_repeats_are_right(function, op, cases):
    for count, n, dtype, with_gradients in cases:
        clean = [matrices_for(op, 3, n, n, dtype=dtype)[count] for _ in range(3)]
        operands = [op.traits.arguments(A) for A in clean]
        for value in (0, math.nan):
            first, *rest = operands[1]
            operands.append((first * value, *rest))
        for arguments in [*operands, operands[0]]:
            actual = outcome(function, arguments, op.traits.options, with_gradients)
            with direct.looking_on():
                expected = outcome(function, arguments, op.traits.options, with_gradients)
            assert actual[0] == expected[0], (op.name, count, dtype, with_gradients)
            if isinstance(expected[1], str):
                assert actual[1] == expected[1]
            else:
                assert_close(
                    actual[1],
                    expected[1],
                    rtol=0,
                    atol=0,
                    equal_nan=True,
                    msg=lambda text: f"{op.name}: {text}",
                )


CASES = [
    (0, 3, torch.float32, False),
    (0, 3, torch.float32, True),
    (slice(None), 4, torch.complex128, False),
    (slice(None), 4, torch.float64, True),
]
pytestmark = pytest.mark.filterwarnings("ignore::torch_linalg_ext.TieWarning")


@pytest.mark.parametrize("op", MATRIX_OPS, ids=lambda op: op.name)
def test_a_repeat_has_the_bits_strides_and_errors_of_a_first_call(op):
    assert_repeats_are_right(op.op, op, [case for case in CASES if case[2] in op.dtypes])


def torchs(op):
    name = op.name.removeprefix("linalg.")
    return getattr(torch if name in ("cholesky_solve", "cholesky_inverse") else torch.linalg, name, None)


@pytest.mark.parametrize("routing", [enabled, override])
def test_so_has_a_routed_one(routing):
    with routing():
        for op in filter(torchs, MATRIX_OPS):
            assert_repeats_are_right(torchs(op), op, CASES)


@pytest.mark.parametrize("op", list(filter(torchs, MATRIX_OPS)), ids=lambda op: op.name)
def test_a_repeat_that_goes_to_aten_has_its_values_and_failures(op):
    for value in (1, 1, 0, math.nan):
        first, *rest = op.traits.arguments(matrices_for(op, 1, 48, 48, dtype=torch.float64)[0])
        actual = outcome(op.op, (first * value, *rest), op.traits.options, False)[1]
        with direct.looking_on():
            expected = outcome(op.op, (first * value, *rest), op.traits.options, False)[1]
        assert (
            actual == expected
            if isinstance(expected, str)
            else not assert_close(actual, expected, equal_nan=True)
        )


def frames_of(function):
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", ["cholesky", "inv", "eigh", "svdvals", "qr", "lu", "cond", "det"])
def test_a_repeat_runs_no_check_and_no_plan_in_python(name, requires_grad):
    A = (torch.eye(7) + 0.01 * torch.randn(13, 7, 7)).requires_grad_(requires_grad)
    getattr(linalg, name)(A)
    assert not {"check_square", "check_matrix", "planned"} & set(frames_of(lambda: getattr(linalg, name)(A)))


def test_a_tensor_that_was_given_twice_may_be_two():
    A, B = (torch.randn(11, 5, 5, dtype=torch.float64) for _ in range(2))
    for leaves in (False, True):
        A, B = A.requires_grad_(leaves), B.requires_grad_(leaves)
        linalg.solve(A, A), linalg.matmul(A, A)
        assert_close(
            linalg.solve(A, B).detach().numpy(), np.linalg.solve(A.detach().numpy(), B.detach().numpy())
        )
        assert_close(linalg.matmul(A, B).detach().numpy(), A.detach().numpy() @ B.detach().numpy())


def test_views_with_the_same_shape_are_told_apart():
    A = torch.randn(5, 3, 3, dtype=torch.complex128)
    for view in [
        A,
        A.conj(),
        A.mT,
        A.mH,
        torch._neg_view(A),
        A.conj().imag,
        A.imag,
        A[:1].expand(5, 3, 3),
    ] * 2:
        assert_close(linalg.inv(view).numpy(), np.linalg.inv(view.resolve_conj().resolve_neg().numpy()))


def test_options_that_compare_equal_are_told_apart():
    A = torch.eye(2)
    linalg.cholesky(A, upper=True), linalg.matrix_power(A, 2)
    with pytest.raises(TypeError, match="upper must be bool"):
        linalg.cholesky(A, upper=1)
    with pytest.raises(TypeError, match="n must be int"):
        linalg.matrix_power(A, 2.0)


def test_tolerances_that_are_tensors_are_read_again():
    A, tolerance = torch.diag(torch.tensor([3.0, 2, 1])), torch.tensor(0.5)
    ranks = [int(linalg.matrix_rank(A, atol=tolerance.add_(step))) for step in (0, 0, 1, 1)]
    assert ranks == [3, 3, 2, 1]


def test_the_state_of_the_thread_is_read_again():
    A = torch.randn(6, 3, 3, requires_grad=True)
    for _ in range(2):
        assert linalg.inv(A).requires_grad and linalg.matmul(A, A.mT).dtype == torch.float32
        with torch.no_grad():
            assert not linalg.inv(A).requires_grad and linalg.matmul(A, A.mT).dtype == torch.float32
            with torch.autocast("cpu"):
                assert linalg.matmul(A, A.mT).dtype == torch.bfloat16
        with torch.inference_mode():
            assert linalg.inv(A).is_inference()
        with torch.autograd.forward_ad.dual_level():
            dual = linalg.inv(torch.autograd.forward_ad.make_dual(A, A))
            assert_close(
                torch.autograd.forward_ad.unpack_dual(dual).tangent, -linalg.inv(A), rtol=1e-3, atol=1e-3
            )


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "op", [op for op in MATRIX_OPS if not op.name.endswith("_ex")], ids=lambda op: op.name
)
def test_no_tensor_is_kept(op, requires_grad):
    kept = []
    for _ in range(2):
        first, *rest = op.traits.arguments(matrices_for(op, 17, 2, 2, dtype=torch.float32))
        first = first.clone().requires_grad_(requires_grad)
        tensors = (first, *as_tuple(op.op(first, *rest, **op.traits.options)))
        kept += [weakref.ref(x.untyped_storage()) for x in tensors]
    del first, tensors
    if any(x() is not None for x in kept):
        gc.collect()
    assert all(x() is None for x in kept)


def test_a_profile_shows_the_kernels_of_a_repeat():
    A = torch.randn(4, 3, 3)
    linalg.inv(A)
    with torch.profiler.profile() as profile:
        linalg.inv(A)
    assert [event.name for event in profile.events()].count("torch_linalg_ext.inv") == 1


def test_threads_share_what_is_remembered():
    wrong = []

    def work(seed):
        generator = torch.Generator().manual_seed(seed)
        for count in [*range(1, 400)] * 2:
            A = torch.randn(count, 2, 2, dtype=torch.float64, generator=generator)
            if not np.allclose(linalg.det(A).numpy(), np.linalg.det(A.numpy())):
                wrong.append(count)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.bfloat16, torch.int64], ids=str
)
@pytest.mark.parametrize(
    "shape", [(1, 3, 3, 3), (64, 4, 2, 1), (2, 40, 50, 60), (0, 3, 3, 3), (2, 3, 0, 3)], ids=str
)
def test_the_librarys_own_bmm_gives_torchs_product(shape, dtype):
    count, m, n, k = shape
    A, B = (torch.randint(-4, 5, size).to(dtype) for size in ((count, m, n), (count, k, n)))
    A = A * 1j if dtype.is_complex else A
    expected = torch.bmm(A.conj(), B.mT)
    with enabled():
        assert_close(torch.bmm(A.conj(), B.mT), expected, rtol=0, atol=0, check_stride=True)
        frames = frames_of(lambda: torch.bmm(A, B.mT.clone(memory_format=torch.contiguous_format)))
    assert (frames == ["<lambda>"]) or dtype in (torch.complex64, torch.int64)


@pytest.mark.parametrize("other", [torch.ones(3, 3), torch.ones(2, 4, 3), torch.ones(2, 3, 3).double()])
def test_the_librarys_own_bmm_raises_torchs_error(other):
    with pytest.raises(RuntimeError) as expected:
        torch.bmm(torch.ones(2, 3, 3), other)
    with enabled(), pytest.raises(RuntimeError) as actual:
        torch.bmm(torch.ones(2, 3, 3), other)
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))


@pytest.mark.parametrize(
    "function",
    [
        lambda A, B: linalg.cholesky(A, upper=True),
        lambda A, B: linalg.solve_triangular(A, B.mT, upper=False, left=False),
        lambda A, B: linalg.solve(A, B[..., 0]),
        lambda A, B: linalg.solve(A, B.repeat(4, 1, 1, 1)),
    ],
    ids=["upper", "right", "vectors", "broadcast"],
)
def test_a_repeat_that_goes_to_aten_has_the_bits_and_strides_of_the_first_call(function):
    A, B = torch.eye(71) + 0.01 * torch.randn(2, 71, 71), torch.randn(2, 71, 3)
    with direct.looking_on():
        expected = function(A, B)
    for _ in range(2):
        assert_close(function(A, B), expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_in_the_librarys_own_bmm_is_no_other_error():
    A = torch.ones(2, 3, 3, dtype=torch.complex64)

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_first":
            sys.setprofile(None)
            raise KeyboardInterrupt

    with enabled(), pytest.raises(KeyboardInterrupt) as caught:
        sys.setprofile(interrupt)
        torch.bmm(A, A)
        time.sleep(1)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("routed", [False, True])
def test_a_repeated_solve_of_vectors_is_replayed_and_still_fails(routed, requires_grad):
    solve = torch.linalg.solve if routed else linalg.solve
    with enabled() if routed else contextlib.nullcontext():
        for _ in range(3):
            A = (torch.eye(3) + 0.1 * torch.randn(19, 3, 3)).double().requires_grad_(requires_grad)
            B = torch.randn(19, 3, dtype=torch.float64)
            X = solve(A, B)
            assert_close(
                X.detach().numpy(), np.linalg.solve(A.detach().numpy(), B.numpy()[..., None])[..., 0]
            )
            assert X.requires_grad == requires_grad
        assert "check_square" not in frames_of(lambda: solve(A, B))
        with torch.no_grad():
            assert not any(solve(A, B).requires_grad for _ in range(2))
        with pytest.raises(torch.linalg.LinAlgError, match="singular"):
            solve(A * 0, B)
