"""enable() reaches every caller of ATen, and disable() leaves no trace."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_linalg_ext
from benchmarks import workloads
from torch_linalg_ext import disable, enable, linalg, report
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext._routing import runner
from torch_linalg_ext._routing.table import ROUTES

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    disable()


def matrices():
    X = torch.randn(300, 3, 3, dtype=torch.float64)
    return X @ X.mT + torch.eye(3)


def loss(A):
    L, V = torch.linalg.eigh(A @ A.mT)
    return (V * V * L.unsqueeze(-1)).sum() + torch.linalg.solve(A, A.mT + 1).sum() + torch.linalg.inv(A).sum()


def gradient(function, A):
    A = A.detach().requires_grad_()
    function(A).backward()
    return A.grad


def in_thread(A):
    results = []
    thread = threading.Thread(target=lambda: results.append(gradient(loss, A)))
    thread.start()
    thread.join()
    return results[0]


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, A):
        ctx.save_for_backward(A)
        return A.sum()

    @staticmethod
    def backward(ctx, g):
        (A,) = ctx.saved_tensors
        return loss(A).expand(A.shape)


class Constrained(torch.nn.Parameter):
    """Like geoopt's parameters, but stricter: it refuses functions that are not torch's."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert "torch_linalg_ext" not in str(func)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def of_subclass(A):
    A = Constrained(A)
    return torch.autograd.grad(loss(A), A)


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


CALLERS = {
    "autograd": lambda A: gradient(loss, A),
    "thread": in_thread,
    "TorchScript": lambda A: gradient(torch.jit.script(loss), A),
    "custom backward": lambda A: gradient(InBackward.apply, A),
    "reentrant": lambda A: gradient(lambda A: checkpoint(loss, A, use_reentrant=True), A),
    "not reentrant": lambda A: gradient(lambda A: checkpoint(loss, A, use_reentrant=False), A),
    "subclass": of_subclass,
    "inference": torch.inference_mode()(loss),
    "vmap-grad": torch.vmap(torch.func.grad(loss)),
    "jvp": lambda A: torch.func.jvp(loss, (A,), (A.cos(),)),
    "hessian": lambda A: torch.func.hessian(lambda t: loss(A + t * A.cos()))(A.new_zeros(())),
    "compile": lambda A: gradient(compiled(loss, dynamic=True), A),
}


@pytest.mark.parametrize("name", CALLERS)
def test_reaches(name, device):
    if name == "TorchScript" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    A = matrices() if device == "cpu" else matrices().to(device).repeat(30, 1, 1)  # for our matmul
    expected = CALLERS["autograd" if name == "compile" else name](A)
    enable()
    with plan.forced() as ran:
        assert_close(CALLERS[name](A), expected)
    assert {"eigh", "solve", "inv", "matmul"} <= {x.kernel for x in ran if x.backend != plan.ATEN}


def dispatch_tables():
    return [torch._C._dispatch_dump_table(route.aten.name()) for route in ROUTES]


def is_routed():
    return bool(torch.linalg.eigh(torch.tensor([[1.0, 1], [1, 2]])).eigenvectors[0, 0] > 0)  # our sign


@pytest.mark.filterwarnings("error")
def test_both_calls_are_idempotent_and_disable_restores_torch():
    A = matrices()
    before = dispatch_tables(), gradient(loss, A), torch.compiler.config.cache_key_tag
    for _ in range(2):
        disable()
        enable()
        enable()
        assert is_routed()
        assert dispatch_tables() != before[0]
        assert torch.compiler.config.cache_key_tag != before[2]
        disable()
        assert not is_routed()
    assert (dispatch_tables(), torch.compiler.config.cache_key_tag) == before[::2]
    assert torch.equal(gradient(loss, A), before[1])


def test_other_ops_are_not_touched():
    names = ["aten::matmul", "aten::mm", "aten::linear", "aten::complex", "aten::linalg_norm"]
    before = list(map(torch._C._dispatch_dump_table, names))
    enable()
    assert list(map(torch._C._dispatch_dump_table, names)) == before


def test_compiled_code_follows_the_switch():
    A = torch.tensor([[1.0, 1], [1, 2]])
    function = compiled(lambda A: torch.linalg.eigh(A).eigenvectors[0, 0])
    for switch, sign in [(disable, -1), (enable, 1), (disable, -1)]:
        switch()
        assert function(A).sign() == sign


