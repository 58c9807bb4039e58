"""All that a program can see besides values: memory, gradients' paths, modes and errors."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
from routing import enabled
from torch.utils.checkpoint import checkpoint

import torch_linalg_ext
from torch_linalg_ext._dispatch import private

from .oracle import check, compiled, fused_ops, randn

pytestmark = pytest.mark.usefixtures("fuses_all")


def edits_its_argument(x, y):
    before = x.sin() + y
    x[:, 0] += 1
    return before, x.cos() * y, x[:, 1]


def edits_what_another_region_has_read(x, y):
    z = x * y
    row, total = z[0], z.cumsum(0).sin()
    z[:, 1] = 7
    return row, total, z


def edits_through_a_view_of_columns(x, y):
    z = (x.T.contiguous() * 2).T + 1
    z.T.view(-1)[:2] = 5
    w = y.unflatten(0, (-1, 1)).expand(-1, 3, -1).contiguous().mT * 2
    w.mT.view(-1, 9)[:, 1] = 5
    return z, w


def returns_views(x, y):
    z = x * y
    return z, z[:, 1:], z.T, (y * 2).T.contiguous().T, x.detach(), x.expand(2, -1, -1)


def stops_gradients(x, y):
    with torch.no_grad():
        z = y.sin()
    w = x.clone()
    w[:, 0] = y[:, 1]
    return z * 2, y.detach() * y, y.argmax(-1) * x[:, 0], y.max(-1).indices * 1.5, w.detach() * 2


def draws_random_numbers(x, y):
    z = (x * y).sin()
    first = torch.rand_like(z)
    second = torch.randn(3).double()
    return torch.nn.functional.dropout(z * first) + second


def reshapes_in_place(x, y):
    z = x * y
    before = z.sum(-1)
    z.t_()
    return before.sin(), z.sum(-1), torch.add(x, 1, out=torch.empty(0).double()).cos()


def reads_values(x, y):
    z = (x * y).sin()
    return z[z[:, 0] > 0].cos() * 2 if z.sum() < 100 else z


class Straight(torch.autograd.Function):
    """Its derivative is not that of its forward pass."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x * 3).round()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


def has_its_own_derivative(x, y):
    return Straight.apply(y * x).sin()


def has_a_checkpoint(x, y):
    return (
        checkpoint(
            lambda z: torch.linalg.det(z[:, None] * z[..., None] + torch.eye(3)), x * y, use_reentrant=False
        )
        * 2
    )


def has_random_numbers_in_a_checkpoint(x, y):
    return checkpoint(lambda z: torch.nn.functional.dropout(z) * y, x * y, use_reentrant=False).cos()


def edits_the_result_of_an_idle_dropout(x, y):
    z = x - y
    same, part = torch.nn.functional.dropout(z, training=False), torch.dropout((x + y)[:, 1:], 0.0, True)
    same += 1
    part.contiguous().add_(1)
    return z.sin(), part * 2, torch.nn.functional.dropout(x, 0.0).mul_(2)


def picks_among_ties(x, y):
    return (x.round()[..., None] * y.round()[:, None]).flatten(1).topk(4)


def has_transforms(x, y):
    return torch.vmap(torch.func.grad(lambda z: z.sin().prod()))(x * y) * y.cos()


def is_complex(x, y):
    z = torch.complex(x, y)
    return torch.view_as_real(z.conj() * z.exp()).sum(-1), z.conj(), z.mH.resolve_conj(), z.imag * 2


@pytest.mark.parametrize(
    "function",
    [
        edits_its_argument,
        edits_what_another_region_has_read,
        edits_through_a_view_of_columns,
        returns_views,
        stops_gradients,
        draws_random_numbers,
        reshapes_in_place,
        reads_values,
        has_its_own_derivative,
        has_a_checkpoint,
        has_random_numbers_in_a_checkpoint,
        edits_the_result_of_an_idle_dropout,
        picks_among_ties,
        has_transforms,
        is_complex,
    ],
)
def test_a_function_that(function):
    assert check(function, randn(40, 3, grad=False), randn(40, 3)).regions


def test_arguments_that_come_to_share_memory():
    def function(x, y):
        before = y * 2
        x.add_(1)
        return before + y * 3

    run = compiled(function)
    run(torch.zeros(40, 3), torch.zeros(40, 3))
    x = torch.zeros(40, 3)
    assert run(x, x.view(40, 3)).unique().tolist() == [3]


def test_an_argument_may_be_edited_before_the_backward_pass():
    def gradient(function, x):
        state = x * 2
        state += function(state)
        return torch.autograd.grad(state.sum(), x)

    def function(state):
        return (state[:, 1:] - state[:, :1]).sin().sum(-1, True)

    x = randn(40, 3)
    torch.testing.assert_close(gradient(compiled(function), x), gradient(function, x))


