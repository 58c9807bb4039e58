"""At a tie a gradient is right or NaN: in the kernels, in the formulas and on ATen, compiled and fused."""

import contextlib
import itertools
import warnings

import pytest
import torch
from hand_built import (
    OPS,
    Problem,
    check_a_checkpoint,
    factors,
    hencky,
    inner,
    last_vector,
    of,
    plus_sum,
    projector,
    reentrant,
    shares,
    with_values,
)
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

from torch_linalg_ext import TieWarning, fuse, linalg, override
from torch_linalg_ext._dispatch import plan

pytestmark = pytest.mark.filterwarnings("ignore::torch_linalg_ext.TieWarning")

HERMITIAN, UNTAPPED = OPS[:3], "untapped eig"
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
@pytest.mark.parametrize("op", OPS)
def test_one_function_across_the_gaps(backend, op, dtype):
    count = 8 if backend.emulated else 101
    ulps = torch.tensor(GAPS).repeat_interleave(count)
    for loss in SINGLE[: 2 if dtype.is_complex else 4]:
        problem = with_values(op, [1, 1, 3], len(ulps), dtype, ulps=ulps)
        assert_the_bar(problem, loss, backend, 1 if op == "eig" and backend.emulated else len(GAPS))


@pytest.mark.parametrize("dtype", [FLOAT, torch.complex128], ids=str)
@pytest.mark.parametrize("op", OPS)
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


@pytest.mark.parametrize("main", [SINGLE[0], projector], ids=["function", "projector"])
@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_a_weak_term_on_the_vectors_counts_where_the_gap_resolves_it(backend, op, main):
    def loss(U, L, W, G):
        return main(U, L, W, G) + 3e-6 * inner(U.square(), G[1])

    problem = with_values(op, [1, 1, 3], 40 if backend.emulated else 400, ulps=1500)
    judge = problem.judge(loss, step=1e-9)
    for gradients in every_way(problem, loss, backend):
        assert shares(judge(gradients)).right >= 0.95


@pytest.mark.parametrize("op", HERMITIAN)
def test_a_third_value_tells_a_function_from_a_sum(backend, op):
    likelihood = plus_sum(of(torch.reciprocal), torch.log)
    for errors in errors_of(with_values(op, [2, 2, 2, 5], 30), likelihood, backend):
        assert shares(errors).right > 0.9 and shares(errors).wrong < 0.01
    assert all(shares(x).wrong == 0 for x in errors_of(with_values(op, [2, 2], 9), likelihood, backend))


@pytest.mark.parametrize("dtype", [FLOAT, COMPLEX], ids=str)
@pytest.mark.parametrize("op", HERMITIAN)
def test_so_does_a_value_outside_the_cluster(backend, op, dtype):
    ulps = GAPS * (2 if backend.emulated else 40)
    for values in ([2, 2, 5], [2, 2, 1, 1, 4])[: 1 if backend.emulated else 2]:
        problem = with_values(op, values, len(ulps), dtype, ulps=ulps)
        for loss in (hencky, plus_sum(of(torch.reciprocal), torch.log)):
            for found in map(shares, errors_of(problem, loss, backend)):
                assert found.right > 0.9 and found.wrong < 0.01


def cotangents_and_gradient(op, loss, A, G):
    """The cotangents of our decomposition's outputs, and the true gradient."""
    outputs = [y.detach().requires_grad_() for y in getattr(linalg, op)(A)]
    L, V = outputs
    cotangents = torch.autograd.grad(loss(V, L, V.inverse() if op == "eig" else V.mH, G).sum(), outputs)
    apart = (A.double() + torch.tensor([0, 1e-7]).diag()).requires_grad_()
    return cotangents, torch.autograd.grad(loss(*factors(torch.linalg, op, apart), G).sum(), apart)[0]


