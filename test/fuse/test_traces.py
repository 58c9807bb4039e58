"""When a function is traced, what a trace reads again, and what happens to what cannot be fused."""

import dataclasses
import re
import threading
import warnings

import pytest
import torch

from torch_linalg_ext import fuse, linalg
from torch_linalg_ext._fuse.capture import recorder
from torch_linalg_ext._fuse.form import builder

from .oracle import assert_agree, definite, gradients, randn

OFFSET = torch.ones(3)


def test_one_trace_for_each_item_shape_and_dtype(counts):
    fused = fuse(lambda x: x.sin(), strict=True)
    for x in (randn(5, 3), randn(900, 3), randn(1, 3), randn(5, 4), randn(5, 3).float(), randn(2, 4)):
        y = fused(x.requires_grad_())
        assert_agree((y, *torch.autograd.grad(y.sum(), x)), (x.sin(), x.cos()))
    assert counts.traces == 3


def test_numbers_are_never_stale():
    @dataclasses.dataclass
    class Settings:
        scale: float

    x, settings, shift = randn(4, 3), Settings(2.0), 1.0
    fused = fuse(lambda x, p, settings: x.abs() ** p * settings.scale + shift, (0, None, None), strict=True)
    for p, settings.scale, shift in [(2, 2.0, 1.0), (0.5, 2.0, 1.0), (0.5, 3.0, 1.0), (0.5, 3.0, -4.0)]:
        assert_agree(fused(x, p, settings), x.abs() ** p * settings.scale + shift)
    scaled = fuse(torch.mul, (0, None), strict=True)
    assert [scaled(torch.arange(2), factor).dtype for factor in (1, 1.0)] == [torch.int64, torch.float32]


def test_closed_over_tensors_are_read_at_every_call(monkeypatch, counts):
    x, held = randn(4, 3), {"scale": randn(3)}
    A = randn(3, 3)
    fused = fuse(lambda x: A.mT @ x * held["scale"] + OFFSET, strict=True)
    fused(x)
    A.mul_(2)
    assert_agree(fused(x), x @ A * held["scale"] + OFFSET)
    A, held["scale"] = randn(3, 3).requires_grad_(), randn(3)
    monkeypatch.setitem(globals(), "OFFSET", torch.zeros(3))
    actual, expected = fused(x), x @ A * held["scale"]
    assert_agree((actual, gradients(actual, [A])), (expected, gradients(expected, [A])))
    assert counts.traces == 1
    A = randn(3, 1)
    assert_agree(fused(x), x @ A * held["scale"])


def test_two_names_for_one_tensor_may_part():
    x = randn(4, 3)
    a = b = randn(3)
    fused = fuse(lambda x: a * x + b, strict=True)
    fused(x)
    b = randn(3)
    assert_agree(fused(x), a * x + b)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(3, 3).double(), torch.nn.Dropout(1.0)
        self.fused = fuse(self.item, strict=True)

    def item(self, x):
        return self.dropout(self.layer(x).tanh()) + x

    def forward(self, x):
        return self.fused(x)


def test_a_module_is_followed_through_its_changes():
    model, x = Model().eval(), randn(5, 3)
    assert_agree(model(x), model.item(x))
    swapped = {name: torch.randn_like(p) for name, p in model.named_parameters()}

    def loss(parameters):
        return torch.func.functional_call(model, parameters, x).square().sum()

    def expected(parameters):
        return ((x @ parameters["layer.weight"].T + parameters["layer.bias"]).tanh() + x).square().sum()

    assert_agree(torch.func.grad(loss)(swapped), torch.func.grad(expected)(swapped))
    assert_agree(model.train()(x), x)
    assert_agree(model.eval().float()(x.float()), model.item(x.float()))


def test_several_threads():
    fused, A = fuse(lambda A: linalg.inv(A).sum(0), strict=True), definite(8, 50, 3)
    start, results = threading.Barrier(len(A)), {}

    def work(index):
        start.wait()
        x = A[index].clone().requires_grad_()
        results[index] = gradients(fused(x), [x])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(A))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(A):
        assert_agree(results[index], gradients(torch.linalg.inv(x.requires_grad_()).sum(1), [x]))


def test_a_fused_function_inside_another():
    scale = randn(3)
    inner = fuse(lambda row: row * scale, strict=True)
    outer, A = fuse(lambda A: inner(A).sum(0), strict=True), randn(5, 2, 3)
    outer(A)
    scale = randn(3)
    assert_agree(outer(A), A.sum(1) * scale)


def test_modes_around_the_first_call_do_not_reach_later_ones():
    fused, A = fuse(lambda A: A @ A, strict=True), randn(4, 3, 3, dtype=torch.float32)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_agree(fused(A), A @ A, ulps=1)
    assert_agree(gradients(fused(A.requires_grad_()), [A]), gradients(A @ A, [A]))


