"""The generated kernels: compiled by NVRTC, and launched on the simulator or on a GPU."""

import functools

import pytest
import torch
from cuda.support import ARCHITECTURES

from benchmarks import workloads
from benchmarks.fused_steps import STEPS
from torch_linalg_ext import fuse, linalg, precompile, scan
from torch_linalg_ext._cuda import simulator
from torch_linalg_ext._cuda.compiler import Source
from torch_linalg_ext._dispatch import native, plan
from torch_linalg_ext._fuse import stages
from torch_linalg_ext._fuse.gpu import run

from . import generator, test_loops, test_tables
from .oracle import assert_agree, check, definite, gradients, randn

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def simulated():
    with plan.forced("simulator"):
        yield


def launches(function):
    function()
    with simulator.recorded() as calls:
        function()
    return [call for call in calls if isinstance(call, simulator.Launch)]


def sources_of(function, monkeypatch):
    """Of the fused kernels that a GPU would run."""
    found = []
    with monkeypatch.context() as patch:
        patch.setattr(
            native.load("cuda").runtime.compiler, "image", lambda source, *_, **__: found.append(source)
        )
        with precompile("9.0"):
            function()
    return [source for source in found if "fused.h" in source.text]


def compiled(source, architecture):
    return native.load("cuda").runtime.compiler.compile(source, architecture)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.costly(1)
def test_a_step_is_one_kernel_for_each_pass_and_needs_no_stack(name, monkeypatch):
    step = STEPS[name]
    fused = fuse(functools.partial(step.function, torch), step.in_dims, strict=True)
    inputs = [x.requires_grad_(dim == 0) for x, dim in zip(step.inputs(5), step.in_dims, strict=True)]
    sources = sources_of(
        lambda: gradients(fused(*inputs), [x for x in inputs if x.requires_grad]), monkeypatch
    )
    assert [compiled(source, 90).stack_bytes for source in sources] == [0, 0]
    assert Source(fused.source(*inputs)) in sources


def sample_programs():
    for fn in (test_loops.likelihood, test_loops.walk):
        args = test_loops.inputs(steps=200)
        gradients(test_loops.fused(fn)(*args), args)
    x, corners = randn(500, 3).requires_grad_(), torch.randint(500, (9, 4))
    gradients(fuse(test_tables.forces, (None, 0, 0), "sum", strict=True)(x, corners, randn(9)), [x])
    for seed, dtype in enumerate((torch.float32, torch.int8, torch.bfloat16)):
        fuse(generator.program(generator.EXACT, seed, 25), strict=True)(
            *generator.special(9, 3, dtype).view(3, 3, 3)
        )
    names = ("exp", "expm1", "log1p", "log2", "tan", "asinh", "erfc", "lgamma", "erfinv", "round")
    fuse(
        lambda z: [
            linalg.inv(z),
            *(getattr(z.real, name)() for name in names),
            z.real.fmod(z.imag),
            z.angle(),
        ]
    )(randn(2, 2, 2, dtype=torch.complex64))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.costly(1)
def test_nvrtc_compiles_a_sample_of_programs(architecture, monkeypatch):
    sources = sources_of(sample_programs, monkeypatch)
    assert len(sources) >= 10
    assert all(compiled(source, architecture).registers > 0 for source in sources)


def test_one_launch_for_any_strides_and_for_numbers_on_the_cpu(simulated):
    fused = fuse(lambda A, x, scale: linalg.solve_ex(A, x)[0] * scale, (2, 0, None), strict=True)
    A, x = definite(70, 3).permute(1, 2, 0), randn(3).expand(70, 3)
    assert len(launches(lambda: fused(A, x, torch.tensor(0.5)))) == 1
    assert_agree(fused(A, x, torch.tensor(2.0)), 2 * torch.linalg.solve(A.permute(2, 0, 1), x))


def test_shared_work_has_a_launch_of_its_own(simulated):
    S, x = definite(3), randn(70, 3)
    found = launches(lambda: check(lambda x: linalg.inv(S) @ x, x, differentiate=False))
    assert [launch.threads for launch in found[:2]] == [1, 64]


def test_a_large_op_goes_to_the_team_kernels_between_fused_stretches(simulated):
    def item(x, A, w):
        B = (A * x.sin()).clone()
        B[0] += w
        return (linalg.solve(B @ B.T + torch.eye(14), x.exp()) * w).tanh(), x * 2

    args = randn(5, 14), randn(5, 14, 14), randn(14)
    check(item, *args, in_dims=(0, 0, None), ulps=10**5)
    text = fuse(item, (0, 0, None)).program(*args)
    assert [part.startswith("for all items, in eager mode") for part in text.split("\n\n")] == [
        False,
        True,
        False,
        True,
        False,
    ]
    assert "_linalg_solve" in text.split("\n\n")[3]