def test_no_rule_could_find_two_functions_nor_a_sum_in_two_dimensions():
    """Losses whose gradients differ give L and V the same cotangents."""
    G = torch.tensor([[[1.0, 1], [1, 4]], [[0, 0], [0, 1]]])
    shear = torch.tensor([[0.0, 1], [1, 0]])
    with_a_sum = plus_sum(of(lambda L: L**0.25), lambda L: L.log() / 4)
    cotangents, gradient = cotangents_and_gradient("eigh", TWO, torch.eye(2), G)
    for loss, other in ((TWO, G + torch.stack([-shear, shear])), (with_a_sum, G.sum(0, keepdim=True))):
        found = cotangents_and_gradient("eigh", loss, torch.eye(2), other)
        assert_close(found[0], cotangents, rtol=0, atol=0)
        assert (found[1] - gradient).abs().max() > 0.2


@pytest.mark.parametrize("dtype", [FLOAT, COMPLEX], ids=str)
@pytest.mark.parametrize("op", [*OPS, UNTAPPED])
def test_what_they_do_not_is_nan(backend, op, dtype):
    for values, rotated in (([1, 1, 3], False), ([1, 1, 3], True), ([2, 2, 2], True)):
        problem = with_values(op, values, 9 if backend.emulated else 201, dtype, rotated=rotated)
        for loss in [TWO, *SINGLE[:1] * (op == UNTAPPED)]:
            for errors in errors_of(problem, loss, backend):
                assert shares(errors).nan > 0.97 and shares(errors).wrong < 0.01


@pytest.mark.parametrize("op", HERMITIAN)
def test_a_function_that_cancels_at_the_tie(backend, op):
    problem = with_values(op, [1, 1, 3], 20 if backend.emulated else 300)
    assert all(shares(x).wrong < 0.01 for x in errors_of(problem, of(lambda L: L.sqrt() - 1), backend))
    problem = with_values(op, [2, 2, 5], 9, rotated=False)
    assert all(x.max() < 1e-3 for x in errors_of(problem, of(lambda L: L - 2), backend))


def test_an_untapped_eig_across_the_gaps(backend):
    """Its cotangents hold nothing of a function at a tie, so only the quotient can be right."""
    count = 4 if backend.emulated else 200
    gaps = [*GAPS, 3000]
    problem = with_values(
        UNTAPPED, [1, 1, 3], count * len(gaps), ulps=torch.tensor(gaps).repeat_interleave(count)
    )
    for loss in SINGLE[:3]:
        for errors in errors_of(problem, loss, backend):
            assert shares(errors).wrong < 0.01 and not (errors > 0.1).any()
            assert shares(errors[-count:]).right > 0.98
            assert loss is not SINGLE[1] or backend.emulated or shares(errors.view(-1, count)[5]).right > 0.55


@pytest.mark.parametrize("ulps", GAPS[:5])
def test_no_rule_could_find_a_function_of_an_untapped_eig(ulps):
    """The loss's own products round its cotangent's corner away. Among the losses that give L and V the same
    bits, no one answer is within 1% of half of the gradients."""
    A = torch.tensor([1, 1 + ulps * torch.finfo(FLOAT).eps]).diag().repeat(1000, 1, 1)
    G = torch.zeros(1, 1000, 2, 2)
    G[..., 0, 1] = torch.linspace(1, 1.99, 1000)
    (gL, gV), gradient = cotangents_and_gradient("eig", SINGLE[0], A, G)
    seen, corners = torch.cat([gL, gV.flatten(1)], 1), gradient[:, 0, 1]
    is_alike = (seen == seen.unsqueeze(1)).all(-1)
    is_served = is_alike & (corners >= corners.unsqueeze(1)) & (corners < 1.0203 * corners.unsqueeze(1))
    best = (is_alike * is_served.sum(1)).amax(1) / is_alike.sum(1)
    assert 0 < best.mean() < 0.5


