"""Habits of ordinary programs that a trace could miss, each beside torch.vmap."""

import contextlib
import functools
import itertools
import math
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, vmap
from torch.utils.checkpoint import checkpoint

from torch_linalg_ext import fuse, scan, set_fusing, while_loop

from .oracle import assert_agree, gradients, randn


def agrees_after(change, fn, x):
    fused = fuse(fn)
    before = fused(x)
    change()
    assert not torch.equal(before, vmap(fn)(x))
    assert_agree(fused(x), vmap(fn)(x))


def test_an_error_of_a_shared_tensor_that_it_catches():
    K = torch.zeros(2, 2, dtype=torch.float64)

    def item(x):
        try:
            return torch.linalg.cholesky(K) @ x
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(K + torch.eye(2)) @ x

    agrees_after(lambda: K.fill_diagonal_(4), item, randn(3, 2))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, t: x[0, :2] * torch.Tensor([t, t]),
        lambda x, t: x[0, torch.LongTensor([t, 0])],
        lambda x, t: x[0, :2] * torch.tensor(data=[t, t]),
        lambda x, t: x[:, [t, 0]],
    ],
)
def test_a_list_of_shared_numbers(use):
    t = torch.tensor(1)
    agrees_after(lambda: t.fill_(2), lambda x: use(x, t), randn(4, 1, 3))


def test_a_new_attribute_of_a_tensor():
    w = torch.ones(1)
    agrees_after(lambda: setattr(w, "scale", 5.0), lambda x: x * getattr(w, "scale", 1.0), randn(3))


@pytest.mark.filterwarnings("error")
def test_the_parameters_of_a_module(counts):
    model, x = nn.Sequential(nn.Linear(1, 1)).double(), randn(3)
    fused = fuse(lambda x: x * sum(p.sum() for p in model.parameters()))
    assert_agree([fused(x), fused(x)], [x * (model[0].weight[0] + model[0].bias)] * 2)
    assert counts.traces == 1
    agrees_after(
        lambda: setattr(model[0], "bias", None), lambda x: x * len(list(model.parameters())), randn(3)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 3])
def test_parameters_for_each_item(steps, counts):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double(), randn(5, 3)
    weight, weights = model[0].weight, randn(5, 3, 3)

    def item(weight, x):
        def step(x, _):
            return torch.func.functional_call(model, {"0.weight": weight}, (x,)), None

        return scan(step, x, None, length=steps)[0] if steps else step(x, None)[0]

    fused = fuse(item)
    for _ in range(3):
        model[0].bias = nn.Parameter(randn(3))
        assert_agree(fused(weights, x), vmap(item)(weights, x))
    assert counts.traces == 1 and model[0].weight is weight


@pytest.mark.filterwarnings("ignore:fuse")
def test_a_refusal_leaves_swapped_parameters_as_they_were():
    model = nn.Linear(2, 2)
    weight, weights = model.weight, torch.randn(3, 2, 2)

    def item(w):
        y = torch.func.functional_call(model, {"weight": w}, (w[0],))
        return y + torch.add(torch.ones(2), 1, out=torch.empty(2))

    fuse(item)(weights)
    assert model.weight is weight


def test_a_file(tmp_path):
    (path := tmp_path / "gain").write_text("1")
    agrees_after(lambda: path.write_text("5"), lambda x: x * float(path.read_text()), randn(3))


def test_a_shared_tensor_that_stops_being_conjugated():
    held = SimpleNamespace(w=torch.tensor([1j]).conj())
    agrees_after(lambda: setattr(held, "w", held.w.conj()), lambda x: x * held.w.imag, randn(3, 1))


def test_the_dimensions_of_an_inner_fused_function():
    x = randn(3, 2, 2)
    for dim in (0, 1):
        inner = fuse(torch.sin, out_dims=dim)
        assert_agree(fuse(lambda x: inner(x))(x), x.sin().movedim(1, 1 + dim))  # noqa: B023


def resets(x):
    k = 0

    def step(total, y):
        nonlocal k
        k += 1
        return total * (k % 4 != 0) + y, None

    return scan(step, x[0], x)[0]


