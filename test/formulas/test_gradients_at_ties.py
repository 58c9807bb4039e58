"""At a tie a gradient is right or NaN: in the kernels, in the formulas and on ATen, compiled and fused."""

import contextlib
import warnings

import pytest
import torch
from hand_built import (
    OPS,
    Problem,
    check_a_checkpoint,
    factors,
    inner,
    last_vector,
    of,
    plus_sum,
    projector,
    shares,
    with_values,
)
from torch.func import grad, vmap
from torch.testing import assert_close

from torch_linalg_ext import TieWarning, fuse, linalg, override
from torch_linalg_ext._dispatch import plan

pytestmark = pytest.mark.filterwarnings("ignore::torch_linalg_ext.TieWarning")

HERMITIAN = OPS[:3]
SINGLE = [of(torch.sqrt), of(torch.log), of(torch.exp), of(torch.rsqrt)]
TWO = of(torch.sqrt, torch.rsqrt)
GAPS = [0, 1, 3, 10, 30, 100, 300, 1000]  # in ulps
FLOAT, COMPLEX = torch.float32, torch.complex64


def on_aten(problem, loss):
    with plan.forced(plan.ATEN):
        return problem.gradients(linalg, loss)


def every_way(problem, loss, backend):
    """By the backward kernel, by the formula and, once, with no kernel of ours."""
    found = [problem.gradients(linalg, loss, backend.device, again) for again in (False, True)]
    return found if backend.emulated else [*found, on_aten(problem, loss)]


def errors_of(problem, loss, backend):
    return list(map(problem.judge(loss), every_way(problem, loss, backend)))


def assert_the_bar(problem, loss, backend, groups=1):
    judge = problem.judge(loss)
    theirs = judge(problem.gradients(torch.linalg, loss)).view(groups, -1)
    for gradients in every_way(problem, loss, backend):
        errors = judge(gradients)
        for ours, torchs in zip(map(shares, errors.view(groups, -1)), map(shares, theirs), strict=True):
            assert ours.right >= max(0.9, torchs.right) and ours.wrong < 0.01, (ours, torchs)
        assert errors.nanmedian() < 1000 * torch.finfo(FLOAT).eps


@pytest.mark.parametrize("dtype", [FLOAT, COMPLEX], ids=str)
@pytest.mark.parametrize("op", HERMITIAN)
def test_one_function_across_the_gaps(backend, op, dtype):
    count = 8 if backend.emulated else 101
    ulps = torch.tensor(GAPS).repeat_interleave(count)
    for loss in SINGLE[: 2 if dtype.is_complex else 4]:
        problem = with_values(op, [1, 1, 3], len(ulps), dtype, ulps=ulps)
        assert_the_bar(problem, loss, backend, len(GAPS))


@pytest.mark.parametrize("dtype", [FLOAT, torch.complex128], ids=str)
@pytest.mark.parametrize("op", HERMITIAN)
def test_one_function_on_other_clusters(backend, op, dtype):
    for values in ([1, 1], [1, 1, 1], [2, 2, 2, 2, 5], [1, 1, 1, 3, 3, 4, 4], [*[1] * 11, 3]):
        for rotated in (False, True):
            problem = with_values(op, values, 3 if backend.emulated else 21, dtype, rotated=rotated, rows=13)
            for loss in SINGLE[:2]:
                assert_the_bar(problem, loss, backend)


def test_one_function_of_a_large_ridge_covariance():
    problem = with_values("eigh", [*[0.5] * 100, *range(1, 37)], 2)
    assert problem.judge(SINGLE[1])(problem.gradients(linalg, SINGLE[1])).max() < 1e-3


