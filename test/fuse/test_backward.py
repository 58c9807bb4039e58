"""An autograd.Function's backward reads Python's state in the backward pass, as under torch.vmap."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import vmap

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
