"""An autograd.Function's backward reads Python's state in the backward pass, as under torch.vmap."""

import copy
import functools
import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import vmap
from torch.autograd import forward_ad
from torch.func import grad, jacrev
from torch.utils.checkpoint import checkpoint

from torch_linalg_ext import fuse, scan

from .oracle import assert_agree, randn


class Reversal(torch.autograd.Function):
    """Its second argument gives the coefficient."""

    generate_vmap_rule = True
    coefficient = 1.0

    @staticmethod
    def forward(x, source):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.source, ctx.then = inputs[1], Reversal.coefficient if inputs[1] == "both" else 1

    @staticmethod
    def backward(ctx, g):
        source = ctx.source
        now = Reversal.coefficient if isinstance(source, str) else getattr(source, "gain", source)
        return -(now() if callable(now) else now) * ctx.then * g.clamp(-2, 2) * ctx.saved_tensors[
            0
        ].cos(), None


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(Reversal, "coefficient", 1.0)


def cases():
    """Functions of x and w, each with the way to set the coefficient."""
    box, held, gain = SimpleNamespace(gain=1.0), SimpleNamespace(gain=torch.ones(())), torch.ones(())
    in_class = functools.partial(setattr, Reversal, "coefficient")

    def in_a_loop(x, w):
        return scan(lambda y, _: (Reversal.apply(y * w, "class"), None), x, None, length=2)[0]

    def through_a_closure(x, w):
        doubled = 2 * w.detach()
        return Reversal.apply(x * w, lambda: doubled * box.gain)

    return {
        "a class": (lambda x, w: Reversal.apply(x * w, "class"), in_class),
        "also read before": (lambda x, w: Reversal.apply(x * w, "both") * Reversal.coefficient, in_class),
        "shared tensors": (lambda x, w: Reversal.apply(w, "class") * x, in_class),
        "a loop": (in_a_loop, in_class),
        "an inner vmap": (lambda x, w: vmap(lambda y: Reversal.apply(y, "class"))(x * w), in_class),
        "an object": (lambda x, w: Reversal.apply(x * w, box), lambda c: setattr(box, "gain", c)),
        "a closure": (through_a_closure, lambda c: setattr(box, "gain", c)),
        "a tensor's data": (lambda x, w: Reversal.apply(x * w, held), lambda c: held.gain.data.fill_(c)),
        "a new tensor": (
            lambda x, w: Reversal.apply(x * w, held),
            lambda c: setattr(held, "gain", torch.tensor(c)),
        ),
        "an argument": (lambda x, w: Reversal.apply(x * w, gain) + gain, gain.fill_),
    }


@pytest.mark.filterwarnings("ignore:.*traced at every call")
@pytest.mark.parametrize("name", cases())
def test_a_change_between_the_two_passes(name):
    (item, put), x = cases()[name], randn(5, 3).requires_grad_()
    fused = fuse(item, (0, None), strict=True)
    for before, after in [(1.0, 1.0), (1.0, 2.0), (3.0, 3.0), (4.0, 0.5), (5.0, 5.0), (6.0, 7.0)]:
        w, found = randn(3).requires_grad_(), []
        for way in (fused, vmap(item, (0, None))):
            put(before)
            y = way(x, w)
            put(after)
            found.append((y, torch.autograd.grad(y.square().sum(), (x, w))))
        assert_agree(*found)


def test_a_schedule_that_is_set_before_each_step_stays_fused(counts, monkeypatch):
    monkeypatch.setattr("torch_linalg_ext._fuse.stages.mapped", None)
    fused, x = fuse(lambda x: Reversal.apply(x, "class"), strict=True), randn(5, 3).requires_grad_()
    for step in range(8):
        Reversal.coefficient = step / 8
        assert_agree(torch.autograd.grad(fused(x).sum(), x)[0], -step / 8 * x.cos())
    assert counts.traces == 3


