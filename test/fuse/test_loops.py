"""scan, while_loop and torch.cond, beside plain Python on one item at a time."""

import os
import signal
import threading

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev

from torch_linalg_ext import fuse, linalg, scan, set_fusing, while_loop

from .oracle import assert_agree, definite, gradients, on, randn

pytestmark = pytest.mark.costly(2)


def python_scan(combine, carry, xs, reverse=False):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = combine(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def python_while(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return tuple(carried)


def python_cond(pred, yes, no, operands):
    return (yes if pred else no)(*operands)


OURS, PYTHON = (scan, while_loop, torch.cond), (python_scan, python_while, python_cond)


def one_by_one(fn, *args):
    """The last argument is shared."""
    results = [fn(PYTHON, *item, args[-1]) for item in zip(*args[:-1], strict=True)]
    return torch.utils._pytree.tree_map(lambda *ys: torch.stack(ys), *results)


def likelihood(flow, zs, x, F):
    def step(carry, z):
        x, P, total = carry
        x, P = F @ x, F @ P @ F.T + 0.1 * torch.eye(2, device=F.device)
        S, residual = P + torch.eye(2, device=F.device), z - x
        K = linalg.solve(S, P).T
        return (
            x + K @ residual,
            (K + K.T) / 2,
            total + linalg.slogdet(S)[1] + residual @ linalg.solve(S, residual),
        ), x

    (_, _, total), xs = flow[0](step, (x, F @ F.T, x.new_zeros(())), zs)
    return total, xs


def backwards(flow, zs, x, F):
    return flow[0](lambda h, z: ((F @ h + z).tanh(), h * z), x, zs, reverse=True)


def newton(flow, zs, x, F):
    """Its error, which is exactly zero in the end, has an infinite derivative that nothing needs."""
    a = 1 + 50 * x.square() * F[0, 0].exp()

    def body(root, error, steps):
        better = (root + a / root) / 2
        return better, (better - root).square().sum().sqrt(), steps + 1

    root, _, steps = flow[1](
        lambda root, error, steps: error > 0.0 + 1e-15, body, (a, a.sum(), torch.tensor(0, device=a.device))
    )
    return root, steps


def walk(flow, zs, x, F):
    """Some items take no step, and a finished one would index past the end and take a negative root."""
    count = (x[0].abs() * 6).long().clamp(max=len(zs))

    def body(i, y):
        return i + 1, (F @ y).sin() + zs[i] * (count - i - 0.5).to(y.dtype).sqrt()

    return flow[1](lambda i, y: i < count, body, (torch.zeros_like(count), x))[1]


def nested(flow, zs, x, F):
    def halved(z):
        return flow[1](lambda z: z.abs().sum() > 0.4, lambda z: (z * F[0].sigmoid(),), (z,))[0]

    def step(carry, z):
        inner, ys = flow[0](lambda c, row: (c * 0.5 + row * halved(z), c.sum()), carry, F)
        return inner, ys

    return flow[0](step, x, zs[:4])


def branches(flow, zs, x, F):
    def step(carry, z):
        return flow[2](
            z[0] > 0, lambda c: F @ c * z[0].sqrt(), lambda c: c + (-z[0]).log() * z, (carry,)
        ).tanh(), carry

    first = flow[2](
        x[0] > 0, lambda: (linalg.cholesky(x[0] * F @ F.T)[1], x[0].log()), lambda: (x * 2, x[1] + 1), ()
    )
    return flow[0](step, first[0], zs[:5]), first[1]


PROGRAMS = [likelihood, backwards, newton, walk, nested, branches]


def inputs(steps=7, count=9):
    return [x.requires_grad_() for x in (randn(count, steps, 2), randn(count, 2), randn(2, 2) / 2)]


def fused(fn):
    return fuse(lambda *args: fn(OURS, *args), (0, 0, None), strict=True)


def agree(function, fn, args):
    actual, expected = function(*args), one_by_one(fn, *args)
    assert_agree((actual, gradients(actual, args)), (expected, gradients(expected, args)))


@pytest.mark.parametrize("fn", PROGRAMS)
def test_values_and_gradients(backend, fn):
    agree(fused(fn), fn, on(backend, *inputs(count=9 if backend.emulated else 37)))


@pytest.mark.parametrize("fn", PROGRAMS[:2])
def test_many_steps(fn):
    agree(fused(fn), fn, inputs(steps=140, count=2))


@pytest.mark.parametrize("fn", PROGRAMS[:-1])
def test_outside_fuse(fn):
    args = inputs()
    assert_agree(fn(OURS, args[0][0], args[1][0], args[2]), fn(PYTHON, args[0][0], args[1][0], args[2]))
    with set_fusing(False):
        agree(fused(fn), fn, args)


@pytest.mark.parametrize("fn", [backwards, walk, nested, branches])
def test_higher_and_forward_derivatives_against_finite_differences(fn):
    function = fused(fn)

    def flat(*args):
        return torch.cat([y.flatten() for y in torch.utils._pytree.tree_leaves(function(*args))])

    args, options = inputs(steps=5, count=4), {"fast_mode": True, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(flat, args, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(flat, args, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd, hessian])
@pytest.mark.parametrize("fn", [backwards, walk, branches])
def test_a_transform_of_a_loop_inside(fn, transform):
    def outer(flow, zs, x, F):
        def loss(y):
            return sum(
                z.sin().sum()
                for z in torch.utils._pytree.tree_leaves(
                    fn(flow, zs, x.detach() + y - y.detach(), F * y.prod())
                )
            )

        return transform(loss)(x) if flow is OURS or transform is not hessian else jacrev(jacrev(loss))(x)

    args = [x.detach() for x in inputs(steps=4, count=5)]
    assert_agree(fused(outer)(*args), one_by_one(outer, *args))


def test_forward_mode_with_a_carry_that_has_no_tangent():
    def item(x):
        return scan(lambda c, _: ((c[0].sin(), c[1] * 2), None), (x, x.detach()), None, length=2)[0]

    x = randn(3)
    assert_agree(torch.func.jvp(fuse(item, strict=True), (x,), (x,))[1], (x.sin().cos() * x.cos() * x, x * 0))


def test_a_jacobian_in_a_loop_of_a_function_that_closes_over_a_shared_tensor():
    t = randn(3)

    def item(x):
        return scan(lambda c, _: (jacfwd(lambda c: (c * t).sin())(c).sum(), None), x, None, length=2)[0]

    x = randn(4)
    assert_agree(fuse(item, strict=True)(x), torch.vmap(item)(x))


def test_torchs_conventions():
    def item(A):
        def step(state, pair):
            return {"sum": state["sum"] + pair[0], "n": state["n"] + 1}, (pair[0] * pair[1], None, state["n"])

        counted = scan(lambda c, _: (c * 2, c), A[0, 0], None, length=3)
        return (
            scan(step, {"n": 0, "sum": A[:, 0] * 0}, (A, A.flip(1)), dim=-1),
            counted,
            scan(step, {"n": 0, "sum": A[0]}, (A[:0], A[:0]))[1][0],
        )

    def without_none(A):
        (state, (products, nothing, steps)), *rest = item(A)
        assert nothing is None
        return state, products, steps, *rest

    A = randn(4, 2, 3)
    expected = (
        {"n": torch.full((4,), 3), "sum": A.sum(2)},
        A * A.flip(2),
        torch.arange(3).expand(4, 3),
        (A[:, 0, 0] * 8, A[:, 0, :1] * torch.tensor([1, 2, 4])),
        A[:, :0],
    )
    assert_agree(fuse(without_none, strict=True)(A), expected)
    assert_agree(torch.vmap(without_none)(A), expected)


@pytest.mark.parametrize("transform", [fuse, torch.vmap])
@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (
            lambda x: scan(lambda c, y: (c + x, y), x[0], x),
            TypeError,
            r"carry must keep.*float64\[\] to float64\[3\]",
        ),
        (
            lambda x: while_loop(lambda c: c < 1, lambda c: (c + 0.5,), (x[0].long() * 0,)),
            TypeError,
            "int64.* to .*float32",
        ),
        (lambda x: while_loop(lambda c: c < 1, lambda c: c, (x,)), TypeError, "must be one bool"),
        (lambda x: scan(lambda c, y: c, x, x), TypeError, "must return a pair"),
        (lambda x: scan(lambda c, y: (c, c), x, (x, x[1:])), ValueError, r"one number of steps.*\[2, 3\]"),
        (
            lambda x: while_loop(lambda c: c < 1, lambda c: c, (x[0],), max_steps=-1),
            ValueError,
            "max_steps must be",
        ),
    ],
)
def test_a_wrong_loop_gets_a_clear_error(transform, fn, error, message):
    with pytest.raises(error, match=message):
        transform(fn)(randn(2, 3))


def halvings(x, max_steps=20):
    return while_loop(lambda x, n: x > 1, lambda x, n: (x / 2, n + 1), (x, 0), max_steps=max_steps)[1]


@pytest.mark.parametrize("transform", [fuse, torch.vmap])
def test_an_item_that_passes_max_steps_is_named(backend, transform):
    x = torch.tensor([0.5, 3, 2**20, 2**20 + 1, torch.inf], device=backend.device)
    assert transform(halvings)(x[:3]).tolist() == [0, 2, 20]
    with pytest.raises(
        RuntimeError, match=r"Batch element 3\): the condition still holds after max_steps=20"
    ):
        transform(halvings)(x)


def test_a_failure_inside_a_loop_names_the_item_and_the_line():
    def chain(As):
        return scan(lambda total, A: (total + linalg.cholesky(A), None), As[0] * 0, As)[0]

    As = definite(20, 4, 2)
    As[13, 2] *= -1
    with pytest.raises(
        torch.linalg.LinAlgError,
        match=rf"(?s)Batch element 13.*{__file__}:{chain.__code__.co_firstlineno + 1}",
    ):
        fuse(chain, strict=True)(As)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_a_loop():
    endless = fuse(
        lambda x: while_loop(lambda x: x > 0, lambda x: (x.sin() + 1,), (x,), max_steps=2**31 - 1)[0],
        strict=True,
    )
    endless(-torch.ones(500))
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        endless(torch.ones(500))
    assert endless(-torch.ones(2)).tolist() == [-1, -1]


def test_a_branch_that_no_item_takes_is_a_loop_that_none_enters():
    text = fuse(lambda x: torch.cond(x > 0, torch.exp, torch.sin, (x,))).program(randn(3))
    assert [line.split()[-2] for line in text.splitlines() if " below 1" in line] == ["if", "if"]


def test_steps_that_no_item_affects_run_once():
    once, each = fused(likelihood).program(*inputs(steps=200)).split("for each item:")
    assert ("kernel solve[2x2, 2x2]" in once, "kernel det" in once) == (True, True)
    assert ("kernel solve[2x2, 2x2]" in each, "kernel det" in each) == (False, False)