@pytest.mark.parametrize("f", ["sqrt", "log"])
def test_by_hand_is_the_matrix_function(backend, f):
    problem = with_values("eigh", [1, 1, 3], 20)
    A = problem.operands[0].double().requires_grad_()
    (expected,) = torch.autograd.grad(getattr(linalg, f"matrix_{f}h")(A), A, problem.G[0].double())
    for (found,) in every_way(problem, of(getattr(torch, f)), backend):
        assert_close(found.double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("op", OPS)
def test_what_the_cotangents_determine_is_right(backend, op):
    losses = [last_vector, projector, plus_sum(last_vector, torch.square), plus_sum(projector, torch.log)]
    for values, rotated in (([1, 1, 3], False), ([1, 1, 3], True), ([2, 2, 2, 2, 5], True)):
        problem = with_values(op, values, 9, rotated=rotated)
        for loss in losses:
            assert all(errors.max() < 2e-3 for errors in errors_of(problem, loss, backend))


@pytest.mark.parametrize("op", OPS)
def test_a_projector_across_the_gaps(backend, op):
    problem = with_values(op, [1, 1, 3], 4 * len(GAPS), ulps=GAPS * 4)
    assert all(errors.max() < 1e-3 for errors in errors_of(problem, projector, backend))


@pytest.mark.parametrize("op", HERMITIAN)
def test_a_third_value_tells_a_function_from_a_sum(backend, op):
    likelihood = plus_sum(of(torch.reciprocal), torch.log)
    for errors in errors_of(with_values(op, [2, 2, 2, 5], 30), likelihood, backend):
        assert shares(errors).right > 0.9 and shares(errors).wrong < 0.01
    assert all(shares(x).wrong == 0 for x in errors_of(with_values(op, [2, 2, 5], 9), likelihood, backend))


@pytest.mark.parametrize("dtype", [FLOAT, COMPLEX], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_what_they_do_not_is_nan(backend, op, dtype):
    for values, rotated in (([1, 1, 3], False), ([1, 1, 3], True), ([2, 2, 2], True)):
        problem = with_values(op, values, 9 if backend.emulated else 201, dtype, rotated=rotated)
        for loss in [TWO, *SINGLE[:1] * (op == "eig")]:
            for errors in errors_of(problem, loss, backend):
                assert shares(errors).nan > 0.97 and shares(errors).wrong < 0.01


@pytest.mark.parametrize("op", HERMITIAN)
def test_a_function_that_cancels_at_the_tie(backend, op):
    problem = with_values(op, [1, 1, 3], 20 if backend.emulated else 300)
    assert all(shares(x).wrong < 0.01 for x in errors_of(problem, of(lambda L: L.sqrt() - 1), backend))
    problem = with_values(op, [2, 2, 5], 9, rotated=False)
    assert all(x.max() < 1e-3 for x in errors_of(problem, of(lambda L: L - 2), backend))


def test_eig_across_the_gaps(backend):
    """Its cotangents hold nothing of a function at a tie, so only the quotient can be right."""
    count = 4 if backend.emulated else 200
    gaps = [*GAPS, 3000]
    problem = with_values(
        "eig", [1, 1, 3], count * len(gaps), ulps=torch.tensor(gaps).repeat_interleave(count)
    )
    for loss in SINGLE[:3]:
        for errors in errors_of(problem, loss, backend):
            assert shares(errors).wrong < 0.01 and shares(errors[-count:]).right > 0.98


def test_no_rule_could_find_a_function_of_eig():
    """Two losses whose gradients differ give L and V the same cotangents."""
    L, V = (x.requires_grad_() for x in torch.linalg.eig(2 * torch.eye(2, dtype=torch.float64)))
    first, second = (
        torch.autograd.grad(inner(V * L @ V.inverse(), torch.tensor([[1, corner], [0, 3]])), (L, V))
        for corner in (0, 5)
    )
    assert_close(first, second, rtol=0, atol=0)


def test_the_logarithm_of_a_small_rotation_by_eig(backend):
    K = torch.randn(9, 3, 3, dtype=torch.float64) * 1e-5
    problem = with_values("eig", [1, 1, 1], 9)._replace(operands=(torch.matrix_exp(K - K.mT).float(),))
    for (found,) in every_way(problem, SINGLE[1], backend):
        assert_close(found, problem.G[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("diagonal", [[1, 1, 1], [4, 4, 4], [1, 1, 3], [2, 2, 5]])
def test_plain_cotangents_at_a_diagonal_matrix(backend, op, diagonal):
    """Their coincidences can make a function look like a projector."""
    problem = with_values(op, diagonal, 10, rotated=False)
    plain = torch.cat([torch.eye(9).view(9, 3, 3), torch.ones(1, 3, 3)])
    plain[:9, 0, 0] += 0.5  # so that no loss is of one vector, and no gradient zero
    for loss in SINGLE[:3]:
        for errors in errors_of(problem._replace(G=plain[None]), loss, backend):
            assert not (errors > 0.01).any()


@pytest.mark.parametrize("op", OPS)
def test_where_no_derivative_exists_the_gradient_is_moderate(backend, op):
    def one_vector(U, L, W, G):
        return inner(U[..., :1] @ U[..., :1].mH, G[0])

    def one_value(U, L, W, G):
        return last_vector(U, L, W, G) + L[..., 0].real

    def planarity(U, L, W, G):
        return last_vector(U, L, W, G) + (L[..., 1] - L[..., 0]) / L[..., 2]

    for rotated in (False, True):
        problem = with_values(op, [2, 2, 5], 9 if backend.emulated else 100, rotated=rotated)
        for loss in [one_vector, one_value, plus_sum(one_vector, torch.square), *[planarity] * (op != "eig")]:
            assert all(found[0].abs().max() < 1000 for found in every_way(problem, loss, backend))


@pytest.mark.parametrize("op", ["eigh", "svd"])
@pytest.mark.parametrize("n", [4, 9, 32])
def test_dead_features(backend, op, n):
    count = 3 if backend.emulated else 20
    X = torch.randn(count, 2 * n, n)
    X[..., [1, n // 2]] = 0
    problem = with_values(op, [1] * n, count)._replace(operands=(X.mT @ X / (2 * n),))

    def gram(f):
        return lambda U, L, W, G: inner(W.mH * f(L).unsqueeze(-2) @ W, G[0])

    for errors in errors_of(problem, gram(lambda L: (L * (L if op == "svd" else 1) + 0.5).rsqrt()), backend):
        assert errors.max() < 1e-3
    assert not any((errors > 0.01).any() for errors in errors_of(problem, of(torch.tanh), backend))


@pytest.mark.parametrize("dtype", [FLOAT, COMPLEX], ids=str)
def test_an_odd_function_of_a_deficient_matrix(backend, dtype):
    for values, rows in (([0, 1, 2], 5), ([0, 0, 2], 3), ([0, 0, 2], 5)):
        for rotated in (False, True):
            problem = with_values("svd", values, 20, dtype, rotated=rotated, rows=rows)
            wide = problem._replace(operands=(problem.operands[0].mT,), G=problem.G.mT)
            for each in (problem, wide):
                for errors in errors_of(each, of(torch.tanh), backend):
                    assert not (errors > 0.01).any() and (shares(errors).right > 0.5 or not rotated)


def test_a_leading_pair_and_the_nuclear_norm_of_a_deficient_matrix(backend):
    problem = with_values("svd", [0, 1, 2], 3, rotated=False, rows=5)
    for (found,) in every_way(problem, plus_sum(last_vector, lambda S: S), backend):
        assert found.isfinite().all()


@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_a_real_gap_between_vectors_that_do_not_turn(backend, op):
    """Their block of the cotangent is blank, as a vanishing function's is, while their values pull apart."""
    problem = with_values(op, [1, 2, 10_000], 9)
    fixed = factors(torch.linalg, op, *(x.double() for x in problem.operands))[2][..., -1:, :].mH

    def loss(U, L, W, G):
        return (W[..., :2, :] @ fixed.to(W) * W[..., :2, :1]).sum((-2, -1)) + L[..., 0] - 2 * L[..., 1]

    assert all(errors.max() < 0.01 for errors in errors_of(problem, loss, backend))


def test_whitening_a_deficient_covariance(backend):
    """Its values are tied, yet the function tells them apart."""
    problem, loss = with_values("eigh", [0, 0, 0, 1, 2], 20), of(lambda L: (L + 1e-4).rsqrt())
    judge = problem.judge(loss, step=1e-8)
    assert all(judge(found).max() < 0.01 for found in every_way(problem, loss, backend))


def covariance(X):
    return X.mT @ X / X.shape[-2]


@pytest.mark.parametrize("dtype", [FLOAT, torch.float64], ids=str)
@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_whitening_fewer_samples_than_features(backend, op, dtype):
    """The samples have no part in the null space, so its block of the cotangent is rounding."""
    X, G = torch.randn(2, 3 if backend.emulated else 20, 3, 8, dtype=dtype)
    problem = Problem(op, (covariance(X),), X.mT @ G)
    for eps in (1e-2, 1e-4):
        wide = X.double().requires_grad_()
        root = linalg.matrix_powh(covariance(wide) + eps * torch.eye(8, dtype=torch.float64), -0.5)
        (expected,) = torch.autograd.grad(root, wide, X.double().mT @ G.double())

        def loss(U, L, W, G, eps=eps):
            return inner(U * (L + eps).rsqrt().unsqueeze(-2) @ U.mT, G)

        for (found,) in every_way(problem, loss, backend):
            found = (X @ (found + found.mT) / 3).double()
            assert ((found - expected).norm(dim=(1, 2)) < 0.01 * expected.norm(dim=(1, 2))).all()


def test_a_function_that_is_steep_on_a_null_space():
    problem = Problem("eigh", (covariance(torch.randn(200, 3, 8).double()),), torch.randn(1, 200, 8, 8))
    loss = of(lambda L: (L + 0.01).sqrt())
    judge = problem.judge(loss, step=1e-7)
    for errors in judge(problem.gradients(linalg, loss)), judge(on_aten(problem, loss)):
        assert shares(errors).right > 0.99 and shares(errors).wrong == 0


def test_a_function_assembled_by_16_bit_products():
    problem = with_values("eigh", [1, 1, 3], 300)

    def lossy(U, L, W, G):
        return inner((U * L.sqrt().unsqueeze(-2)).half().float() @ W, G[0])

    errors = problem.judge(SINGLE[0])(problem.gradients(linalg, lossy))
    assert shares(errors).right > 0.9 and not (errors > 0.1).any()


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_the_rule_has_no_scale(backend, op, scale):
    problem = with_values(op, [1, 1, 3], 9)
    scaled = problem._replace(operands=(problem.operands[0] * scale,))
    judge = problem.judge(SINGLE[0])
    assert all(judge([g * scale**0.5]).max() < 1e-3 for (g,) in every_way(scaled, SINGLE[0], backend))


@pytest.mark.parametrize("op", OPS)
def test_a_tie_spoils_and_changes_no_other_matrix(backend, op):
    apart = with_values(op, [1, 1, 3], 19, ulps=torch.logspace(2, 7, 19))
    mixed = apart._replace(operands=tuple(x.clone() for x in apart.operands))
    for x in mixed.operands:
        x[::3] = torch.eye(3)
    others = torch.arange(19) % 3 > 0
    for before, after in zip(every_way(apart, TWO, backend), every_way(mixed, TWO, backend), strict=True):
        assert_close(after[0][others], before[0][others], rtol=0, atol=0, equal_nan=True)
        assert after[0][::3].isnan().all() and after[0][-2].isfinite().all()


@pytest.mark.parametrize("op", OPS)
def test_the_warning_comes_with_the_nan(backend, op):
    problem = with_values(op, [1, 1, 3], 3)
    for again, context in ((False, None), (True, None), (False, plan.ATEN)):
        with plan.forced(context) if context else contextlib.nullcontext(), warnings.catch_warnings():
            warnings.simplefilter("error")
            problem.gradients(
                linalg, plus_sum(projector, torch.log) if op == "eig" else SINGLE[0], "cpu", again
            )
            with pytest.raises(TieWarning, match=f"linalg.{op}: .*apply_spectral"):
                problem.gradients(linalg, TWO, "cpu", again)


def compiled(loss):
    return torch.compile(loss, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("translate", [compiled, lambda f: fuse(f, strict=True), vmap, None])
@pytest.mark.parametrize("op", OPS)
def test_under_compilers_and_transforms(op, translate):
    tied, diagonal = (with_values(op, [1, 1, 3], 9, rotated=rotated) for rotated in (True, False))
    operands = [torch.cat(pair) for pair in zip(tied.operands, diagonal.operands, strict=True)]
    problem = tied._replace(operands=operands, G=torch.randn(2, 18, 3, 3))
    for loss in (SINGLE[1], TWO):

        def item(G, *operands, loss=loss):
            return loss(*factors(linalg, op, *operands), G.unbind(-3))

        G, leaves = problem.G.transpose(0, 1), [x.clone().requires_grad_() for x in operands]
        if translate:
            gradients = torch.autograd.grad(translate(item)(G, *leaves).sum(), leaves)
        else:
            gradients = vmap(grad(item, tuple(range(1, len(leaves) + 1))))(G, *operands)
        errors = problem.judge(loss)(gradients)
        assert errors.isnan().all() if loss is TWO or op == "eig" else errors.max() < 1e-3


@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_unedited_code_has_our_gradient_and_torchs_error(op):
    problem, loss = with_values(op, [1, 1, 3], 500, rotated=False), SINGLE[1]
    A, broken = problem.operands[0].requires_grad_(), torch.full((500, 3, 3), torch.nan, requires_grad=True)

    def decomposed(A):
        return factors(torch.linalg, op, A)

    with pytest.raises(torch.linalg.LinAlgError) as theirs:
        decomposed(broken)
    for function in (decomposed, vmap(decomposed)):
        with override():
            gradients = torch.autograd.grad(loss(*function(A), problem.G).sum(), A)
            with pytest.raises(torch.linalg.LinAlgError) as ours:
                function(broken)
        assert str(ours.value) == str(theirs.value)
        assert problem.judge(loss)(gradients).max() < 1e-3


@pytest.mark.parametrize("op", OPS)
def test_values_are_parted_only_for_a_backward_pass(backend, op):
    exact = torch.tensor([0.0, 0, 1, 1, 1, 5] if op == "svd" else [-2.0, -2, 0, 0, 1, 1, 1, 5])
    A, ulp = exact.diag().to(backend.device), torch.finfo(FLOAT).eps
    for context in (contextlib.nullcontext(), plan.forced(plan.ATEN)):
        with context:
            assert factors(linalg, op, A)[1].real.cpu().equal(exact)
            parted = factors(linalg, op, A.clone().requires_grad_())[1].real.detach().cpu()
        assert_close(parted, exact, rtol=4 * ulp if op == "eig" else ulp / 2, atol=0)
        assert (parted == 1).sum() == 1 and (parted.diff() >= 0).all()
    values = {"eigh": linalg.eigvalsh, "svd": linalg.svdvals, "eig": linalg.eigvals}
    assert op not in values or values[op](A.requires_grad_()).real.sort().values.cpu().equal(exact)


@pytest.mark.parametrize("op", OPS)
def test_factors_that_leave_a_reentrant_checkpoint(op):
    check_a_checkpoint(op, lambda f: f)


@pytest.mark.parametrize("translate", [compiled, vmap])
def test_transformed_code_in_a_reentrant_checkpoint(translate):
    check_a_checkpoint("eigh", translate)


def test_another_function_gets_equal_values():
    """Its backward may compare them."""

    class Values(torch.autograd.Function):
        @staticmethod
        def forward(ctx, A):
            return linalg.eigh(A).eigenvalues

    assert (Values.apply(torch.eye(3, requires_grad=True)) == 1).all()


@pytest.mark.parametrize("op", OPS)
def test_values_alone_beside_a_cotangent_of_zeros(backend, op):
    """As at the edge of a compiled graph that returns the vectors too."""
    for values in ([1, 1, 3], [1, 1, 1])[: 1 if op == "eig" else 2]:
        problem = with_values(op, values, 40)
        for f in (torch.log, lambda L: (L - 1).square()):
            loss = plus_sum(lambda U, L, W, G: inner(U, 0 * G[0]), f)
            expected = problem.gradients(linalg, plus_sum(lambda *_: 0, f), backend.device)
            for found in every_way(problem, loss, backend):
                assert_close(found, expected, rtol=1e-3, atol=1e-4)
