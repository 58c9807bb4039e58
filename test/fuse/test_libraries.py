"""Code as other libraries write it."""

import kornia
import pytest
import roma
import torch
from torch import distributions
from torch.func import jacfwd, jacrev

from torch_linalg_ext import fuse

from .oracle import assert_agree, check, definite, gradients, on, randn


class Scaled(torch.autograd.Function):
    """Its derivatives are not those of its forward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, factor, w):
        return x.round() * w, x.sign() * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]
        ctx.save_for_backward(inputs[0], inputs[2], output[0])
        ctx.save_for_forward(inputs[0], inputs[2], output[0])

    @staticmethod
    def backward(ctx, g, _):
        x, w, y = ctx.saved_tensors
        return g * ctx.factor * x.cos() * y, None, (g * x * w).sum()

    @staticmethod
    def jvp(ctx, dx, _, dw):
        return dx * ctx.saved_tensors[0] - dw, dx * 0


def scaled(x, w):
    y, sign = Scaled.apply(x * 3, 0.5, w)
    return y.sin() * sign


def test_an_autograd_function_keeps_its_own_derivatives(backend):
    check(scaled, *on(backend, randn(9, 3), randn()), in_dims=(0, None))


@pytest.mark.parametrize("transform", [jacfwd, lambda f: jacrev(jacrev(f))])
def test_an_autograd_function_under_transforms(transform):
    x, w = randn(4, 3), randn()
    assert_agree(
        transform(fuse(scaled, (0, None), strict=True))(x, w), transform(torch.vmap(scaled, (0, None)))(x, w)
    )
    check(transform(scaled), x, w, in_dims=(0, None))


def test_romas_procrustes():
    check(roma.special_procrustes, randn(9, 3, 3), ulps=10**6)
    check(lambda M: roma.procrustes(M, regularization=0.1), randn(9, 2, 2), ulps=10**6)


def test_kornias_homographies():
    def fitted(points, moved):
        H = kornia.geometry.find_homography_dlt(points[None], moved[None], solver="lu")
        return kornia.geometry.transform_points(H, points[None])[0]

    points = randn(5, 6, 2).requires_grad_()
    moved = (points.detach() + 0.1 * randn(5, 6, 2)).requires_grad_()
    actual, expected = fuse(fitted, strict=True)(points, moved), torch.stack(list(map(fitted, points, moved)))
    assert_agree(
        (actual, gradients(actual, [points, moved])), (expected, gradients(expected, [points, moved])), 10**8
    )


def test_lu_unpack():
    check(lambda A: torch.lu_unpack(*torch.linalg.lu_factor(A)), randn(9, 4, 3))


def test_assignment_under_a_mask():
    def item(A, value):
        B = A * 2
        B[A > 0.5] = 0
        B[A[:, 0] < 0] = value
        B[1:, A[0] > 0] = value[0]
        return B

    A, value = randn(9, 3, 3).requires_grad_(), randn(9, 3).requires_grad_()
    actual, expected = fuse(item, strict=True)(A, value), torch.stack(list(map(item, A, value)))
    assert_agree((actual, gradients(actual, [A, value])), (expected, gradients(expected, [A, value])))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_helper():
    @torch.jit.script
    def helper(A: torch.Tensor, x: torch.Tensor, power: int) -> torch.Tensor:
        for _ in range(power):
            x = torch.linalg.solve(A, x) * torch.linalg.det(A) + torch.linalg.eigvalsh(A + A.T).sin()
        return x + torch.linalg.inv(A)[0]

    @torch.jit.script
    def wave(x: torch.Tensor, w: torch.Tensor, shift: float = 2.0) -> torch.Tensor:
        return (x * w).sin() * x + w * shift

    def item(A, x):
        return helper(A, wave(x, w), power=2)

    A, x, w = inputs = [y.requires_grad_() for y in (definite(6, 3), randn(6, 3), randn(3))]
    for _ in range(3):  # after which TorchScript differentiates `wave` by itself
        wave(x[0].detach(), w).sum().backward()
    actual, expected = fuse(item, strict=True)(A, x), torch.stack(list(map(item, A, x)))
    assert_agree((actual, gradients(actual, inputs)), (expected, gradients(expected, inputs)))


@pytest.fixture
def validating(monkeypatch):
    """Importing Dynamo turns the checks off."""
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)


def test_distributions_and_their_checks(validating):
    def item(x, P):
        positive = x.exp()
        return (
            distributions.Gamma(positive[0], positive[1]).log_prob(positive[2]),
            distributions.Dirichlet(positive).entropy(),
            distributions.Normal(x[0], positive[1]).icdf(x[2].sigmoid()),
            distributions.Categorical(logits=x).log_prob((x[0] > 0).long()),
            distributions.StudentT(positive[0]).log_prob(x),
            distributions.kl_divergence(distributions.Normal(x, positive), distributions.Normal(P[0], 1.0)),
            x.median(),
            P.median(0).values,
        )

    check(item, randn(9, 3), definite(9, 3), ulps=10**7)  # torch's trigamma has nine digits


def test_a_covariance_that_a_distribution_checks(validating):
    def item(x, P):
        return distributions.MultivariateNormal(x, P + P.T).log_prob(P[0])

    x, P = randn(9, 3), definite(9, 3)
    assert_agree(fuse(item, strict=True)(x, P), torch.stack(list(map(item, x, P))))
    P[4] *= -1
    with pytest.raises((ValueError, torch.linalg.LinAlgError), match="Batch element 4"):
        fuse(item, strict=True)(x, P)
    P = definite(9, 3)
    P[6, 0, 1] += 1
    with pytest.raises(ValueError, match="Batch element 6"):
        fuse(lambda x, P: distributions.MultivariateNormal(x, P).entropy(), strict=True)(x, P)