def iterates(x):
    weights = iter([1.0, 1.0, 2.0, 4.0, 1.0, 1.0])
    return scan(lambda total, y: (total + y * next(weights), None), x[0], x)[0]


def starts_otherwise(x):
    state = SimpleNamespace(gain=10.0)

    def step(k, total):
        gain, state.gain = state.gain, 1.0
        return k + 1, total + gain

    return while_loop(lambda k, _: k < 3, step, (torch.tensor(0), x[0]))[1]


@pytest.mark.parametrize("item", [resets, iterates, starts_otherwise])
def test_a_body_with_side_effects_runs_at_every_step(item):
    x = randn(4, 6)
    with pytest.warns(UserWarning, match="the steps of a loop may differ"):
        assert_agree(fuse(item)(x), torch.stack(list(map(item, x))))


@pytest.mark.filterwarnings("ignore:fuse")
def test_a_body_that_counts_its_calls():
    state = SimpleNamespace(calls=0)

    def step(total, y):
        state.calls += 1
        return total + y, None

    fuse(lambda x: scan(step, x[0], x)[0])(randn(2, 50))
    assert state.calls == 50


@pytest.mark.filterwarnings("ignore:fuse")
@pytest.mark.parametrize("cause", ["a refusal", "its own except"])
def test_draws_are_not_repeated_when_torch_vmap_takes_over(cause):
    def run(way):
        random.seed(1), np.random.seed(1)
        steps, rng = itertools.count(), np.random.default_rng(1)
        held, given = SimpleNamespace(squares=(k * k for k in range(99)), calls=0), iter(range(99))

        def count():
            held.calls += 1
            return held.calls

        def item(A, given):
            drawn = next(steps), next(steps), random.uniform(0, 1), np.random.rand(), rng.normal()
            y = A[0, 0] * torch.tensor([*drawn, next(held.squares), next(given), count()])
            try:
                return y * (A.as_strided((), ()) if cause == "a refusal" else torch.linalg.cholesky(A)[0])
            except torch.linalg.LinAlgError:
                return y

        function = way(item, (0, None))
        results = [function(sign * torch.ones(2, 1, 1), given) for sign in (1, -1, 1, -1, -1)]
        assert type(steps) is itertools.count and type(held.squares).__name__ == "generator"
        return results

    assert_agree(run(fuse), run(vmap))


@pytest.mark.filterwarnings("ignore:fuse")
def test_a_late_failure_repeats_no_side_effect():
    def run(way):
        state, results = SimpleNamespace(calls=0, gains=(1 / k for k in range(14, -1, -1))), []

        def item(x):
            state.calls += 1
            return x * state.calls * next(state.gains, 1) * (1 / (state.calls - 13))

        function = way(item)
        for _ in range(17):
            try:
                results.append(function(torch.ones(1)))
            except ZeroDivisionError:
                results.append(torch.zeros(1))
        return results

    assert_agree(run(fuse), run(vmap))


@pytest.mark.filterwarnings("ignore:fuse")
@pytest.mark.parametrize("of_time", [lambda t: t, math.cos])
def test_a_checkpoint_whose_second_run_takes_another_trace(of_time):
    def derivatives(way):
        grid = functools.cache(lambda: torch.arange(3.0))
        step, y = way(lambda x, t: (x * w * of_time(t) + grid()).sin(), (0, None)), x
        for k in range(1, 8):
            y = checkpoint(lambda y, t: step(y, t).cos(), y, k / 9, use_reentrant=False)
        return gradients(y, [x, w])

    x, w = randn(2, 3).requires_grad_(), randn(3).requires_grad_()
    assert_agree(derivatives(fuse), derivatives(vmap))


