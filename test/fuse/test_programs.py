"""What a fused function may hold, and the values and gradients that it gives."""

import collections
import random

import pytest
import torch
from torch.nn import functional

from torch_linalg_ext import fuse, linalg
from torch_linalg_ext._fuse import execution

from .oracle import assert_agree, check, definite, gradients, randn

pytestmark = pytest.mark.costly(3)

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def eye(A):
    return torch.eye(A.shape[-1], device=A.device)


def shifted_gram(A):
    return A @ A.mH + eye(A)


# Each makes a matrix of moderate size from two others.
STEPS = [
    lambda A, B: A @ B / 3,
    lambda A, B: A - B.mH * 0.5,
    lambda A, B: A * B - B @ A / 4,
    lambda A, B: A / (2 + B.abs()),
    lambda A, B: torch.where(A.real > B.real, A, -B),
    lambda A, B: A.tril() + B.triu(1),
    lambda A, B: torch.cat([A[1:], B[:1]]).flip(1),
    lambda A, B: torch.diag_embed(A.diagonal()) + B.sum(0) / 3,
    lambda A, B: (A / (1 + A.abs())).exp() * B.trace() / 4,
    lambda A, B: torch.einsum("ij,kj->ik", A, B.conj()) / (1 + B.norm()),
    lambda A, B: torch.outer(A[0], B[:, -1]),
    lambda A, B: torch.linalg.solve(shifted_gram(A), B),
    lambda A, B: torch.linalg.cholesky(shifted_gram(A)) - B,
    lambda A, B: shifted_gram(A).inverse() * torch.linalg.det(B / (1 + B.norm())),
    lambda A, B: B * torch.linalg.eigvalsh(shifted_gram(A)).log(),
]


@pytest.mark.parametrize("seed", range(8))
def test_programs_of_matrices(backend, seed):
    choices = random.Random(seed)
    n, dtype = choices.choice([2, 3, 4, 5]), DTYPES[seed % 4]
    steps = [
        (choices.choice(STEPS), choices.randrange(3 + i), 2 + i - choices.randrange(2)) for i in range(7)
    ]

    def program(*matrices):
        matrices = list(matrices)
        for step, first, second in steps:
            matrices.append(step(matrices[first], matrices[second]))
        return matrices[-1], matrices[-2].sum(-1), matrices[4]

    count = 5 if backend.emulated else choices.choice([1, 21, 70, 131])
    A, B, shared = (randn(*batch, n, n, dtype=dtype).to(backend.device) for batch in ((count,), (count,), ()))
    check(program, A, shared, B.mT, in_dims=(0, None, 0))


FUNCTIONS = [
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "floor", "ceil", "trunc", "round"),
    *("lgamma", "erfinv", "sqrt", "rsqrt", "reciprocal", "sigmoid", "sign", "abs", "exp2"),
    *("isnan", "isinf", "isfinite", "signbit"),
]
BINARY = [
    *("atan2", "hypot", "pow", "fmod", "remainder", "floor_divide", "copysign"),
    *("maximum", "minimum", "fmax", "fmin", "lt", "ge", "ne"),
]


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_elementary_functions_over_their_whole_range(backend, dtype):
    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny, 1e-9, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 40.0, 1e6, 1e25, torch.inf, torch.nan]
    x = torch.tensor([sign * size for size in sizes for sign in (1, -1) if size or sign > 0], dtype=dtype)
    x, y = torch.cartesian_prod(x, x).to(backend.device).T

    def functions(x, y):
        return {name: getattr(torch, name)(x) for name in FUNCTIONS} | {
            name: getattr(torch, name)(x, y) for name in BINARY
        }

    actual, expected = fuse(functions, strict=True)(x, y), functions(x.double(), y.double())
    huge = (x / y).abs() > 1e30  # where torch's vector code for remainders overflows
    for name, values in actual.items():
        kept = ~huge if name in ("fmod", "remainder", "floor_divide") else slice(None)
        wanted = expected[name].to(values.dtype)
        tolerances = {"rtol": 4 * limits.eps, "atol": limits.tiny} if values.is_floating_point() else {}
        torch.testing.assert_close({name: values[kept]}, {name: wanted[kept]}, equal_nan=True, **tolerances)


def observe(x):
    return torch.stack([x[:2].norm(), torch.atan2(x[1], x[0]), x[2] * x[3].sin()])


def extended_update(x, P):
    H = torch.func.jacrev(observe)(x)
    K = torch.linalg.solve(H @ P @ H.mT + torch.eye(3), H @ P).mT
    return x - K @ observe(x), P - K @ H @ P