def test_each_copy_of_a_model_has_its_own_coefficient():
    class Model:
        gain = 1.0

        @fuse
        def item(self, x):
            return Reversal.apply(x, self)

    first, x = Model(), randn(5, 3).requires_grad_()
    second = copy.copy(first)
    y = first.item(x) + second.item(x)
    second.gain = 5.0
    assert_agree(torch.autograd.grad(y.sum(), x)[0], -6 * x.cos())


@pytest.mark.parametrize("after", [1.0, 3.0])
def test_under_transforms_and_for_second_derivatives(after):
    def item(x):
        return Reversal.apply(x, "class") * x, x > 0

    def derivatives(way):
        Reversal.coefficient = 1.0
        y, pull_back = torch.func.vjp(lambda x: vmap(way)(x)[0], x)
        z = way(x[0])[0].mul_(2)
        Reversal.coefficient = after
        (g,) = torch.autograd.grad(z.sum(), x, create_graph=True)
        return pull_back(y), g, torch.autograd.grad(g.square().sum(), x)

    x = randn(2, 4, 3).requires_grad_()
    assert_agree(derivatives(fuse(item, strict=True)), derivatives(vmap(item)))


def test_a_backward_with_side_effects_runs_in_the_backward_pass():
    calls, x = [], randn(5, 3).requires_grad_()
    with pytest.warns(UserWarning, match="must run in the backward pass, because it changes calls"):
        y = fuse(lambda x: Reversal.apply(x, lambda: calls.append(1) or 1.0))(x)
    assert not calls
    y.sum().backward()
    assert calls == [1]


@pytest.mark.parametrize("coefficients", [(1.0, 1.0, 2.0), (1.0, 0.5, 1.0), (1.0, 2.0, 3.0)])
@pytest.mark.parametrize("name", ["a class", "a loop", "an inner vmap", "an object", "a new tensor"])
def test_each_pass_of_a_second_derivative_reads_the_state_of_its_time(name, coefficients):
    (item, put), inputs, found = cases()[name], (randn(5, 3).requires_grad_(), randn(3).requires_grad_()), []
    for transform in (functools.partial(fuse, strict=True), vmap):
        way = transform(lambda x, w: item(x, w).exp(), (0, None))
        put(coefficients[0])
        y = way(*inputs)
        put(coefficients[1])
        (g,) = torch.autograd.grad(y.square().sum() / 10, inputs[0], create_graph=True)
        put(coefficients[2])
        found.append((g, torch.autograd.grad((g + 1).square().sum(), inputs)))
    assert_agree(*found)


def test_a_second_derivative_stays_fused_if_the_backward_reads_only_its_ctx(monkeypatch):
    class Scaled(Reversal):
        @staticmethod
        def backward(ctx, g):
            return ctx.source * g.to(torch.float64) * torch.cos(ctx.saved_tensors[0]), None

    monkeypatch.setattr("torch_linalg_ext._fuse.stages.mapped", None)
    x = randn(5, 3).requires_grad_()
    (g,) = torch.autograd.grad(fuse(lambda x: Scaled.apply(x, 2.0))(x).sum(), x, create_graph=True)
    assert_agree(torch.autograd.grad(g.sum(), x)[0], -2 * x.sin())


BACKWARDS = {
    "clipped": lambda g: g.clamp(-0.5, 0.5),
    "normalized": lambda g: g / (1 + g.norm()),
    "shifted": lambda g: g + 0.25,
    "edited": lambda g: g.clone().add_(0.5),
    "squared": lambda g: g * g,
    "replaced": lambda g: torch.where(torch.arange(3) > 0, g, 1.0),
    "quantized": lambda g: (4 * g).int() / 4,
    "constant": torch.ones_like,
}


def bent(name):
    bend = BACKWARDS[name]

    class Bent(Reversal):
        @staticmethod
        def backward(ctx, g):
            return bend(g) * ctx.saved_tensors[0].cos(), None

    return lambda x: Bent.apply(x, None)