@pytest.mark.parametrize("rows", [20, 1000])
def test_parameters_and_tables_may_be_edited_before_the_backward_pass(rows):
    def gradients(run, *given):
        inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in given]
        y = run(*inputs)
        with torch.no_grad():
            for x in inputs:
                x += 1
        return torch.autograd.grad(y.sum(), inputs[:3])

    def function(x, bias, learned, bank):
        return (x + bias + learned[index] + bank[index]).sin()

    index, inputs = (
        torch.arange(40) % 20,
        (randn(40, 3), randn(3), randn(rows, 3), randn(rows, 3, grad=False)),
    )
    with torch_linalg_ext.report() as report:
        torch.testing.assert_close(gradients(compiled(function), *inputs), gradients(function, *inputs))
    assert fused_ops(report).count("getitem") == (2 if rows == 20 else 1)


def test_unrelated_results_have_backward_passes_of_their_own():
    def function(x, actor, critic):
        features = x.sin()
        return (features @ actor).tanh(), (features * critic).exp().mean()

    inputs = randn(40, 3, grad=False), randn(3, 3), randn(3)
    with torch_linalg_ext.report() as report:
        actual, expected = (
            [torch.autograd.grad(y.sum(), x) for y, x in zip(run(*inputs), inputs[1:], strict=True)]
            for run in (compiled(function), function)
        )
    torch.testing.assert_close(actual, expected)
    assert not report.boundaries


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_backward_pass_inside_a_compiled_function_is_not_traced():
    def step(A):
        torch.linalg.det(torch.linalg.inv(A * 2)).sum().backward()
        return A.grad

    A = (randn(40, 3, 3) + 5 * torch.eye(3)).detach()
    with torch_linalg_ext.report() as report:
        actual = compiled(step)(A.clone().requires_grad_())
    torch.testing.assert_close(actual, step(A.requires_grad_()))
    assert len(report.regions) == 1


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_of_layers_in_training(is_reentrant):
    def outcome(compiler):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.BatchNorm1d(3)).double()
        x = randn(40, 3)
        compiler(lambda x: checkpoint(layers, x * 2, use_reentrant=is_reentrant).sin())(x).sum().backward()
        return x.grad, layers[1].weight.grad, layers.state_dict()

    torch.testing.assert_close(outcome(compiled), outcome(lambda function: function))


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := (x * 2).exp())
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * 2


class OnlyOnce(Exponential):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * 2


class WithShortcut(Exponential):
    @staticmethod
    def backward(ctx, g):
        (y,) = ctx.saved_tensors
        return g * 2 * (y if torch.is_grad_enabled() else y.detach())


class WithAnother(Exponential):
    @staticmethod
    def backward(ctx, g):
        return g * Straight.apply(ctx.saved_tensors[0])


def second_derivative(function, x):
    (g,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return torch.autograd.grad(g.square().sum(), x)


def test_a_functions_backward_pass_is_differentiated():
    x = randn(40, 3)
    actual = second_derivative(compiled(lambda x: Exponential.apply(x.sin()) * x, fullgraph=True), x)
    torch.testing.assert_close(actual, second_derivative(lambda x: (x.sin() * 2).exp() * x, x))


class Inverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, A):
        ctx.save_for_backward(X := torch.linalg.inv(A))
        return X

    @staticmethod
    def backward(ctx, g):
        (X,) = ctx.saved_tensors
        return -X.mT @ g @ X.mT.mH.mT


def test_a_function_that_transposes_what_it_has_saved():
    A = randn(40, 3, 3) + 5 * torch.eye(3)
    actual = second_derivative(compiled(lambda A: Inverse.apply(A * 2).sin(), fullgraph=True), A)
    torch.testing.assert_close(actual, second_derivative(lambda A: torch.linalg.inv(A * 2).sin(), A))


def test_a_functions_saved_output_is_watched_and_freed():
    y = compiled(lambda x: Exponential.apply(x.sin()), fullgraph=True)(randn(40, 3))
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = weakref.ref(y)
    gc.collect()
    assert y() is None


@pytest.mark.parametrize("kind", [OnlyOnce, WithShortcut, WithAnother])
def test_a_backward_pass_that_minds_grad_mode_is_not_differentiated(kind):
    def function(x):
        return kind.apply(x.sin()) * x

    check(function, randn(40, 3), run=(run := compiled(function)))
    with pytest.raises(RuntimeError, match="may set or read the grad mode"):
        second_derivative(run, randn(40, 3))


def test_a_returned_tensor_gets_the_gradient_of_what_follows_it():
    def function(x):
        y = x.sin() * 2
        part = (y * y)[:, 1:]
        return y, part, part.cos().sum(-1) + y.sum(-1)

    x = randn(40, 3)
    actual, expected = (
        torch.autograd.grad(z.sum(), rest) for *rest, z in (compiled(function)(x), function(x))
    )
    torch.testing.assert_close(actual, expected)


