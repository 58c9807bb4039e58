import collections
import contextlib
import re
import subprocess
import sys
import threading

import kornia
import pytest
import roma
import torch
from torch.distributions import MultivariateNormal, constraints
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_linalg_ext
from torch_linalg_ext import linalg, override
from torch_linalg_ext._dispatch import native, plan
from torch_linalg_ext._dispatch.kernel import Kernel

pytestmark = pytest.mark.filterwarnings(r"ignore:torch\.(cholesky|qr) is deprecated")


class Counts:
    """How often each of our kernels has run."""

    def __init__(self, ran):
        self.ran = ran

    def __call__(self):
        return collections.Counter(call.kernel for call in self.ran if call.backend != plan.ATEN)

    def __getitem__(self, name):
        return self()[name]

    def __eq__(self, other):
        return self() == other

    def __bool__(self):
        return bool(self())


@pytest.fixture
def kernels(monkeypatch):
    is_close = native.cpu.is_close

    def counted_is_close(*args):
        ran.append(plan.Ran("is_close", native.cpu.name, ""))
        return is_close(*args)

    monkeypatch.setattr(native.cpu, "is_close", counted_is_close)
    with plan.forced() as ran:
        yield Counts(ran)


def definite(*shape, dtype=torch.float64):
    X = torch.randn(*shape, shape[-1], dtype=dtype)
    return torch.einsum("...ik,...jk", X, X.conj()) / shape[-1] + torch.eye(shape[-1])


def evaluate(call, dtype=torch.float64):
    """The value of an expression in square A, definite P, tall T, and right-hand sides B."""
    torch.manual_seed(0)
    shapes = {"A": (5, 3, 3), "B": (5, 3, 2), "T": (5, 4, 3), "long": (40, 3), "large": (130, 130)}
    shapes |= {"longer": (130, 3), "many": (500, 3, 3)}
    names = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    helpers = {"P": definite(5, 3, dtype=dtype), "empty": lambda: torch.empty(0, dtype=dtype)}
    return eval(call, {"torch": torch, **names, **helpers})


def skip_if_torch_lacks(call):
    """Only torch's newest functions may be missing, and only those that it has deprecated may be gone."""
    if (name := re.search(r"linalg\.(polar|matrix_sqrth)\(", call)) and not hasattr(torch.linalg, name[1]):
        pytest.skip(f"this torch has no linalg.{name[1]} yet")
    if name := re.search(r"(?<!linalg)\.(cholesky|qr|svd)\(", call):
        try:
            getattr(torch, name[1])(torch.eye(1))
        except (AttributeError, RuntimeError):
            pytest.skip(f"this torch has removed torch.{name[1]}")


