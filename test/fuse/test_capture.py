"""A fused function returns what torch.vmap would now, and leaves the user's objects as that would."""

import copy
import cProfile
import dataclasses
import functools
import io
import math
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import distributions, nn

from torch_linalg_ext import fuse, linalg, scan, set_fusing

from .oracle import assert_agree, definite, gradients, randn

GAIN = 2.0


class Parent:
    dt = 0.1


class Child(Parent):
    def __init__(self):
        self.gain = GAIN

    @staticmethod
    def scaled(x):
        return x * GAIN


@dataclasses.dataclass
class Pose:
    R: torch.Tensor
    scale: float = 1.0

    def __matmul__(self, x):
        return self.R @ x * self.scale


def changes(monkeypatch):
    """Functions, each with something that changes its result."""
    box = types.SimpleNamespace(
        prior=distributions.Normal(randn(3), 1.0), pose=Pose(randn(3, 3)), act=torch.sin
    )
    gains, p, cfg, key = [1.0, 2.0], np.ones(3), {}, ["dt"]
    net = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(), nn.Linear(3, 3)).double()
    scale, mask = torch.tensor(2.0), torch.tensor([True, False, True])
    table = functools.lru_cache(lambda n: torch.full((n,), GAIN))

    def set_gain():
        monkeypatch.setitem(globals(), "GAIN", GAIN + 1)

    return {
        "a distribution": (
            lambda x: box.prior.log_prob(x),
            lambda: setattr(box, "prior", distributions.Laplace(randn(3), 2.0)),
        ),
        "one like it": (
            lambda x: box.prior.log_prob(x),
            lambda: setattr(box, "prior", distributions.Normal(randn(3), 3.0)),
        ),
        "an operator": (lambda x: box.pose @ x, lambda: setattr(box, "pose", Pose(randn(3, 3), 2.0))),
        "a function": (lambda x: box.act(x), lambda: setattr(box, "act", torch.cos)),
        "a list": (lambda x: x * sum(gains), lambda: gains.append(3.0)),
        "an array": (lambda x: x * p[0], lambda: p.fill(2)),
        "an array as a tensor": (lambda x: x * torch.from_numpy(p), lambda: p.fill(2)),
        "a key": (lambda x: x * cfg.get("gain", 1.0), lambda: cfg.update(gain=3.0)),
        "an attribute": (lambda x: x * getattr(box, "gain", 1.0), lambda: setattr(box, "gain", 3.0)),
        "a computed name": (
            lambda x: x * getattr(Child, key[0][:2]),
            lambda: monkeypatch.setattr(Parent, "dt", 0.3),
        ),
        "a layer": (net, lambda: net.__setitem__(1, nn.Tanh())),
        "a layer's setting": (net, lambda: setattr(net[1], "negative_slope", 0.5)),
        "a new layer": (net, lambda: net.append(nn.Tanh())),
        "a hook": (net, lambda: net[0].register_forward_hook(lambda module, args, y: 2 * y)),
        "a parametrization": (
            net,
            lambda: nn.utils.parametrize.register_parametrization(net[2], "weight", nn.Softplus()),
        ),
        "an inherited attribute": (lambda x: x * Child.dt, lambda: monkeypatch.setattr(Parent, "dt", 0.3)),
        "one that shadows it": (
            lambda x: x * Child.dt,
            lambda: monkeypatch.setattr(Child, "dt", 0.3, raising=False),
        ),
        "a static method": (lambda x: Child.scaled(x), set_gain),
        "a constructor": (lambda x: x * Child().gain, set_gain),
        "a cache": (lambda x: x * table(3), lambda: (set_gain(), table.cache_clear())),
        "an item": (lambda x: x * scale.item() if scale > 0 else -x, lambda: scale.add_(1)),
        "a branch on a tensor": (lambda x: x if (scale - 1).sum() > 0 else -x, lambda: scale.neg_()),
        "a mask": (lambda x: x[mask].sum(), lambda: mask.logical_not_()),
        "a transform": (torch.func.jacrev(net), lambda: setattr(net[1], "negative_slope", 0.5)),
        "a loop's body": (
            lambda x: scan(lambda c, y: (c * Child.dt + y, c), x[0], x)[0],
            lambda: monkeypatch.setattr(Parent, "dt", 0.3),
        ),
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", changes(None))
def test_a_change_between_two_calls(name, monkeypatch, counts):
    (fn, change), x = changes(monkeypatch)[name], randn(20, 3)
    fused = fuse(fn, strict=True)
    for _ in range(2):
        before = fused(x)
    traces = counts.traces
    assert_agree(fused(x), torch.vmap(fn)(x))
    assert counts.traces == traces
    change()
    assert_agree(fused(x), torch.vmap(fn)(x))
    assert not torch.allclose(fused(x), before)


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: np.random.rand(), "np.random"),
        (lambda: time.perf_counter() % 1, "time.perf_counter"),
        (lambda: next(COUNTER) / 7, "COUNTER"),
    ],
)
def test_what_cannot_be_watched_is_traced_at_every_call_and_compiled_twice(draw, cause, counts):
    fused, x = fuse(lambda x: x * draw() + torch.tensor([draw(), 1.0])[0], strict=True), torch.ones(2)
    with pytest.warns(UserWarning, match=f"traced at every call.*{cause}.*pass the result in") as caught:
        results = {fused(x)[0].item() for _ in range(12)}
    assert (len(results), len(caught), counts.lowerings) == (12, 1, 2)