@pytest.mark.filterwarnings("ignore:fuse")
@pytest.mark.parametrize("holder", [torch.ones(1), lambda: None])
def test_a_counter_that_it_adds_to_a_tensor_or_a_function(holder):
    def item(x):
        holder.calls = getattr(holder, "calls", 0) + 1
        return x * holder.calls

    fused = fuse(item)
    assert [fused(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]


class SineAsCosine(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.cos if function is torch.sin else function)(*args, **(kwargs or {}))


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:fuse")
@pytest.mark.parametrize(
    ("item", "setting"),
    [
        (lambda x: x + torch.is_inference_mode_enabled(), torch.inference_mode),
        (lambda x: x + torch.are_deterministic_algorithms_enabled(), deterministic),
        (lambda x: x + torch.backends.cudnn.benchmark, lambda: torch.backends.cudnn.flags(benchmark=True)),
        (nn.GELU(), lambda: mock.patch.object(nn.functional, "gelu", lambda x, **_: x)),
        (lambda x: x.norm(), lambda: mock.patch.object(torch.Tensor, "norm", lambda x: x.sum())),
        (lambda x: x.sin(), lambda: mock.patch.object(torch.Tensor, "sin", lambda x: x.cos())),
        (lambda x: torch.sin(x), SineAsCosine),
    ],
)
def test_torchs_own_state(item, setting):
    with torch.no_grad(), contextlib.ExitStack() as stack:
        agrees_after(lambda: stack.enter_context(setting()), item, randn(3, 2))


def test_one_shared_tensor_as_two_arguments():
    x, Q, R = randn(3, 2), randn(2).requires_grad_(), randn(2).requires_grad_()
    fused = fuse(lambda x, Q, R: Q * x + R.sin(), (0, None, None), strict=True)
    for other in (Q, R, Q):
        actual, expected = fused(x, Q, other), Q * x + other.sin()
        assert_agree((actual, gradients(actual, [Q, other])), (expected, gradients(expected, [Q, other])))


@pytest.mark.filterwarnings("ignore:fuse")
def test_a_keywords_container_is_the_callers_own():
    def item(x, state):
        state["calls"] += 1
        return x * state["calls"] * state["gain"]

    fused, state = fuse(item), {"calls": 0, "gain": torch.tensor(2.0)}
    assert [fused(torch.ones(1), state=state).item() for _ in range(3)] == [2, 4, 6]
    assert state["calls"] == 3


def test_as_an_attribute_of_a_class():
    product, x = fuse(lambda x, y: x @ y), randn(2, 2)

    class Settings:
        gain, op = 3.0, product

        @classmethod
        @fuse
        def scaled(cls, x):
            return cls.gain * x

    assert_agree([product(x, x), Settings.op(x, x), Settings.scaled(x)], [*[(x * x).sum(1)] * 2, 3 * x])


class Clipped(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-1, 1)


@pytest.mark.filterwarnings("ignore:fuse")
@pytest.mark.parametrize(
    "item",
    [
        lambda x, w: Clipped.apply(w) * x,
        lambda x, w: Clipped.apply(w.clone().mul_(2)) * x,
        lambda x, w: scan(lambda y, _: (Clipped.apply(w) * y, None), x, None, length=2)[0],
        lambda x, w: Clipped.apply(x * w).mul_(2),
    ],
)
def test_a_backward_that_is_not_linear(item):
    x, w = randn(10, 3).abs(), randn(3).requires_grad_()
    assert_agree(*(torch.autograd.grad(way(item, (0, None))(x, w).sum(), w) for way in (fuse, vmap)))


@pytest.mark.parametrize(
    "item",
    [
        lambda x, A: torch.ones(300, 3) @ A - x,  # which runs once
        lambda x, A: nn.functional.linear(x, A).sin() * (1 + torch.is_autocast_enabled("cpu")),
        lambda x, A: torch.linalg.solve(A + 3 * torch.eye(3), (A @ x).float()),
        lambda x, A: scan(lambda y, _: (y.sin(), A @ y), x, None, length=2)[1],
        lambda x, A: torch.autocast("cpu", enabled=False)(torch.mv)(A, x),
        lambda x, A: torch.nn.functional.linear(x.outer(x), A, bias=A[0]),
        lambda x, A: A.mv(x) * x.dot(x),
    ],
)
def test_autocast(item):
    x, A, fused = torch.rand(2, 3), torch.rand(3, 3).requires_grad_(), fuse(item, (0, None), strict=True)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            results = fused(x, A), vmap(item, (0, None))(x, A)
        assert_agree(*results, ulps=8)
        actual, expected = (torch.autograd.grad(y.sum(), A)[0].to(dtype) for y in results)
        assert_agree(actual, expected, ulps=64 if dtype is None else 4)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo would take any fused attribute for a method")
def test_a_method_that_is_assigned_to_a_finished_class():
    class Model:
        gain = 3.0

    Model.scaled, x = fuse(lambda self, x: self.gain * x, strict=True), randn(2)
    assert_agree(Model().scaled(x), 3 * x)


@pytest.mark.parametrize("transformed", [False, True])
def test_inputs_that_are_edited_before_the_backward_pass(transformed):
    def loss(x, way):
        h = x * 1
        for _ in range(3):
            h += way(h)
            offset.add_(1)
        return h.square().sum()

    def item(h):
        return (h + offset).tanh()

    x, offset, fused = randn(4, 3).requires_grad_(), randn(3), fuse(item, strict=True)
    fused(x).sum().backward()  # from a line that edits nothing
    for _ in range(3):
        found = []
        for way in (fused, vmap(item)):
            offset.fill_(-1)
            if transformed:
                offset = offset.clone()
                found.append(torch.func.grad(lambda x: (y := x * 1).add_(way(y)).square().sum())(x))  # noqa: B023
            else:
                found.append(torch.autograd.grad(loss(x, way), x))
        assert_agree(*found)


@pytest.mark.filterwarnings("ignore:fuse")
def test_a_copy_does_not_hide_its_edit_of_an_argument():
    h = randn(4, 3).requires_grad_() * 1
    expected = 2 * h
    fuse(lambda h: h.mul_(2))(h)
    assert_agree(h, expected)


@pytest.mark.parametrize("count", [4, 30_000])
def test_an_input_whose_data_is_edited_before_the_backward_pass(count):
    x, fused = randn(count, 3).requires_grad_(), fuse(torch.exp, strict=True)
    for _ in range(3):
        y = fused(x)
        x.data.sub_(1)
        assert_agree(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("edit", ["in place", "data", "batch norm", "numpy", "expanded"])
def test_a_line_that_starts_to_edit_an_input_after_its_first_backward_pass(edit):
    def gradients(way):
        norm, w, buffer = torch.nn.BatchNorm1d(3).double(), start.clone().requires_grad_(), x.numpy().copy()
        mapped, found = way(lambda h: (h + w - norm.running_mean).tanh()), []
        for step in range(3):
            h = {"numpy": torch.from_numpy(buffer), "expanded": norm.running_var.expand_as(x)}.get(
                edit, x[:4] * 1
            )
            y = mapped(h)
            if step:
                {
                    "in place": functools.partial(h.add_, y),
                    "data": lambda: w.data.add_(1),
                    "batch norm": lambda: norm(x + 1),
                    "numpy": lambda: buffer.fill(1),
                    "expanded": lambda: norm.running_var.add_(1),
                }[edit]()
            found += torch.autograd.grad(y.sum(), w)
        return found

    x, start = randn(30_000, 3), randn(3)
    assert_agree(gradients(functools.partial(fuse, strict=True)), gradients(vmap))


def test_one_layer_whose_second_caller_edits_a_large_input():
    def gradient(mapped):
        def layer(h):
            return mapped(h)

        torch.autograd.grad(layer(x).sum(), x)
        h = x * 1
        h += layer(h)
        return torch.autograd.grad(h.sum(), x)

    x = randn(30_000, 3).requires_grad_()
    assert_agree(gradient(fuse(torch.tanh, strict=True)), gradient(vmap(torch.tanh)))


class Labelled(torch.Tensor):
    pass


class InDegrees(torch.Tensor):
    def sin(self):
        return torch.sin(self.deg2rad())


@pytest.mark.parametrize("kind", [Labelled, InDegrees])
@pytest.mark.parametrize("place", [0, 1])
def test_tensor_subclasses(kind, place):
    def item(x, w):
        return (x * w).sin()

    args = [randn(4, 3), randn(3)]
    args[place] = args[place].as_subclass(kind)
    with (
        pytest.warns(match="a shared InDegrees") if place and kind is InDegrees else contextlib.nullcontext()
    ):
        actual = fuse(item, (0, None))(*args)
    expected = vmap(item, (0, None))(*args)
    assert type(actual) is type(expected)
    assert_agree(actual, expected)


@pytest.mark.parametrize("function", [torch.linalg.pinv, torch.linalg.matrix_rank])
def test_a_cut_off_in_float32_for_16_bit_matrices(function):
    A, cut_off = randn(4, 3, 2).bfloat16(), torch.tensor(0.5)
    actual = fuse(lambda A: function(A, atol=cut_off), strict=True)(A)
    assert_agree(actual, function(A.float(), atol=cut_off).to(actual.dtype), ulps=2)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_a_line_that_edits_no_input_stops_copying_them(runs_backward):
    x, fused, saved = randn(30_000, 3).requires_grad_(), fuse(torch.sin, strict=True), []
    for _ in range(3):
        y = fused(x)
        saved.append(y.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr())
        if runs_backward:
            y.sum().backward()
        del y
    assert saved == [False, True, True]


@contextlib.contextmanager
def double_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_default_dtype_of_the_call():
    def item(x):
        return x * (torch.arange(1, 3) / 3) + torch.full((2,), 0.1) * x

    x = randn(3, 2).requires_grad_()
    fuse(item)(x)
    with double_by_default():
        actual, expected = fuse(item)(x), vmap(item)(x)
    assert_agree((actual, gradients(actual, [x])), (expected, gradients(expected, [x])), ulps=4)


def test_a_constant_from_inference_mode():
    with torch.inference_mode():
        offset = randn(2)
    x = randn(3, 2).requires_grad_()
    assert_agree(gradients(fuse(lambda x: (x + offset).sin())(x), [x]), gradients((x + offset).sin(), [x]))


@pytest.mark.filterwarnings("ignore:fuse")
def test_gradients_that_it_enables_itself():
    w = randn(1).requires_grad_()
    with torch.no_grad():
        y = fuse(torch.enable_grad()(lambda x: x * w))(torch.ones(3))
    assert torch.autograd.grad(y.sum(), w)[0] == 3


def test_a_pullback():
    def item(x):
        y, pull_back = torch.func.vjp(lambda x: (w * x).sin() * x.sum(), x)
        return pull_back(y)[0] + pull_back(x)[0]

    x, w = randn(3, 2).requires_grad_(), randn(2).requires_grad_()
    assert_agree(*((y, gradients(y, [x, w])) for y in (fuse(item, strict=True)(x), vmap(item)(x))))


def test_vectorized_jacobians():
    def item(x):
        return x.sin() * x.sum()

    functional, x = torch.autograd.functional, randn(3, 2)
    assert_agree(*(functional.jacobian(way(item), x, vectorize=True) for way in (fuse, vmap)))
    sums = [lambda x: fuse(item)(x).sum(), lambda x: vmap(item)(x).sum()]
    assert_agree(*(functional.hessian(total, x, vectorize=True) for total in sums))


def test_the_debugging_switch_runs_what_vmap_cannot():
    def item(x, gain):
        y = torch.zeros(2, dtype=x.dtype)
        y[0] = x * gain
        return y, y

    x = randn(3)
    with set_fusing(False):
        actual = fuse(item, out_dims=(1, "sum"))(x, gain=2.0)
    expected = torch.stack([2 * x, 0 * x])
    assert_agree(actual, (expected, expected.sum(1)))


def test_a_wide_layer_is_left_to_blas():
    model, x = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()).double(), randn(9, 3)
    fused, learned = fuse(model, strict=True), list(model.parameters())
    assert_agree(*((y, gradients(y, learned)) for y in (fused(x), model(x))))
    assert fused.program(x).count("for all items, in eager mode") == 1


def test_a_compiled_function_whose_static_method_closes_over_a_tensor():
    class Helper:
        @staticmethod
        def scaled(x):
            return x * w

    x, w, fused = randn(4, 3), randn(3), fuse(lambda x: Helper.scaled(x), strict=True)
    assert_agree(torch.compile(lambda x: fused(x), backend="eager", fullgraph=True)(x), x * w)