ROUTED = [
    "torch.linalg.solve(A, B)",
    "torch.linalg.solve(B=B.mT, A=A, left=False)",
    "torch.linalg.solve(A, B[..., 0], out=empty())",
    "torch.linalg.solve_ex(A, B, check_errors=True)",
    "torch.linalg.inv(A=A)",
    "torch.linalg.inv_ex(A)",
    "torch.linalg.det(torch.nn.Parameter(A))",
    "torch.linalg.slogdet(A)",
    "torch.linalg.cholesky(input=P, upper=True)",
    "torch.linalg.cholesky_ex(P)",
    "torch.linalg.solve_triangular(input=A, B=B, upper=True, unitriangular=True)",
    "torch.linalg.qr(T)",
    "torch.linalg.qr(A=T, mode='complete')",
    "torch.linalg.qr(long, 'r')",
    "torch.linalg.eigvalsh(x=P, UPLO='U')",
    "torch.linalg.svdvals(long, driver=None)",
    "torch.linalg.pinv(T)",
    "torch.linalg.pinv(T, 0.5)",
    "torch.linalg.pinv(input=P, rcond=0.5, hermitian=True)",
    "torch.linalg.pinv(T, atol=torch.tensor(1.0), rtol=torch.tensor(0.0))",
    "torch.linalg.polar(T)",
    "torch.linalg.matrix_sqrth(input=P)",
    "torch.inverse(input=A, out=empty())",
    "torch.det(input=A)",
    "torch.slogdet(A)",
    "torch.logdet(A)",
    "torch.pinverse(T)",
    "torch.pinverse(T, rcond=0.5)",
    "torch.cholesky(P, True)",
    "torch.cholesky_solve(input2=A, input=B, upper=True)",
    "torch.qr(T, some=False)",
    "torch.svd(T, compute_uv=False)",
    "torch.isclose(input=A, other=A.mT, rtol=1, atol=0.1)",
    "torch.isclose(A.real.int(), A.real.mT.int())",
    "torch.allclose(A, A + 1e-3, 0, 1e-2, True)",
    "torch.allclose(A, A + 1)",
    "A.inverse()",
    "A.det()",
    "A.slogdet()",
    "A.logdet()",
    "T.pinverse(0.5)",
    "P.cholesky(upper=True)",
    "B.cholesky_solve(A)",
    "T.qr()",
    "A.isclose(A.mT)",
    "A.allclose(other=A)",
    "many @ many.mH",
    "A[0] @ many",
    "A @ B",
    "torch.matmul(input=many, other=many, out=empty())",
    "torch.linalg.matmul(many, many[..., :1])",
    "many.bmm(mat2=many)",
    "torch.baddbmm(A[0], many, many, beta=2, alpha=-3)",
    "torch.baddbmm(many * torch.nan, many, many, beta=0)",
]
# Signs, or the order, are ours.
DECOMPOSITIONS = [
    "torch.linalg.eigh(P, 'U')",
    "torch.linalg.eig(input=A)",
    "torch.linalg.eigvals(A)",
    "torch.linalg.svd(T)",
    "torch.linalg.svd(A=long, full_matrices=False)",
    "torch.svd(long)",
    "torch.svd(input=T, some=False)",
    "T.mT.svd()",
]
PASSED_THROUGH = [
    "torch.linalg.inv(large)",
    "torch.linalg.eigh(large)",
    "torch.linalg.svd(longer)",
    "torch.svd(longer, some=False)",
    "torch.linalg.qr(longer, 'complete')",
    "torch.linalg.householder_product(A, B[..., 0])",
    "A.requires_grad_() @ B",
    "large @ large",
    "many.real.int() @ many.real.int()",
    "torch.linalg.inv(A.to('meta'))",
    "torch.linalg.solve_triangular(A, B.float(), upper=True)",
    "torch.isclose(A, A.mT, torch.tensor(0.5))",
    "torch.det(A.as_subclass(type('Subclass', (torch.Tensor,), {}))).as_subclass(torch.Tensor)",
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("call", ROUTED)
def test_routed_call_gives_torchs_result(call, dtype, kernels):
    skip_if_torch_lacks(call)
    expected = evaluate(call, dtype)
    with override():
        actual = evaluate(call, dtype)
    assert kernels
    assert type(actual) is type(expected)
    assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("call", DECOMPOSITIONS)
def test_decomposition_has_torchs_type_and_shapes(call, kernels):
    def moduli(result):
        parts = result if isinstance(result, tuple) else (result,)
        return [(x.shape, x.dtype) for x in parts], [x.abs().flatten().sort().values for x in parts]

    expected = evaluate(call)
    with override():
        actual = evaluate(call)
    assert kernels
    assert type(actual) is type(expected)
    assert moduli(actual)[0] == moduli(expected)[0]
    assert_close(moduli(actual)[1], moduli(expected)[1])


def test_old_svd_returns_v_and_fills_out():
    A = torch.randn(5, 4, 3, dtype=torch.complex128)
    out = (A.new_empty(0), A.real.new_empty(0), A.new_empty(0))
    with override():
        U, S, V = torch.svd(A)
        filled = torch.svd(A, out=out)
    assert_close((U * S.unsqueeze(-2)) @ V.mH, A)
    assert V.is_contiguous() and not V.is_conj()
    assert all(x is y for x, y in zip(filled, out, strict=True))
    assert_close(out, (U, S, V))


@pytest.mark.parametrize("call", PASSED_THROUGH)
def test_other_calls_pass_through(call, kernels):
    expected = evaluate(call)
    with override(), override():
        actual = evaluate(call)
    assert not kernels
    assert_close(actual, expected, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    "call",
    [
        "torch.linalg.inv(T)",
        "torch.linalg.inv(A.half())",
        "torch.linalg.inv(A.long())",
        "torch.linalg.inv(A.to_sparse())",
        "torch.linalg.det(A[0, 0])",
        "torch.linalg.solve(A, B.float())",
        "torch.linalg.qr(A, 'thin')",
        "torch.linalg.svd(A, driver='gesvd')",
        "torch.isclose(A, A.float())",
        "torch.isclose(A, A, rtol=-1.0)",
    ],
)
def test_wrong_call_raises_torchs_error(call):
    with pytest.raises(RuntimeError) as expected:
        evaluate(call)
    with pytest.raises(RuntimeError) as actual, override():
        evaluate(call)
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))