COUNTER = iter(range(10**6))


@pytest.mark.filterwarnings("ignore:.*traced at every call")
def test_side_effects_on_what_it_reads_happen_once_for_each_call():
    def run(transform):
        state = types.SimpleNamespace(
            calls=0, decay=torch.ones(3), history=[torch.ones(())], steps=torch.zeros(()), array=np.zeros(1)
        )

        def item(x):
            y = x * state.calls * state.decay * state.history[0] + state.steps + state.array[0]
            state.calls += 1
            state.decay, state.history[0] = state.decay * 0.9, state.history[0] + 1
            state.steps += 1
            state.array += 2
            return y + state.steps

        function = transform(item)
        return [function(x) for _ in range(12)], torch.tensor([state.calls, state.steps, *state.array])

    x = randn(2, 3)
    assert_agree(run(lambda fn: fuse(fn, strict=True)), run(torch.vmap))


def test_a_side_effect_is_not_repeated_when_torch_vmap_takes_over():
    calls = []
    fused = fuse(lambda x: calls.append(1) or x.clone().as_strided((1,), (1,)))
    with pytest.warns(UserWarning, match="runs through torch.vmap"):
        fused(randn(2, 3))
    assert calls == [1]


class Whitener:
    def __init__(self, covariance):
        self.covariance = covariance

    @functools.cached_property
    def factor(self):
        return torch.linalg.cholesky(self.covariance)


@pytest.mark.filterwarnings("error")
def test_caches_that_it_fills_hold_the_truth(counts):
    whitener, x = Whitener(definite(3).requires_grad_()), randn(4, 3)
    categorical, grid = (
        distributions.Categorical(torch.tensor([0.2, 0.3, 0.5])),
        functools.cache(lambda n: torch.arange(n) * 0.5),
    )
    fused = fuse(lambda x: whitener.factor @ x + categorical.logits + grid(3), strict=True)
    results = [fused(x) for _ in range(5)]
    factor = torch.linalg.cholesky(whitener.covariance)
    assert_agree(
        (whitener.factor, categorical.logits, grid(3)),
        (factor, categorical.probs.log(), torch.tensor([0, 0.5, 1])),
    )
    expected = x @ factor.T + categorical.probs.log() + torch.tensor([0, 0.5, 1])
    assert_agree(
        (results, gradients(results[-1], [whitener.covariance])),
        ([expected] * 5, gradients(expected, [whitener.covariance])),
    )
    assert counts.traces == 2


def test_a_cache_that_it_fills_under_a_transform():
    def loss(covariance, transform):
        whitener = Whitener(covariance)
        function = transform(lambda x: whitener.factor @ x)
        return function(x).sum() + function(x).square().sum() + whitener.factor.sum()

    x, covariance = randn(4, 3), definite(3)
    assert_agree(
        *(
            torch.func.grad(loss)(covariance, transform)
            for transform in (functools.partial(fuse, strict=True), torch.vmap)
        )
    )


def test_no_false_number_leaves_a_trace(capsys):
    kept = []

    def item(x):
        filled = torch.zeros(3, dtype=x.dtype)
        filled[0] = x[0]
        print(x, f"{x[0]:.2f}", filled, torch.func.grad(lambda y: print(y) or y.sum())(x))
        kept.append(x * 2)
        return filled

    fuse(item, strict=True)(randn(2, 3))
    assert capsys.readouterr().out.count("<traced float64") == 5
    with pytest.raises(RuntimeError, match="escaped from the trace"):
        kept[0] + 1