def test_an_unrolled_loop_is_cut_into_kernels_that_repeat(simulated, monkeypatch):
    def item(x, A):
        for _ in range(30):
            x = (A @ x).sin()
        return x

    monkeypatch.setattr(stages, "_KERNEL_WORK", 60)
    args = randn(5, 3), randn(5, 3, 3) / 2
    check(item, *args)
    kernels = fuse(item).source(*args).split('#include "cuda/fused.h"')[1:]
    assert len(kernels) > 5 and len(set(kernels)) <= 3


@pytest.mark.parametrize("workload", [workloads.KALMAN, workloads.LQR], ids=["smoother", "lqr"])
@pytest.mark.costly(1)
def test_whole_programs_keep_their_values_when_they_are_cut(workload):
    inputs = workload.inputs(3)
    expected = workloads.forward_and_backward(workload, inputs)
    fused = fuse(workload.function, workload.in_dims, strict=True)
    with precompile("9.0"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan.precompiler, "source", lambda *_: None)
        assert fused.program(*inputs).count("for each item") > 1
        assert_agree(workloads.forward_and_backward(workloads.Workload(fused, None, None), inputs), expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_batch_of_several_launches(backend, monkeypatch, deterministic):
    def item(table, i, W):
        carry, ys = scan(lambda c, k: ((W @ c + table[k]).tanh(), c), table[i[0]], i)
        return ys, torch.zeros_like(table).index_add(0, i[:1], carry[None]), (i > 9).sum()

    monkeypatch.setattr(run, "_MOST_BYTES", 1)
    args = [x.to(backend.device) for x in (randn(40, 2), torch.randint(40, (150, 35)), randn(2, 2))]
    torch.use_deterministic_algorithms(deterministic)
    try:
        test_tables.beside_eager_mode(item, *args, in_dims=(None, 0, None), out_dims=(0, "sum", "sum"))
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_mode_has_no_atomic_addition_of_reals(monkeypatch):
    fused = fuse(lambda i, x: torch.zeros(500).index_add(0, i, x), out_dims="sum", strict=True)

    def has_atomics():
        return [
            "atomicAdd" in source.text
            for source in sources_of(lambda: fused(torch.zeros(3, 1).long(), torch.ones(3, 1)), monkeypatch)
        ]

    assert has_atomics() == [True]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert has_atomics() == [False]


def picked(table, i):
    return table[i] * 2, table[i].sum()


def test_an_item_that_fails_during_a_capture_is_nan(simulated, monkeypatch):
    monkeypatch.setattr(run, "is_capturing", lambda _: True)
    rows, total = fuse(picked, (None, 0), (0, "sum"), strict=True)(
        torch.ones(20, 2), torch.tensor([1, 25, 3])
    )
    assert rows.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2] and total.isnan()


def test_a_kernel_that_does_not_load_gives_one_warning_and_torchs_result(simulated):
    fused, x = fuse(lambda x: x.sin() * 0.123456, strict=True), randn(4, 3)
    with (
        simulator.controlled(failing=b"cuModuleLoadData", failure=200),
        pytest.warns(UserWarning, match="the fused function") as caught,
    ):
        assert_agree([fused(x), fused(x)], [x.sin() * 0.123456] * 2)
    assert len(caught) == 1


@needs_gpu
def test_cuda_graph_capture_from_the_first_call():
    table, index = torch.randn(20, 2, device="cuda"), torch.tensor([1, 2, 3], device="cuda")
    fused, graph = fuse(lambda i, scale: table[i] * scale, (0, None), strict=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fused(index, torch.tensor(2.0))
    del fused
    index.copy_(torch.tensor([5, 99, 7]))
    graph.replay()
    assert_agree(y[::2], 2 * table[[5, 7]])
    assert y[1].isnan().all()


@needs_gpu
def test_cuda_reduce_overhead():
    fused, A = (
        fuse(lambda A: linalg.inv_ex(A)[0].sin(), strict=True),
        definite(100, 3).cuda().requires_grad_(),
    )
    compiled = torch.compile(lambda A: fused(A) * 2, mode="reduce-overhead")
    for _ in range(4):
        actual, expected = compiled(A), torch.linalg.inv(A).sin() * 2
        assert_agree((actual, gradients(actual, [A])), (expected, gradients(expected, [A])))