def test_our_fallbacks_reach_torch():
    A = matrices()
    expected = torch.linalg.solve(A, A.mT + 1), A @ A
    enable()
    with plan.forced(plan.ATEN), report() as calls:
        actual = linalg.solve(A, A.mT + 1), torch.ops.torch_linalg_ext._linalg_matmul(A, A)
    assert not calls.rows
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "call",
    [
        "torch.linalg.inv(A[..., :2])",
        "torch.linalg.inv(A.half())",
        "torch.linalg.det(A.to_sparse())",
        "torch.linalg.svd(A, driver='gesvd')",
        "torch.linalg.inv(A, out=torch.empty(0))",
        "torch.linalg.inv(A.requires_grad_(), out=A.new_empty(0))",
        "torch.bmm(A, A[:1])",
        "torch.bmm(A, A.float())",
        "torch.bmm(A[None], A[None])",
        "torch.baddbmm(A[None], A, A)",
        "torch.baddbmm(A, A, A, alpha=1j)",
    ],
)
def test_wrong_call_raises_torchs_error(call):
    errors = []
    for switch in (disable, enable):
        switch()
        with pytest.raises(RuntimeError) as caught:
            eval(call, {"torch": torch, "A": matrices()})
        errors.append((caught.type, str(caught.value).partition("\n")[0]))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "call",
    [
        "torch.einsum('bij,bkj->bik', A, A.conj())",
        "torch.bmm(A.mH, A, out=A.new_empty(0))",
        "torch.bmm(torch._neg_view(A), A.conj())",
        "torch.baddbmm(A[0, 0], A, A.mH, beta=2j, alpha=-3)",
        "torch.baddbmm(A * torch.nan, A, A, beta=0)",
        "gradient(lambda A: torch.baddbmm(A, A, A, beta=0.5).abs().sum(), A)",
        "torch.linalg.qr(A, out=(A.new_empty(0), A.new_empty(0)))",
        "torch.linalg.inv(TwoTensor(A, A.mT.contiguous())).b",
        "torch.cholesky_solve(TwoTensor(A, A), TwoTensor(A, A), upper=True).a",
        "A.logdet(), A.inverse(), A.pinverse(), A.svd().S",
    ],
)
def test_is_routed_and_gives_torchs_result(call):
    names = {"torch": torch, "gradient": gradient, "TwoTensor": TwoTensor}
    names["A"] = torch.randn(300, 3, 3, dtype=torch.complex128)
    expected = eval(call, names)
    enable()
    assert_close(eval(call, names), expected)
    with report() as calls:
        assert_close(eval(call, names), expected)
    assert any(row.ours for row in calls.rows)


def test_autocast_and_dispatch_modes_see_torchs_product():
    A = matrices().float()

    def observe():
        with torch.autocast("cpu"):
            narrow = A @ A
        with FlopCounterMode(display=False) as counter:
            A @ A
        return narrow, counter.get_total_flops()

    expected = observe()
    enable()
    assert_close(observe(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["KALMAN", "FEM", "SPLATS", "LQR", "NORMAL", "TRANSFORMER"])
def test_programs_of_the_benchmark_give_torchs_results(name, device):
    workload = getattr(workloads, name)
    inputs = workload.on(device, 2 if name == "TRANSFORMER" else 200 if device == "cpu" else 10_000)
    expected = workloads.forward_and_backward(workload, inputs)
    enable()
    for actual, wanted in zip(workloads.forward_and_backward(workload, inputs), expected, strict=True):
        assert (actual - wanted).norm() < 1e-3 * wanted.norm()


@needs_torchscript
def test_code_that_calls_us_can_be_scripted():
    def function(A, B):
        X, info = linalg.solve_ex(A, B, left=True)
        V = linalg.eigh(A, UPLO="U").eigenvectors
        Y = linalg.matmul(linalg.pinv(A, rtol=1e-9), linalg.cholesky_solve(X, linalg.cholesky(A)))
        return (V @ Y).sum() + linalg.polar(A)[0].sum() + linalg.vector_norm(B) + info.sum()

    A, B = matrices(), matrices()
    scripted = torch.jit.script(function)
    assert_close(scripted(A, B), function(A, B))
    assert_close(gradient(lambda A: scripted(A, B), A), gradient(lambda A: function(A, B), A))


SCRIPT = """
import sys, torch, sibling
assert __name__ == "__main__" and sys.modules["__main__"].__file__ == __file__
assert torch.linalg.cholesky_ex(torch.eye(2)).info == 0
print(sys.argv[1:])
sys.exit(7)
"""


def test_run_keeps_arguments_and_status_and_reports(tmp_path):
    (tmp_path / "sibling.py").touch()
    (tmp_path / "script.py").write_text(SCRIPT)
    arguments = ["--", "--report", "-m", "a b"]
    command = [
        sys.executable,
        "-m",
        "torch_linalg_ext",
        "run",
        "--report",
        tmp_path / "script.py",
        *arguments,
    ]
    directory = Path(torch_linalg_ext.__file__).parents[1]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (7, f"{arguments}\n"), result.stderr
    assert result.stderr.splitlines()[-1].split() == ["linalg.cholesky_ex", "2x2", "float32", "1", "0"]


@pytest.mark.parametrize(("words", "message"), [([], "required"), (["absent.py"], "no file 'absent.py'")])
def test_run_refuses_a_missing_script(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        runner.run(words)
    assert message in capsys.readouterr().err
    assert not is_routed()


@needs_torchscript
def test_a_trace_with_python_numbers_passes_its_check():
    """It compares the graph's constants with `isclose`, and they are tensors that wrap numbers."""
    x = torch.randn(3)
    enable()
    assert_close(torch.jit.trace(lambda x: x * 2 + 1.5, x)(-x), 1.5 - 2 * x)