def test_one_switch_runs_it_in_eager_mode(capsys):
    fused, x = fuse(lambda x: print(x) or x * 2), torch.tensor([[1.25], [3.5]])
    with set_fusing(False):
        assert_agree([fused(x), fused(x)], [2 * x, 2 * x])
    assert capsys.readouterr().out.count("3.5000") == 2
    fused(x)
    assert "3.5" not in capsys.readouterr().out


def step(x, dt):
    assert dt > 0
    F = torch.tensor([[1, dt], [0, 1]], dtype=x.dtype)
    y = scan(lambda c, _: (c + dt / 2 * c.sin(), None), F @ x, None, length=2)[0].clamp(max=1 / dt)
    y[0] = dt**2
    return torch.where(x > dt, 1 - dt, y) / dt + dt**y + x[0].float() * dt


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["argument", "attribute", "variable", "numpy"])
def test_a_number_that_keeps_changing_becomes_an_input(place, counts):
    x, settings, dt = randn(9, 2), types.SimpleNamespace(), 0.0
    fn = {"attribute": lambda x, _: step(x, settings.dt), "variable": lambda x, _: step(x, dt)}.get(
        place, step
    )
    fused = fuse(fn, (0, None), strict=True)
    for dt in np.linspace(0.1, 0.9, 20) if place == "numpy" else [0.1 + k / 23 for k in range(20)]:
        settings.dt = dt
        assert_agree(fused(x, dt), torch.vmap(step, (0, None))(x, dt), ulps=10**10)
        assert type(settings.dt) is type(dt)
    assert counts.traces == 3
    settings.dt = dt = -1.0
    with pytest.raises(AssertionError):
        fused(x, dt)


@pytest.mark.filterwarnings("ignore:.*traced at every call")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, t: x * math.sin(t),
        lambda x, t: x * t if t < 1.4 else x + int(t),
        lambda x, t: x[round(t) % 3] * (type(t) is float) + t,
    ],
)
def test_a_number_that_python_reads(fn, counts):
    fused, x = fuse(fn, (0, None), strict=True), randn(4, 3)
    for k in range(30):
        assert_agree(fused(x, k / 10), torch.vmap(fn, (0, None))(x, k / 10))
    assert counts.lowerings <= 8


def test_a_parameter_that_no_used_output_depends_on_gets_no_gradient():
    a, b, x = randn(3).requires_grad_(), randn(3).requires_grad_(), randn(4, 3)
    used, _, constant = fuse(lambda x: (a * x, b * x, x * b.detach()), strict=True)(x)
    used.sum().backward()
    assert b.grad is None and not constant.requires_grad
    assert_agree(a.grad, x.sum(0))


def test_its_own_except_runs():
    def factor(A):
        try:
            return torch.linalg.cholesky(A)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(A + 10 * torch.eye(2))

    A, fused = definite(4, 2), fuse(factor, strict=True)
    assert_agree(fused(A), torch.linalg.cholesky(A))
    A[2] = -torch.eye(2)
    assert_agree(fused(A), torch.vmap(factor)(A))


@pytest.mark.filterwarnings(
    "ignore:Anomaly Detection", "ignore:Error detected", "ignore:(?s).*Previous calc", "error:fuse"
)
def test_anomaly_mode_fuses_and_names_the_op():
    def item(x):
        y = torch.func.grad(lambda z: z.sin().sum())(x) * x
        return y.square().sum().sqrt()

    fused, x = fuse(item, strict=True), randn(6, 3).requires_grad_()
    with torch.autograd.detect_anomaly():
        assert_agree(gradients(fused(x), [x]), gradients((x.cos() * x).norm(dim=1), [x]))
        line = item.__code__.co_firstlineno + 2
        with pytest.raises(
            RuntimeError, match=rf"(?s)Batch element 4\): the derivative of aten.pow.* nan.*{__file__}:{line}"
        ):
            fused(x * (torch.arange(6) != 4)[:, None]).sum().backward()


def test_it_traces_in_the_callers_thread_and_holds_no_lock():
    lock, inside, go_on = threading.RLock(), threading.Event(), threading.Event()

    def waits(x):
        inside.set()
        go_on.wait(60)
        return x

    def locks(x):
        with lock:
            return x * 2

    other = threading.Thread(target=fuse(waits), args=(torch.ones(2),))
    other.start()
    try:
        inside.wait(60)
        with lock:
            assert fuse(locks, strict=True)(torch.ones(2)).tolist() == [2, 2]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
            child = multiprocessing.get_context("fork").Process(
                target=fuse(lambda x: x + 1), args=(torch.ones(2),)
            )
            child.start()
        child.join(60)
        assert child.exitcode == 0
    finally:
        go_on.set()
        other.join()