def penalized(f, x, w, order):
    loss = f(x, w).square().sum()
    for _ in range(order - 1):
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].tanh().square().sum()
    return torch.autograd.grad(loss, (x, w))


def two_gradients(f, x, w):
    y = f(x, w)
    g, h = (torch.autograd.grad(z.sum(), x, create_graph=True)[0] for z in (y.square(), y.exp()))
    return [torch.autograd.grad(z.sum(), (x, w), retain_graph=True) for z in (g * h + y, g, y)]


def past_the_call(f, x, w):
    """The first of the later passes does not reach the call."""
    v = w.detach().requires_grad_()
    (g,) = torch.autograd.grad((f(x, w) * v).square().sum(), x, create_graph=True)
    return [torch.autograd.grad(g.square().sum(), z, retain_graph=True) for z in (v, x)]


def with_a_hook(f, x, w):
    """The second pass does not reach the output."""
    y = f(x, w)
    y.register_hook(lambda g: 2 * g)
    (g,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return torch.autograd.grad(g.square().sum(), w)


def rows_of_a_hessian(f, x, w):
    (g,) = torch.autograd.grad(f(x, w).square().sum(), w, create_graph=True)
    return vmap(lambda v: torch.autograd.grad(g, w, v, create_graph=True))(torch.eye(3).double())


def with_a_jacobian(way, f, x, w):
    """The second pass reaches the output both directly and through the rows."""
    y, rows = f(x, w).square().sum(0), torch.eye(3).double()
    pull_back = functools.partial(torch.autograd.grad, y, w, create_graph=True)
    (J,) = way(pull_back, rows)
    return J, torch.autograd.grad(J.square().sum() + y.sum(), (x, w))


def in_a_dual_level(pull_back, rows):
    with forward_ad.dual_level():
        return pull_back(rows[0])


SECOND_PASSES = {
    "is_grads_batched": functools.partial(with_a_jacobian, lambda f, rows: f(rows, is_grads_batched=True)),
    "vmap of grad": functools.partial(with_a_jacobian, lambda f, rows: vmap(f)(rows)),
    "two vmaps": functools.partial(with_a_jacobian, lambda f, rows: vmap(vmap(f))(rows.expand(2, 3, 3))),
    "a dual level": functools.partial(with_a_jacobian, in_a_dual_level),
    "a hook": with_a_hook,
    "rows": rows_of_a_hessian,
    "a batch": lambda f, x, w: torch.autograd.functional.jacobian(f, (x, w), True, vectorize=True),
    "a penalty": functools.partial(penalized, order=2),
    "a third pass": functools.partial(penalized, order=3),
    "two gradients": two_gradients,
    "past the call": past_the_call,
    "beneath vmap": lambda f, x, w: penalized(lambda x, w: vmap(f, (0, None))(x[None], w), x, w, 2),
    "a checkpoint": lambda f, x, w: penalized(functools.partial(checkpoint, f, use_reentrant=False), x, w, 2),
    "torch.func": lambda f, x, w: jacrev(grad(lambda x: f(x, w.detach()).square().sum()))(x.detach()),
    "both": lambda f, x, w: torch.autograd.grad(grad(lambda x: f(x, w).exp().sum())(x).square().sum(), w),
}


@pytest.mark.parametrize("passes", SECOND_PASSES)
@pytest.mark.parametrize("name", BACKWARDS)
def test_a_backward_that_is_not_linear_gets_the_sum_of_its_cotangents(name, passes):
    function, x, w = bent(name), randn(5, 3).requires_grad_(), randn(3).requires_grad_()

    def item(x, w):
        return function(x * w).sinh() * x

    ways = fuse(item, (0, None), strict=True), vmap(item, (0, None))
    assert_agree(*(SECOND_PASSES[passes](way, x, w) for way in ways))


def test_a_tangent_in_the_cotangents_of_such_a_pass_is_refused():
    x = randn(5, 3).requires_grad_()
    y = fuse(bent("clipped"))(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="may not be linear"):
        torch.autograd.grad(y, x, forward_ad.make_dual(x.detach(), x.detach()), create_graph=True)


def test_a_pass_through_a_vectorized_hessian():
    function, x = bent("clipped"), (randn(5, 3) / 100).requires_grad_()  # so that nothing is clipped

    def gradient(way):
        y = way(x)
        (g,) = torch.autograd.grad(y.square().sum() / 100, x, create_graph=True)
        (h,) = torch.autograd.grad(g, x, torch.ones(2, 5, 3).double(), True, True, is_grads_batched=True)
        return torch.autograd.grad((y + g * h).sum() / 100, x)

    assert_agree(*(gradient(transform(lambda x: function(x).exp())) for transform in (fuse, vmap)))


@pytest.mark.parametrize("end", ["the output", "the input"])
def test_a_second_pass_leaves_nothing_behind(end):
    x = randn(5, 3).requires_grad_()
    y = fuse(bent("clipped"))(x)
    (g,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    hidden = weakref.ref(g.grad_fn.graph._outputs[0])
    torch.autograd.grad(g.square().sum(), y if end == "the output" else x)
    if end == "the output":
        del y, g
    assert hidden() is None


@pytest.mark.filterwarnings("ignore:.*differentiated twice")
@pytest.mark.parametrize("inside", [0, 1, 2])
def test_such_a_backward_in_a_loop(inside):
    function, x, w = bent("clipped"), randn(5, 3).requires_grad_(), randn(3).requires_grad_()

    def item(x, w, order=inside):
        if order:
            return grad(lambda x: item(x, w, order - 1).sin().sum())(x)
        return scan(lambda y, _: (function(y * w) * y, None), x, None, length=2)[0]

    with torch.set_grad_enabled(inside < 2):
        ways = [transform(item, (0, None)) for transform in (fuse, vmap)]
        assert_agree(*(penalized(way, x, w, 2 - inside) if inside < 2 else way(x, w) for way in ways))


class Roots(torch.autograd.Function):
    """The derivative of its second output is NaN for a negative number."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.square(), x.sqrt(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, of_square, of_root, of_sign):
        assert of_sign is None
        (x,) = ctx.saved_tensors
        g = 0 if of_square is None else 2 * x * of_square
        return g if of_root is None else g + of_root / (2 * x.sqrt())


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_an_unused_output_has_no_cotangent(used, monkeypatch):
    monkeypatch.setattr("torch_linalg_ext._fuse.stages.mapped", None)  # so all of it is fused
    x = randn(5, 3).requires_grad_()

    def derivatives(way):
        inside, outside = way(lambda x: sum(Roots.apply(x)[i] for i in used))(x), way(Roots.apply)(x)
        (g,) = torch.autograd.grad(sum(outside[i] for i in used).sum(), x, create_graph=True)
        return g, torch.autograd.grad(g.sum(), x), torch.autograd.grad(inside.sum(), x)

    assert_agree(derivatives(functools.partial(fuse, strict=True)), derivatives(vmap))


@pytest.mark.parametrize("cause", ["whether grad mode is on", "a count that it cannot watch"])
def test_a_backward_that_no_trace_can_stand_for(cause):
    def gradient(way):
        steps = itertools.count(1)
        source = (lambda: next(steps)) if "count" in cause else lambda: 2 + torch.is_grad_enabled()

        class Counted(Reversal):
            @staticmethod
            def backward(ctx, g):
                return source() * g, None

        return torch.autograd.grad(way(lambda x: Counted.apply(x, None))(x).sum(), x), next(steps)

    x = randn(5, 3).requires_grad_()
    with pytest.warns(UserWarning, match=cause):
        assert_agree(gradient(fuse), gradient(vmap))