def test_our_own_ops_do_not_recurse():
    A = torch.randn(1, 130, 130, dtype=torch.float64, requires_grad=True)

    def gradient():
        return torch.autograd.grad(linalg.det(A).sum() + linalg.svdvals(A).sum(), A)

    expected = gradient()
    with override(), override():
        assert_close(gradient(), expected)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, TypeError])
def test_an_error_inside_a_routed_call_is_raised(error, monkeypatch):
    def broken(*_):
        raise error("from the kernel")

    monkeypatch.setattr(Kernel, "__call__", broken)
    with pytest.raises(error, match="from the kernel"), override(), plan.forced():
        torch.linalg.inv(definite(5, 3))


def test_products_count_the_batch_that_vmap_hides(kernels):
    A = definite(500, 3)
    with override():
        torch.vmap(torch.matmul)(A[:2], A[:2])
        assert not kernels
        product = torch.vmap(torch.matmul)(A, A)
    assert kernels == {"matmul": 1}
    assert_close(product, A @ A)


def test_autocast_chooses_the_dtype_of_products():
    A = torch.randn(500, 3, 3)
    with torch.autocast("cpu"):
        expected = A @ A
        with override():
            assert_close((A @ A, A.bmm(A)), (expected, expected), rtol=0, atol=0)


def test_autocast(kernels):
    A = definite(5, 3).bfloat16()
    with torch.autocast("cpu"), override():
        inverse = torch.linalg.inv(A)
    assert kernels["inv"] == 1
    assert_close(inverse, torch.linalg.inv(A.float()))


# Entering and leaving.


def is_routed():
    return bool(torch.linalg.eigh(torch.tensor([[1.0, 1], [1, 2]])).eigenvectors[0, 0] > 0)  # our sign


def test_nests_and_ends():
    mode = override()
    with mode:
        with mode:
            assert is_routed()
        assert is_routed()
    assert not is_routed()
    with pytest.raises(KeyError), mode:
        raise KeyError
    assert not is_routed()


def test_decorates_a_recursive_function():
    @override()
    def descend(depth):
        """Its docstring."""
        return descend(depth - 1) if depth else is_routed()

    assert descend(300)
    assert descend.__doc__ == "Its docstring."
    assert not is_routed()