def test_a_hook_sees_the_whole_gradient():
    def function(x):
        z = x.sin()
        w = z * 2
        z.register_hook(lambda g: g * 3)
        return w.cos() + z

    check(function, randn(40, 3))


def test_results_can_be_edited_and_differentiated_twice():
    def loss(function, A):
        y = function(A)
        y[..., 0] *= 2
        (g,) = torch.autograd.grad(y.square().sum(), A, create_graph=True)
        return torch.autograd.grad(g.sin().sum(), A)

    def function(A):
        return torch.linalg.inv(A + 5 * torch.eye(3)) * 2

    A = randn(2, 20, 3, 3)
    torch.testing.assert_close(loss(compiled(function), A), loss(function, A))


def test_a_module_in_training():
    class Rotations(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.BatchNorm1d(9))

        def forward(self, x):
            before = self.layers[1].running_mean * 2
            A = self.layers(x.sin()).view(-1, 3, 3)
            return torch.linalg.matrix_exp(A - A.mT).flatten(1) + before + self.layers[1].running_mean

    models, x = [Rotations().double(), Rotations().double()], randn(40, 3)
    models[1].load_state_dict(models[0].state_dict())
    with torch_linalg_ext.report() as report:
        outputs = [run(x) for run in (compiled(models[0], fullgraph=True), models[1]) for _ in range(2)]
    gradients = [
        torch.autograd.grad(y.sin().sum(), list(m.parameters()))
        for y, m in zip(outputs[1::2], models, strict=True)
    ]
    torch.testing.assert_close((outputs[:2], gradients[0]), (outputs[2:], gradients[1]))
    assert "linalg_matrix_exp" in fused_ops(report)


def test_autocast_outside_and_inside():
    def function(A):
        B = (A @ A) * 0.5
        with torch.autocast("cpu", enabled=False):
            C = A @ A.mT
        return B, C, C @ A

    A = torch.randint(-2, 3, (40, 3, 3)).float().requires_grad_()  # so that 16 bits are exact
    with torch.autocast("cpu", torch.bfloat16), torch_linalg_ext.report() as report:
        torch.testing.assert_close(compiled(function)(A), function(A), rtol=0, atol=0)
    assert fused_ops(report).count("matmul") == 3


@pytest.mark.parametrize("mode", [torch.inference_mode, torch_linalg_ext.override, enabled])
def test_inside_a_mode(mode):
    def function(A):
        return torch.linalg.solve(A, A.mT @ A).reshape(-1, 9) * 2

    A = randn(40, 3, 3) + 5 * torch.eye(3)
    with mode(), torch_linalg_ext.report() as report:
        actual = compiled(function)(A)
    torch.testing.assert_close(actual, function(A))
    assert len(fused_ops(report)) == 4


def test_a_matrix_that_fails_gets_torchs_result_or_error():
    def function(A):
        L, info = torch.linalg.cholesky_ex(A * 2)
        return L.nan_to_num(), info, torch.linalg.det(A) + 1

    A = torch.eye(3).double().repeat(40, 1, 1)
    A[7, 1, 1], A[9, 2, 0] = -1, torch.inf
    assert not check(function, A).boundaries
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 7\).*not positive-definite"):
        compiled(lambda A: torch.linalg.cholesky(A * 2))(A)


def test_the_rest_can_go_to_inductor(monkeypatch):
    """Its C++ compiler takes too long for every run, so the graph is otherwise only traced as it would be."""
    if not os.environ.get("TORCH_LINALG_EXT_LONG"):
        monkeypatch.setattr(private, "by_inductor", torch._dynamo.lookup_backend("aot_eager"))

    def function(A, x):
        B = torch.linalg.inv(A + 5 * torch.eye(3)) @ x.sin()
        return (B.roll(1, 0) * x).sum(), x.cos(), torch.linalg.det(B.flip(1))

    run = compiled(function, options={"rest": "inductor"}, dynamic=True)
    for count in (40, 7):
        assert "linalg_inv" in fused_ops(
            check(function, randn(count, 5, 3, 3), randn(5, 3, 3, grad=False), run=run)
        )


@pytest.mark.parametrize("settings", [{"options": {"rest": "triton"}}, {"mode": "max-autotune"}])
def test_a_wrong_option_is_named(settings):
    with pytest.raises(Exception, match=r"ValueError.*(triton|mode)"):
        compiled(torch.sin, **settings)(torch.ones(3))


def test_importing_registers_the_backend_without_dynamo():
    code = (
        "import sys, torch, torch_linalg_ext; assert 'torch._dynamo' not in sys.modules;"
        "print(torch._dynamo.lookup_backend('torch_linalg_ext').__module__)"
    )
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert printed.strip() == "torch_linalg_ext._backend.registration"