def test_the_logarithm_of_a_small_rotation_by_eig(backend):
    K = torch.randn(9, 3, 3, dtype=torch.float64) * 1e-5
    problem = with_values("eig", [1, 1, 1], 9)._replace(operands=(torch.matrix_exp(K - K.mT).float(),))
    for (found,) in every_way(problem, SINGLE[1], backend):
        assert_close(found, problem.G[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("op", [*OPS, UNTAPPED])
@pytest.mark.parametrize("diagonal", [[1, 1, 1], [4, 4, 4], [1, 1, 3], [2, 2, 5]])
def test_plain_cotangents_at_a_diagonal_matrix(backend, op, diagonal):
    """Their coincidences could make a function look like a projector."""
    problem = with_values(op, diagonal, 10, rotated=False)
    plain = torch.cat([torch.eye(9).view(9, 3, 3), torch.ones(1, 3, 3)])
    plain[:9, 0, 0] += 0.5  # so that no loss is of one vector, and no gradient zero
    for loss in SINGLE[:3]:
        for errors in errors_of(problem._replace(G=plain[None]), loss, backend):
            assert not (errors > 0.01).any()
            assert errors.isnan().sum() <= {"eig": 1, UNTAPPED: len(errors)}.get(op, 0)


@pytest.mark.parametrize("dtype", [FLOAT, torch.float64], ids=str)
@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_the_jacobian_at_rest(op, dtype):
    def root(A):
        U, L, W = factors(linalg, op, A)
        return U * L.sqrt() @ W

    A = 4 * torch.eye(3, dtype=dtype)
    units = torch.eye(9, dtype=dtype).view(3, 3, 3, 3)
    symmetric = (units + units.mT) / 2
    expected = symmetric / 4 + (units - symmetric) / 2 * (op == "svd")
    assert_close(jacrev(root)(A), expected, rtol=0, atol=1e-3)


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


@pytest.mark.parametrize("dtype", [FLOAT, torch.complex128], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_plain_cotangents_at_exact_zeros(backend, op, dtype):
    """A function that vanishes there gives the vectors no cotangent."""
    shapes = [([0, 0], 2), ([0, 0, 2], 3), ([0, 0, 0, 0, 1, 2], 6)]
    for values, rows in shapes + [([0, 1], 3), ([0, 1], 2), ([0, 0], 4)] * (op == "svd"):
        n = len(values)
        units = torch.eye(rows * n, dtype=dtype).view(-1, rows, n)[:: 1 if n < 6 else 5]
        plain = torch.cat([units, units + torch.eye(rows, n), torch.ones(1, rows, n)])
        plain = torch.cat([plain, 1j * plain]) if dtype.is_complex else plain
        problem = with_values(op, values, len(plain), dtype, rotated=False, rows=rows)._replace(G=plain[None])
        wide = problem._replace(operands=[x.mT for x in problem.operands], G=problem.G.mT)
        for each in [problem, wide][: 1 + (rows > n)]:
            for f in [torch.tanh, torch.exp][: 1 if op == "svd" else 2]:
                judge = each.judge(of(f), floor=0.5)
                assert not any((judge(found) > 0.01).any() for found in every_way(each, of(f), backend))


@pytest.mark.filterwarnings("error::torch_linalg_ext.TieWarning")
@pytest.mark.parametrize("op", ["eigh", "generalized_eigh", "eig"])
def test_the_explained_variance_beside_exact_zeros(backend, op):
    def loss(U, L, W, G):
        return last_vector(U, L, W, G) + (L[..., -1] / L.sum(-1)).real

    for values in ([0, 0, 2], [0, 0, 0, 0, 1, 2]):
        problem = with_values(op, values, 5, rotated=False)
        assert all(errors.max() < 1e-3 for errors in errors_of(problem, loss, backend))


@pytest.mark.parametrize("dtype", [FLOAT, torch.complex128], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_stirred_vectors_are_still_a_decomposition(backend, op, dtype):
    ulp = torch.finfo(dtype).eps
    shapes = [(3, 3), (9, 9)] + [(4, 2), (3, 7)] * (op == "svd")
    ways = [linalg.svd, lambda A: linalg.svd(A, False)] if op == "svd" else [getattr(linalg, op)]
    for (m, n), decompose, aten in itertools.product(shapes, ways, [False, True]):
        A = torch.randn(4, m, n, dtype=dtype)
        A = A + A.mH if m == n else A
        A[0], A[1, 1:], A[1, :, 1:], A[2] = 0, 0, 0, torch.eye(m, n)
        A, others = A.to(backend.device), [torch.eye(n, dtype=dtype, device=backend.device)]
        others = others * (op == "generalized_eigh")
        with plan.forced(plan.ATEN) if aten else contextlib.nullcontext():
            plain, stirred = (decompose(A.clone().requires_grad_(x), *others) for x in (False, True))
        for x, y in zip(plain, stirred, strict=True):
            assert x[3].equal(y[3]) and (x.ndim == 2) == x[0].equal(y[0])
            assert_close(y, x, rtol=0, atol=8 * ulp ** (0.5 if x.ndim == 3 else 1))
        for V in [stirred[0], stirred[2].mH] if op == "svd" else [stirred[1]]:
            products = (V.mH @ V - torch.eye(V.shape[-1], device=V.device))[:3]
            assert (products.diagonal(0, 1, 2) if op == "eig" else products).abs().max() < 16 * ulp
        if op == "svd":
            U, S, Vh = stirred
            rebuilt = U[..., : min(m, n)] * S.unsqueeze(-2) @ Vh[..., : min(m, n), :]
            assert_close(rebuilt[:3], A[:3], rtol=16 * ulp, atol=16 * ulp)
        pivots = V[:3].gather(-2, V[:3].abs().argmax(-2, keepdim=True))
        assert pivots.equal(pivots.abs().to(V.dtype))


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


def test_the_norm_of_whitened_samples(backend):
    """It hardly depends on them, so the rounding on their null space is large beside its gradient."""
    X = torch.randn(3 if backend.emulated else 30, 3, 6)
    for context in (contextlib.nullcontext(), plan.forced(plan.ATEN)):
        leaf, wide = X.to(backend.device, copy=True).requires_grad_(), X.double().requires_grad_()
        with context:
            L, V = linalg.eigh(covariance(leaf))
            (leaf @ (V * (L[:, None] + 0.01).rsqrt() @ V.mT)).square().sum().backward()
        (wide @ torch.linalg.inv(covariance(wide) + 0.01 * torch.eye(6)) * wide).sum().backward()
        assert_close(leaf.grad.cpu().double(), wide.grad, rtol=0, atol=1e-3)


def test_whitening_without_turning_back(backend):
    X, G = torch.randn(2, 3 if backend.emulated else 50, 3, 8)
    problem = Problem("eigh", (covariance(X),), X.mT @ G)
    for (found,) in every_way(problem, lambda U, L, W, G: inner(U * (L[:, None] + 1e-5).rsqrt(), G), backend):
        assert found.isfinite().all()


@pytest.mark.parametrize("weight", [10, 1, 1e-3])
def test_a_function_that_vanishes_does_not_hide_beneath_whitening(backend, weight):
    X, G = torch.randn(2, 3 if backend.emulated else 50, 3, 8)
    G = torch.stack([X.mT @ G, weight * torch.randn(len(X), 8, 8)])
    problem, loss = Problem("eigh", (covariance(X),), G), of(lambda L: (L + 0.01).rsqrt(), torch.tanh)
    judge = problem.judge(loss, step=1e-7)
    for errors in map(judge, every_way(problem, loss, backend)):
        assert errors.max() < 0.01 if weight < 1 else not (errors > 0.01).any()


@pytest.mark.parametrize("ridge", [1e-3, 1e-4, 1e-5, 3e-6])
def test_a_ridge_near_rounding_has_the_gradient_of_the_values_returned(ridge):
    A, G = covariance(torch.randn(50, 8, 24)).requires_grad_(), torch.randn(1, 50, 24, 24)
    L, V = linalg.eigh(A)
    (found,) = torch.autograd.grad(of(lambda L: (L + ridge).rsqrt())(V, L, V.mT, G).sum(), A)
    roots, V = (L.double() + ridge).sqrt().unsqueeze(-1), V.double()
    expected = (
        V @ (V.mT @ (G[0] + G[0].mT).double() @ V / (-2 * roots * roots.mT * (roots + roots.mT))) @ V.mT
    )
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


@pytest.mark.parametrize("decades", [-6, 6])
def test_nor_has_it_the_units_of_a_pencil(backend, decades):
    problem = with_values("generalized_eigh", [1, 1, 3], 3 * len(GAPS), ulps=GAPS * 3)
    for units in (torch.full((3,), 2.0 ** (3 * decades)), 2 ** torch.linspace(0, 3 * decades, 3)):
        D = units * units.unsqueeze(-1)
        scaled = Problem(problem.op, [x * D for x in problem.operands], problem.G * D)
        judge = problem.judge(SINGLE[0])
        assert all(judge([g * D for g in x]).max() < 0.01 for x in every_way(scaled, SINGLE[0], backend))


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
            problem.gradients(linalg, SINGLE[0], "cpu", again)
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
        assert errors.isnan().all() if loss is TWO else errors.max() < 1e-3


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
        assert (parted == 1).sum() == (op != "eig") and (parted.diff() >= 0).all()
    values = {"eigh": linalg.eigvalsh, "svd": linalg.svdvals, "eig": linalg.eigvals}
    assert op not in values or values[op](A.requires_grad_()).real.sort().values.cpu().equal(exact)


@pytest.mark.parametrize("op", OPS)
def test_factors_that_leave_a_reentrant_checkpoint(op):
    check_a_checkpoint(op, lambda f: f)


@pytest.mark.parametrize("translate", [compiled, vmap])
def test_transformed_code_in_a_reentrant_checkpoint(translate):
    check_a_checkpoint("eigh", translate)


class Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, A):
        ctx.function, ctx.A = function, A
        return function(A)

    @staticmethod
    def backward(ctx, *cotangents):
        A = ctx.A.detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(A), A, cotangents)


def pulled_back(A, cotangents):
    return torch.func.vjp(lambda A: factors(linalg, "eigh", A), A)[1](cotangents)


class AgainByAHelper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, _, A):
        ctx.A = A
        return factors(linalg, "eigh", A)

    @staticmethod
    def backward(ctx, *cotangents):
        return None, *pulled_back(ctx.A, cotangents)


@pytest.mark.parametrize("function", [Again, AgainByAHelper])
def test_a_function_of_any_name_that_runs_again(function):
    check_a_checkpoint("eigh", lambda f: f, function.apply)


class ByHand(torch.autograd.Function):
    """Its backward compares the values, and has f' from autograd."""

    @staticmethod
    def forward(ctx, f, A):
        ctx.f, (ctx.L, ctx.V) = f, linalg.eigh(A)
        return ctx.V * f(ctx.L) @ ctx.V.mT

    @staticmethod
    def backward(ctx, G):
        f, L, V = ctx.f, ctx.L, ctx.V
        slopes = torch.func.grad(lambda L: f(L).sum())(L)
        weights = torch.where(L[:, None] == L, slopes, (f(L)[:, None] - f(L)) / (L[:, None] - L))
        return None, V @ (weights * (V.mT @ G @ V)) @ V.mT


@pytest.mark.parametrize("run", [lambda f, A: f(A), reentrant])
def test_a_backward_written_by_hand_gets_equal_values(run):
    A = (3 * torch.eye(3)).requires_grad_()
    result = run(lambda A: ByHand.apply(lambda L: L.sqrt() - 3**0.5, A), A)
    result.sum().backward()
    assert (result.diagonal() == result[2, 2]).all()
    assert_close(A.grad, torch.full((3, 3), 12**-0.5))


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


def small_integers(*shape):
    return (torch.randint(-2, 3, shape) * (torch.rand(shape) < 0.4)).float()


def nearly_diagonal(op, values, count, ulps=0):
    """With sparse cotangents, and each value moved by up to so many ulps."""
    problem = with_values(op, values, count, rotated=False)
    A, *others = problem.operands
    A = A * (1 + torch.randint(-ulps, ulps + 1, (count, len(values), 1)) * torch.finfo(FLOAT).eps)
    return Problem(op, (A, *others), small_integers(*problem.G.shape))


def sparse_shares(problem, loss, backend):
    return list(map(shares, map(problem.judge(loss, floor=1), every_way(problem, loss, backend))))


@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_a_body_at_rest_that_has_turned(backend, op):
    """F^T F is the identity but for rounding, so its values differ and yet its vectors are the axes."""
    count = 5 if backend.emulated else 200
    F = torch.linalg.qr(torch.randn(count, 3, 3)).Q
    problem = Problem(op, (F.mT @ F,), torch.ones(1, count, 3, 3))
    for loss in (plus_sum(of(torch.reciprocal), torch.log), of(lambda L: L.log() - L.log().mean(-1, True))):
        for found in sparse_shares(problem, loss, backend):
            assert found.wrong == 0 and (found.right > 0.6 or backend.emulated)
    problem = nearly_diagonal(op, [1, 1, 1], count, ulps=2)
    assert all(x.wrong == 0 and x.right > 0.95 for x in sparse_shares(problem, SINGLE[0], backend))


@pytest.mark.parametrize("op", ["eigh", "svd", "eig", UNTAPPED])
def test_sparse_cotangents_of_a_cancelling_function_and_of_a_sum(backend, op):
    for values in ([1, 1], [1, 1, 3], [2, 2, 2]):
        problem = nearly_diagonal(op, values, 5 if backend.emulated else 400)
        for loss in (of(lambda L: L.sqrt() - 1), plus_sum(of(torch.sqrt), torch.square)):
            assert all(x.wrong == 0 for x in sparse_shares(problem, loss, backend))


@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_a_second_function_with_one_entry_is_not_dropped(backend, op):
    G = torch.tensor([[[[2.0, 1], [0, 1]], [[2, 0], [0, 0]]], [[[0, 1], [0, 0]]] * 2])
    G[0] -= G[1]
    problem = Problem(op, (torch.eye(2).repeat(2, 1, 1),), G)
    assert all(x.wrong == 0 for x in sparse_shares(problem, of(torch.ones_like, torch.clone), backend))


def test_the_torque_shows_a_second_function_across_a_small_gap(backend):
    A, G = torch.tensor([1, 1 + 100 * torch.finfo(FLOAT).eps]).diag(), torch.tensor([[0.0, 1], [0, 0]])
    G = torch.stack([G + torch.tensor([1.0, 0]).diag(), G])
    assert all(x.wrong == 0 for x in sparse_shares(Problem("eigh", (A[None],), G[:, None]), TWO, backend))


@pytest.mark.parametrize("dtype", [FLOAT, torch.float64], ids=str)
@pytest.mark.parametrize("n", [2, 3])
def test_the_angle_of_no_rotation(backend, n, dtype):
    """Vectors that the stirring had lengthened would put its cosine above 1."""
    U, _, Vh = linalg.svd(torch.eye(n, dtype=dtype, device=backend.device, requires_grad=True))
    assert n - 2 * torch.finfo(dtype).eps <= (U @ Vh).trace() <= n


@pytest.mark.parametrize("op", OPS)
def test_the_default_dtype_plays_no_part(op):
    problem = with_values(op, [1, 1, 3], 5)
    expected = on_aten(problem, SINGLE[0])
    assert problem.judge(SINGLE[0])(expected).max() < 0.01
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(on_aten(problem, SINGLE[0]), expected)
    finally:
        torch.set_default_dtype(FLOAT)