def test_decorator_works_among_other_modes():
    class Passive(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passive(), torch.device("cpu"):
        assert override()(is_routed)()
        assert not is_routed()


def test_generator_cannot_be_decorated():
    with pytest.raises(TypeError, match="generator"):
        override()(lambda: (yield))


def test_each_thread_has_its_own_state():
    mode, barrier, seen = override(), threading.Barrier(3, timeout=60), {}

    def work(name, context):
        with context:
            barrier.wait()
            seen[name] = is_routed()
            barrier.wait()

    contexts = {"first": mode, "second": mode, "outside": contextlib.nullcontext()}
    threads = [threading.Thread(target=work, args=item) for item in contexts.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {"first": True, "second": True, "outside": False}


def test_testing_module_loads_on_first_use():
    code = (
        "import sys, torch_linalg_ext as t; assert 'torch_linalg_ext.testing' not in sys.modules;"
        "t.testing.assert_close(1, 1)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
    assert not hasattr(torch_linalg_ext, "no_such_name")


# Transforms.


def loss(A):
    P = A @ A.mT + torch.eye(3)
    return (torch.linalg.eigh(P).eigenvalues.sum(-1) * P.logdet() + torch.svd(input=A).S[..., 0]).sum()


def gradient_of(function, A):
    A = A.detach().requires_grad_()
    return torch.autograd.grad(function(A), A)[0]


@pytest.mark.parametrize(
    "transformed",
    [
        pytest.param(lambda A: gradient_of(loss, A), id="autograd"),
        pytest.param(torch.func.vmap(torch.func.grad(loss)), id="vmap-grad"),
        pytest.param(torch.func.jacfwd(loss), id="jacfwd"),
        pytest.param(torch.inference_mode()(loss), id="inference"),
    ],
)
def test_transforms(transformed, kernels):
    A = torch.randn(4, 3, 3, dtype=torch.float64)
    expected = transformed(A)
    with override():
        assert_close(transformed(A), expected)
    assert kernels["eigh"] and kernels["svd"] and kernels["det"]


def with_block(A):
    with override():
        return loss(A)


@pytest.mark.parametrize("where", ["around", "decorator", "inside"])
@pytest.mark.costly(1)
def test_compile(where, kernels):
    torch.compiler.reset()
    function = {"around": loss, "decorator": override()(loss), "inside": with_block}[where]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    A = torch.randn(4, 3, 3, dtype=torch.float64)
    with override() if where == "around" else contextlib.nullcontext():
        actual = gradient_of(compiled, A)
    assert kernels["eigh"] and kernels["svd"] and kernels["det"]
    assert_close(actual, gradient_of(loss, A))


def test_compile_routes_products_and_leaves_the_rest(kernels):
    def function(A, large):
        return A @ A, torch.linalg.inv(large @ large), torch.cholesky_solve(A, A)

    torch.compiler.reset()
    inputs = definite(500, 3), definite(130)
    with override():
        actual = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
    assert kernels == {"matmul": 1, "solve_triangular": 1}
    assert_close(actual, function(*inputs))


def test_export():
    class Model(torch.nn.Module):
        @override()
        def forward(self, A):
            return torch.linalg.inv(A)

    A = definite(4, 3)
    program = torch.export.export(Model(), (A,))
    assert "torch_linalg_ext" in str(program.graph)
    assert_close(program.module()(A), torch.linalg.inv(A))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_of_a_decorated_function(reentrant, kernels):
    A = torch.randn(4, 3, 3, dtype=torch.float64, requires_grad=True)
    with override():
        checkpoint(override()(loss), A, use_reentrant=reentrant).backward()
    assert not kernels
    assert_close(A.grad, gradient_of(loss, A))


def first_component(A):
    return torch.linalg.eigh(A).eigenvectors[0, 0]


class Rerun(torch.autograd.Function):
    """A checkpoint as other libraries write it."""

    @staticmethod
    def forward(ctx, function, A):
        ctx.function = function
        ctx.save_for_backward(A)
        return function(A)

    @staticmethod
    def backward(ctx, g):
        return None, g * torch.func.grad(ctx.function)(*ctx.saved_tensors)


class DecoratedRerun(torch.autograd.Function):
    """Only its arguments show that it runs code again."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, *args):
        function, A = args
        ctx.slope = lambda: torch.func.grad(function)(A)
        return function(A)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        return None, g * ctx.slope()


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, A):
        ctx.save_for_backward(A)
        return first_component(A)

    @staticmethod
    def backward(ctx, g):
        return g * torch.func.grad(first_component)(*ctx.saved_tensors)


def reentrant(function):
    return lambda A: checkpoint(function, A, use_reentrant=True)


def not_reentrant(function):
    return lambda A: checkpoint(function, A, use_reentrant=False)


def within(mode, function):
    def call(A):
        with mode:
            return function(A)

    return call


def compiled_and_warm(function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with override(), torch.no_grad():
        assert compiled(torch.tensor([[1.0, 1], [1, 2]], dtype=torch.float64, requires_grad=True)) > 0
    return compiled


class Hidden(torch.autograd.Function):
    """Nothing in its code shows that its backward repeats the forward."""

    helpers = (first_component, torch.func.grad(first_component))

    @staticmethod
    def forward(ctx, A):
        ctx.save_for_backward(A)
        return Hidden.helpers[0](A)

    @staticmethod
    def backward(ctx, g):
        return g * Hidden.helpers[1](*ctx.saved_tensors)


CHECKPOINTED = {
    "reentrant": reentrant,
    "not reentrant": not_reentrant,
    "decorated, reentrant": lambda f: reentrant(override()(f)),
    "decorated, not reentrant": lambda f: not_reentrant(override()(f)),
    "nested, reentrant": lambda f: reentrant(override()(reentrant(f))),
    "nested, not reentrant": lambda f: not_reentrant(override()(not_reentrant(f))),
    "shared mode, reentrant": lambda f: reentrant(within(override(), f)),
    "shared mode, not reentrant": lambda f: not_reentrant(within(override(), f)),
    "another library's": lambda f: lambda A: Rerun.apply(f, A),
    "nested, a library's": lambda f: reentrant(override()(lambda A: DecoratedRerun.apply(f, A))),
    "recomputed by hand": lambda f: Recompute.apply,
    "recomputed out of sight": lambda f: Hidden.apply,
    "compiled inside": lambda f: reentrant(compiled_and_warm(f)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", CHECKPOINTED)
def test_both_runs_of_a_checkpoint_have_the_same_signs(name):
    A = torch.tensor([[1.0, 1], [1, 2]], dtype=torch.float64, requires_grad=True)
    assert first_component(A) < 0  # ours is positive
    function = CHECKPOINTED[name](first_component)
    with override():
        value = function(A)
        value.backward()
    assert_close(A.grad, value.sign() * gradient_of(lambda A: first_component(A).abs(), A))


# Code that we did not write.


def compare(function, *inputs):
    """Checks that the value and the gradients are those that torch's kernels give."""

    def differentiate():
        leaves = [x.detach().requires_grad_() for x in inputs]
        y = function(*leaves)
        return y, torch.autograd.grad(y, leaves, torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype))

    expected = differentiate()
    with override():
        actual = differentiate()
    assert_close(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("parameter", ["covariance_matrix", "precision_matrix"])
def test_multivariate_normal(parameter, kernels):
    def log_prob(mean, matrix, x):
        normal = MultivariateNormal(mean, validate_args=True, **{parameter: matrix})
        return normal.log_prob(x) + normal.entropy()

    mean, x = torch.randn(2, 7, 3, dtype=torch.float64)
    compare(log_prob, mean, definite(7, 3), x)
    assert kernels["cholesky"] and kernels["solve_triangular"] and kernels["is_close"]


def test_distributions_still_reject_bad_covariances(kernels):
    matrices = definite(3, 3)
    matrices[1] *= -1
    with override():
        assert constraints.positive_definite.check(matrices).tolist() == [True, False, True]
        with pytest.raises(ValueError, match="PositiveDefinite"):
            MultivariateNormal(torch.zeros(3, dtype=torch.float64), matrices, validate_args=True)
    assert kernels["cholesky"]


@pytest.mark.parametrize("dimension", [2, 3, 4])
def test_roma_rigid_registration(dimension):
    def register(x, y):
        R, t = roma.rigid_points_registration(x, y)
        return torch.cat([R.flatten(1), t], 1)

    compare(register, *torch.randn(2, 6, 20, dimension, dtype=torch.float64))


def correspondences():
    source = torch.rand(6, 12, 2, dtype=torch.float64)
    return source, source / (1 + 0.2 * source[..., :1]) + 0.01 * torch.randn_like(source)


@pytest.mark.parametrize("solver", ["svd", "lu"])
def test_kornia_homography(solver, kernels):
    compare(lambda x, y: kornia.geometry.find_homography_dlt(x, y, solver=solver), *correspondences())
    assert kernels["inv"]
    assert kernels["svd"] or solver == "lu"


@pytest.mark.parametrize("solver", ["svd", "lu"])
def test_kornia_homography_confines_a_bad_sample(solver):
    source, target = correspondences()
    target[2, 0, 0] = torch.nan
    target[4] = source[4]
    expected = kornia.geometry.find_homography_dlt(source, target, solver=solver)
    with override():
        actual = kornia.geometry.find_homography_dlt(source, target, solver=solver)
    assert actual.isnan().flatten(1).any(1).tolist() == [False, False, True, False, False, False]
    assert_close(actual, expected, equal_nan=True)


def test_kornia_masks_a_singular_matrix(kernels):
    A = definite(3, 5)
    A[1] = 0
    compare(lambda A: kornia.core.utils.safe_inverse_with_mask(A)[0], A)
    with override():
        assert kornia.core.utils.safe_inverse_with_mask(A)[1].tolist() == [True, False, True]
    assert kernels["inv"]