UNFUSABLE = {
    "aten.i0": lambda x: x.i0(),
    "aten._fft_r2c": lambda x: torch.fft.rfft(x).abs(),
    "more than 65,536 entries": lambda x: (x[0] * torch.ones(50, 50, 50)).sum(0),
    "more than 1,024 entries|no lowering": lambda x: linalg.det(torch.eye(40) + x[0] / 40),
    "sorting more than": lambda x: x.repeat(50).sort().values[::50].sum(),
    "hides what it does": lambda x: x.clone().as_strided((2,), (2,)),
}


@pytest.mark.parametrize("cause", UNFUSABLE)
def test_the_rest_runs_through_vmap_with_one_warning(cause):
    fn, x = UNFUSABLE[cause], randn(4, 3).requires_grad_()
    line = fn.__code__.co_firstlineno
    place = re.escape(f"{__file__}:{line}")
    fused = fuse(fn)
    with pytest.warns(UserWarning, match=f"torch.vmap at {place}: .*({cause}).*To fuse it, ") as caught:
        fused(x)
        actual = fused(x)
    assert [warning.filename for warning in caught] == [__file__]
    expected = torch.vmap(fn)(x)
    assert_agree((actual, gradients(actual, [x])), (expected, gradients(expected, [x])))
    with pytest.raises(RuntimeError, match=f"cannot be fused at {place}: .*({cause})"):
        fuse(fn, strict=True)(x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x[x > 0],
        lambda x: x + torch.rand(3),
        lambda x: x @ torch.ones(4, dtype=x.dtype),
        lambda x: 3,
    ],
)
def test_what_vmap_refuses_is_refused_alike(fn):
    x = randn(4, 3)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        torch.vmap(fn)(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(expected.type, match=re.escape(str(expected.value)[:40])):
            fuse(fn)(x)


def test_an_argument_is_edited_once():
    x = randn(4, 3)
    before = x.clone()
    with pytest.warns(UserWarning, match="in place"):
        fuse(lambda x: x.mul_(2))(x)
    assert torch.equal(x, 2 * before)


def test_an_endless_trace_is_cut_short(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_OPS", 50)

    def endless(x):
        while True:
            x = x.sin()

    with pytest.raises(RuntimeError, match=r"than 50 ops\. To fuse it, write long Python loops with"):
        fuse(endless, strict=True)(randn(2, 3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[0] * torch.ones(10**6, 10**6),
        lambda x: x.repeat(10**5, 10**6),
        lambda x: x[0].expand(10**6)[:, None] * x[1].expand(10**6),
        lambda x: x[0].expand(10**6, 1) @ x[1].expand(1, 10**6),
        lambda x: x[0] * torch.eye(10**6),
        lambda x: x[0] * torch.arange(10**12),
    ],
)
def test_an_oversized_tensor_is_refused_before_it_is_allocated(fn):
    with pytest.raises(RuntimeError, match=r"cannot be fused at .*makes a tensor of more than"):
        fuse(fn, strict=True)(randn(2, 3))


def test_a_derivative_that_is_too_long_runs_through_vmap(monkeypatch):
    x, W = randn(4, 3).requires_grad_(), randn(3, 3).requires_grad_()
    y = fuse(lambda x: (W @ x).sin())(x)
    monkeypatch.setattr(builder, "MOST_SCALARS", 30)
    with pytest.warns(UserWarning, match="a derivative of <lambda> runs through torch.vmap"):
        actual = gradients(y, [x, W])
    assert_agree(actual, gradients((x @ W.T).sin(), [x, W]))


@pytest.mark.parametrize(
    ("in_dims", "out_dims", "shapes"),
    [
        (0, 0, [(2, 3), (4, 3)]),
        (2, 0, [(2, 3)] * 2),
        ((0,), 0, [(2, 3)] * 2),
        ((None, None), 0, [(2,)] * 2),
        (0, (0, 0), [(2,)] * 2),
    ],
)
def test_wrong_dimensions_get_the_errors_of_vmap(in_dims, out_dims, shapes):
    with pytest.raises(ValueError, match="vmap"):
        fuse(torch.add, in_dims, out_dims)(*(randn(*shape) for shape in shapes))


def test_the_program_can_be_printed():
    text = fuse(lambda A, x: linalg.solve(A @ A, x).exp(), (None, 0)).program(randn(2, 2), randn(5, 2))
    once, each = text.split("for each item:")
    assert once.count("dot(") == 4
    assert "kernel solve[2x2, 2x1]" in each
    assert each.count("= exp ") == 2
    assert f"# {__file__}:" in each
    assert "linalg.solve(A @ A, x).exp()" in each