def test_ctrl_c_stops_a_trace_and_leaves_nothing_behind():
    def interrupted(x):
        torch.func.grad(lambda y: y.sum())(x)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), torch.no_grad():
        fuse(interrupted)(randn(2, 3))
    assert sys.getprofile() is None and torch.is_grad_enabled()
    assert type(torch.ones(2).requires_grad_() * 2) is torch.Tensor


def test_a_first_call_after_the_main_thread_has_ended():
    script = """
import threading, torch, torch_linalg_ext
def late():
    threading.main_thread().join()
    print(torch_linalg_ext.fuse(torch.neg, strict=True)(torch.ones(2)).tolist())
threading.Thread(target=late).start()
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
        == "[-1.0, -1.0]\n"
    )


def test_a_profiler_goes_on_through_a_trace(counts):
    def later():
        pass

    gains, x = [2.0], torch.ones(2)
    fused = fuse(lambda x: x * sum(gains), strict=True)
    with cProfile.Profile() as profile:
        assert [fused(x).tolist(), fused(x).tolist(), gains.append(1.0), fused(x).tolist()] == [
            [2, 2],
            [2, 2],
            None,
            [3, 3],
        ]
        later()
    assert counts.traces == 2 and later.__code__ in [entry.code for entry in profile.getstats()]


class Model(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.layer, self.style, self.calls = nn.Linear(3, 3).double(), style, 0
        self.kept = fuse(self.item, strict=True)

    def item(self, x, scale=1.0):
        return linalg.solve(self.layer.weight + 3 * torch.eye(3), self.layer(x)) * scale

    @fuse
    def method(self, x):
        return self.item(x)

    listed = fuse(item, (None, 0, None))

    def forward(self, x):
        self.calls += 1
        styles = {
            "attribute": self.kept,
            "method": self.method,
            "in_dims": lambda x: self.listed(x, 1.0),
            "new": lambda x: fuse(self.item, strict=True)(x),
            "closure": lambda x: fuse(lambda y: self.item(y), strict=True)(x),
        }
        return styles[self.style](x)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("style", ["attribute", "method", "in_dims", "new", "closure"])
def test_it_lives_in_a_model_as_a_method_does(style, counts):
    model, x = Model(style), randn(4, 3)
    model(x)
    for duplicate in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved):
        twin = duplicate(model)
        twin.layer.reset_parameters()
        actual, expected, weights = twin(x), torch.vmap(twin.item)(x), list(twin.parameters())
        assert_agree((actual, gradients(actual, weights)), (expected, gradients(expected, weights)))
    assert counts.traces == 1


@fuse
def doubled(x):
    return 2 * x


def test_a_decorated_function_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled


@pytest.mark.filterwarnings("error:fuse")
@pytest.mark.parametrize("name", ["a list", "an array", "a layer", "an operator", "a static method"])
def test_a_change_between_two_compiled_calls(name, monkeypatch):
    torch.compiler.reset()
    (fn, change), x = changes(monkeypatch)[name], randn(4, 3)
    fused, graphs = fuse(fn, strict=True), []
    compiled = torch.compile(
        lambda x: fused(x) + 1, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    assert_agree([compiled(x), compiled(x)], [torch.vmap(fn)(x) + 1] * 2)
    assert len(graphs) == 1 and "_fused" in graphs[0]
    change()
    assert_agree(compiled(x), torch.vmap(fn)(x) + 1)


@pytest.mark.filterwarnings("ignore:fuse")
def test_compiled_code_that_changes_what_it_reads():
    model, gains = Model("method"), [1.0]
    model.shift = torch.zeros(3)
    fused = fuse(lambda x: x * sum(gains) + model.shift)

    def whole(x):
        model.shift = x.mean(0)
        first = fused(model(x))
        gains.append(2.0)
        second = fused(x)
        gains.pop()
        return first + second

    compiled = torch.compile(whole, backend="eager")
    for x in (randn(4, 3), randn(4, 3)):
        assert_agree(compiled(x), torch.vmap(model.item)(x) + 3 * x + 2 * x.mean(0))