def energy(x, P):
    return linalg.slogdet(P + torch.outer(x, x))[1] + x.tanh().prod()


def edited(x, P):
    A = x.new_zeros(4, 4)
    row = A[1]
    row += x
    A[2:, :2] = P[:2, :2].mT
    A.diagonal().mul_(x).sub_(1)
    A.t_()
    return A @ P, row


def sorted_and_picked(x, P):
    values, order = x.sort(descending=True)
    return values, order, P[order][:, [0, -1]], P.gather(1, P.argmax(1, keepdim=True)), P.min(0)


def held_still(x, P):
    with torch.no_grad():
        scale = x.norm()
    return scale * x * x.detach(), P.detach() * P


PROGRAMS = {
    "jacrev": extended_update,
    "jacfwd": lambda x, P: torch.func.jacfwd(observe)(x) @ P,
    "grad": lambda x, P: torch.func.grad(energy, (0, 1))(x, P),
    "hessian": lambda x, P: torch.func.hessian(energy)(x, P),
    "vmap": lambda x, P: torch.vmap(lambda row: linalg.solve(P, row * x))(P),
    "cross": lambda x, P: torch.linalg.cross(x[:3], P[0, 1:]),
    "norms": lambda x, P: (x.norm(1), x.norm(3), P.norm(), x.norm(torch.inf), P.var(0), P.mean(), x.std()),
    "scans": lambda x, P: (
        P.cumsum(0),
        x.cumprod(0),
        P.logsumexp(1),
        P.amax(),
        x.softmax(0),
        x.log_softmax(0),
    ),
    "activations": lambda x, P: [
        getattr(functional, name)(P * x)
        for name in ("relu", "gelu", "silu", "softplus", "elu", "leaky_relu", "logsigmoid", "hardtanh")
    ],
    "layer norm": lambda x, P: functional.layer_norm(P, (4,), x),
    "clamp": lambda x, P: (P.clamp(-0.2, 0.5), P.clamp(max=x), torch.lerp(x, P[0], 0.3), x**2, 2**x),
    "moves": lambda x, P: (P.roll(1, 0), x.repeat(2), functional.pad(P, (1, -1), value=2), P.kron(P[:2, :2])),
    "constants": lambda x, P: (x @ torch.tensor([1.0, 2, 3, 4]).to(x), torch.ones(2), torch.arange(4) * x, x),
    "in place": edited,
    "sorting": sorted_and_picked,
    "integers": lambda x, P: ((P > 0).sum(0) * 3 - 1, (x * 5).long() % 3, (x < 0) & (P[0] > 0), x.int() // 2),
    "no gradient": held_still,
    "complex": lambda x, P: (torch.polar(P[0], x).sqrt() / torch.complex(x, P[1]), (1j * P).exp().conj() * 2),
    "empty": lambda x, P: (P[:0], P[:, :0] @ P[:0], x[:0].sum(), linalg.det(P[:0, :0])),
    "distribution": lambda x, P: torch.distributions.MultivariateNormal(x, scale_tril=P.tril()).log_prob(
        P[0]
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check(PROGRAMS[name], randn(19, 4), definite(19, 4))


def test_mixed_precision():
    def mixed(x, y):
        rounded = y.float()
        return x * rounded, linalg.inv(torch.outer(x, x) + torch.eye(3)), rounded.double() - y

    x, y = randn(9, 3, dtype=torch.float32), randn(9, 3)
    check(mixed, x, y, ulps=50)
    assert torch.equal(fuse(mixed)(x, y)[2], y.float().double() - y)


def test_constants_that_float32_would_round():
    check(
        lambda x: (x, torch.tensor(0.1, dtype=torch.float64), torch.tensor(2**24 + 1)), torch.ones(2), ulps=0
    )


def test_integers_beyond_the_lanes_stay_exact(backend):
    counts = torch.tensor([3, 2**24 + 1, 5000, -(2**60) - 1, 7], device=backend.device)
    check(lambda count, x: (count * count + 1, count.to(torch.int8), x * 2), counts, counts.float().sin())


def test_an_edit_of_a_temporary_that_vmap_cannot_batch():
    def filled(z):
        A = torch.zeros(2, 2, dtype=z.dtype)
        A[0] = z
        return A.exp()

    z = randn(3, 2, dtype=torch.complex128)
    z[1, 0] = 1000  # which overflows, so that the item goes to eager mode
    torch.testing.assert_close(fuse(filled, strict=True)(z), torch.stack([z, 0 * z], 1).exp(), equal_nan=True)


def test_items_in_eager_mode_count_once_in_a_sum(backend, monkeypatch):
    monkeypatch.setattr(execution, "_EAGER_ITEMS", 2)
    z, w = randn(23, dtype=torch.complex128).to(backend.device), randn(2).to(backend.device)
    z[::4] += 2000
    check(lambda z, w: z.tanh().real * w, z, w, in_dims=(0, None))


def test_items_in_eager_mode_are_conjugated_as_a_batch(recwarn):
    """Singular equations go there, and torch.vmap warns if it must loop."""
    A = torch.randint(-9, 10, (20, 3, 2)).float() @ torch.randint(-9, 10, (20, 2, 3)).float()
    _, info = fuse(lambda A: tuple(linalg.solve_continuous_lyapunov_ex(A, torch.eye(3))), strict=True)(
        A.requires_grad_()
    )
    assert info.eq(linalg.INFO_OUTSIDE_DOMAIN).all()
    assert not [x for x in recwarn if "performance drop" in str(x.message)]


def test_largest_matrices():
    check(lambda A, b: linalg.solve(A @ A.mT + torch.eye(32), b), randn(3, 32, 32) / 6, randn(3, 32, 40))


def test_a_loop_with_linear_layers():
    net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)).double()

    def rollout(x):
        for _ in range(20):
            x = x + 0.1 * net(x)
        return x

    x, weights = randn(50, 3), list(net.parameters())
    actual, expected = fuse(rollout, strict=True)(x), rollout(x)
    assert_agree((actual, gradients(actual, weights)), (expected, gradients(expected, weights)))


def test_pytrees_and_dimensions():
    Pair = collections.namedtuple("Pair", "first second")

    def function(state, scale, shift=0.0):
        return {
            "pair": Pair(state["A"] @ state["x"][0] * scale + shift, state["A"].mT),
            "det": state["A"].det(),
        }

    state = {"A": randn(3, 7, 3), "x": [randn(3, 7)]}
    in_dims, out_dims = ({"A": 1, "x": [-1]}, None), {"pair": Pair(-1, 1), "det": 0}
    check(function, state, 2.5, in_dims=in_dims, out_dims=out_dims)
    shift = randn(3)
    fused, mapped = (transform(function, in_dims, out_dims) for transform in (fuse, torch.vmap))
    assert_agree(fused(state, 2, shift=shift), mapped(state, 2, shift=shift))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_views_give_the_same_bits(backend, dtype):
    fused = fuse(lambda A, x, T: (A @ x + T.sum((0, 1)), linalg.det(A)), strict=True)
    A, x, T = (randn(*shape, dtype=dtype).to(backend.device) for shape in ((40, 6, 3), (3,), (2, 20, 3, 2)))
    views = A[::2, ::2].mH, torch._neg_view(x).expand(20, 3), T.permute(1, 3, 0, 2).conj()
    clean = [y.resolve_conj().resolve_neg().contiguous() for y in views]
    assert_agree(fused(*views), fused(*clean), ulps=0)


def test_an_empty_batch(backend):
    x, shared = (
        randn(0, 3).to(backend.device).requires_grad_(),
        definite(3).to(backend.device).requires_grad_(),
    )
    y = fuse(linalg.solve, (None, 0), strict=True)(shared, x)
    assert y.shape == (0, 3)
    assert_agree(gradients(y, [x, shared]), (torch.zeros_like(x), torch.zeros_like(shared)))


def test_no_item_affects_another(backend):
    fused = fuse(lambda A: (linalg.eigh_ex(A @ A.mT)[:2], 1 / linalg.svd_ex(A)[2]), strict=True)
    A = randn(6 if backend.emulated else 70, 3, 3, dtype=torch.float32).to(backend.device)
    A[1] = torch.eye(3)
    others = torch.full_like(A, torch.nan)
    others[::2], others[-1], others[-2] = 1e-20 * A[::2], A[1], A[2]
    for y, z in zip(*(torch.utils._pytree.tree_leaves(fused(x)) for x in (A, others)), strict=True):
        assert torch.equal(y[1:3], z[-2:].flip(0))


def test_summed_gradients_do_not_depend_on_threads():
    W, x = randn(3, 3, dtype=torch.float32).requires_grad_(), randn(100_003, 3, dtype=torch.float32)
    fused, threads, results = fuse(lambda x: (W @ x).sin(), strict=True), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results += torch.autograd.grad(fused(x).sum(), W)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    exact = (x.double() @ W.double().T).cos().T @ x.double()
    torch.testing.assert_close(results[0].double(), exact, rtol=0, atol=2e-3)
