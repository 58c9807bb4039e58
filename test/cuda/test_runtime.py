"""The GPU's library and its Python, on the simulator: launches, contexts, captures and failures."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import torch_linalg_ext
from torch_linalg_ext import linalg
from torch_linalg_ext._cuda import recipes, simulator
from torch_linalg_ext._cuda.simulator import Launch, controlled, recorded
from torch_linalg_ext._dispatch import native, plan

from .support import on_simulator

OUT_OF_MEMORY, INVALID_IMAGE, LAUNCH_FAILED = 2, 200, 719


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    """A runtime that remembers nothing, on a GPU that has no kernels yet."""
    backend = native.load("simulator")
    monkeypatch.setattr(backend, "runtime", type(backend.runtime)(backend))
    with plan.forced("simulator"), controlled(device=simulator.new_device()):
        yield


def matrices(count=5, n=2):
    return torch.randn(count, n, n) + 4 * torch.eye(n)


def launches(calls):
    return [call for call in calls if isinstance(call, Launch)]


def here():
    return on_simulator().runtime.device_of(torch.empty(0))


def with_warnings(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(), [str(warning.message) for warning in caught]


def test_a_warm_call_is_one_launch_on_the_current_stream(monkeypatch):
    A, device = matrices(300), here()
    linalg.inv(A)
    monkeypatch.setattr(native.load("simulator"), "runtime", None)  # Python's part is over
    with controlled(stream=7), recorded() as calls:
        assert_close(linalg.inv(A), torch.linalg.inv(A))
    assert launches(calls) == [Launch(device, stream=7, blocks=3, threads=128, shared_bytes=128 * 5 * 4)]
    assert "cuStreamSynchronize" not in calls and "cuModuleLoadData" not in calls


def test_an_empty_batch_needs_no_kernel():
    with recorded() as calls:
        assert linalg.inv(matrices(0)).shape == (0, 2, 2)
        assert torch_linalg_ext.allclose(torch.empty(0), torch.empty(0))
    assert calls == []


def test_each_gpu_loads_code_for_its_own_architecture():
    A, first, second = matrices(), here(), simulator.new_device(capability=75)
    with recorded() as calls:
        for device in (first, second, first):
            with controlled(device=device, stream=3):
                assert_close(linalg.inv(A), torch.linalg.inv(A))
    assert [call.device for call in launches(calls) if call.stream == 3] == [first, second, first]
    assert calls.count("cuModuleLoadData") == 2


@pytest.mark.parametrize("on_another_gpu", [False, True])
def test_a_thread_keeps_its_context(on_another_gpu):
    """With the GPU's own there is nothing to switch. A new thread, as autograd's, has none at all."""
    A = matrices()
    linalg.inv(A)
    device = simulator.new_device() if on_another_gpu else here()

    def call():
        assert_close(linalg.inv(A), torch.linalg.inv(A))
        assert simulator.current_context() is None
        with simulator.context_of(device), recorded() as calls:
            assert_close(linalg.inv(A), torch.linalg.inv(A))
            assert simulator.current_context() == device
        assert ("cuCtxPushCurrent_v2" in calls) == on_another_gpu

    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()


def test_racing_threads_load_a_kernel_once():
    A, start = matrices(), threading.Barrier(4)
    with recorded() as calls, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (start.wait(), linalg.inv(A))[1], range(4)))
    assert_close(results, [torch.linalg.inv(A)] * 4)
    assert calls.count("cuModuleLoadData") == 1


def test_a_first_call_during_a_capture_adds_only_its_own_launch():
    A = matrices()
    with controlled(captures=True, stream=2), recorded() as calls:
        assert on_simulator().runtime.probe(here()) == ""
        inverse, _ = linalg.inv_ex(A)
    assert [call.stream for call in launches(calls)].count(2) == 1
    A.copy_(matrices())
    simulator.replay()
    assert_close(inverse, torch.linalg.inv(A))


def test_more_than_48_kb_of_shared_memory():
    A = torch.randn(1, 32, 32, dtype=torch.complex128)
    with recorded() as calls:
        assert_close(linalg.svdvals(A), torch.linalg.svdvals(A))
    assert launches(calls)[-1].shared_bytes > 48 * 1024


def gradient_of_inverse(inv, A):
    A = A.clone().requires_grad_()
    return torch.autograd.grad(inv(A).square().sum(), A)[0]


@pytest.mark.parametrize(
    "step",
    ["cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuMemAlloc_v2", "cuLaunchKernel"],
)
def test_a_kernel_that_does_not_load_is_one_warning_and_torchs_result(step):
    A = matrices()
    with controlled(failing=step.encode(), failure=INVALID_IMAGE), plan.forced() as ran:
        results, messages = with_warnings(lambda: [linalg.inv(A), linalg.inv(A)])
    assert_close(results, [torch.linalg.inv(A)] * 2)
    assert [call.backend for call in ran] == [plan.ATEN] * 2
    assert len(messages) == 1 and f"inv of 2x2 torch.float32: {step} gave CUDA error 200" in messages[0]


def shared_solve(solve):
    torch.manual_seed(0)
    return solve(matrices(1, 16), torch.randn(9, 16, 1))


CALLS = {
    "backward": lambda module, A: gradient_of_inverse(module.inv, A),
    "shared factors": lambda module, A: shared_solve(module.solve),
    "matrix function": lambda module, A: module.matrix_exp(A),
    "isclose": lambda module, A: (torch if module is torch.linalg else torch_linalg_ext).isclose(A, A.mT),
}


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_call_survives_a_broken_compiler(name, routed, monkeypatch):
    monkeypatch.setattr(recipes, "_text", lambda *_: "not C++")
    A = matrices()
    expected = CALLS[name](torch.linalg, A)
    try:
        if routed:
            torch_linalg_ext.enable()
        actual, messages = with_warnings(lambda: CALLS[name](torch.linalg if routed else linalg, A))
    finally:
        torch_linalg_ext.disable()
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert messages and len(set(messages)) == len(messages)
    assert all("compiler failed" in message for message in messages)


def test_a_lack_of_memory_is_not_held_against_a_kernel():
    A = matrices()
    with plan.forced() as ran:
        with controlled(failing=b"cuModuleLoadData", failure=OUT_OF_MEMORY), pytest.warns(match="error 2"):
            linalg.inv(A)
        linalg.inv(A)
    assert [call.backend for call in ran] == [plan.ATEN, "simulator"]


def test_a_failed_launch_raises():
    A = matrices()
    linalg.inv(A)
    with (
        controlled(failing=b"cuLaunchKernel", failure=LAUNCH_FAILED),
        pytest.raises(RuntimeError, match="cuLaunchKernel gave CUDA error 719"),
    ):
        linalg.inv(A)


@pytest.mark.parametrize(
    ("op", "n", "right", "wrong"),
    [
        ("inv", 2, '#include "cuda/grid.h"', '#define __syncwarp(...)\n#include "cuda/grid.h"'),
        ("inv", 9, '#include "cuda/grid.h"', '#define __shfl_xor_sync(m, x, d) x\n#include "cuda/grid.h"'),
        ("svdvals", 9, "true>(launch)", "true>(launch); *static_cast<float*>(launch.tensors[2].data) = 0"),
    ],
    ids=["barrier", "shuffle", "second kernel"],
)
def test_a_wrong_kernel_never_sees_the_users_data(op, n, right, wrong, monkeypatch):
    text = recipes._text
    monkeypatch.setattr(recipes, "_text", lambda *args: text(*args).replace(right, wrong))
    A = matrices(5, n)
    with controlled(stream=4), recorded() as calls, pytest.warns(match="gave a wrong result in its check"):
        assert_close(getattr(linalg, op)(A), getattr(torch.linalg, op)(A))
    assert launches(calls) and all(call.stream != 4 for call in launches(calls))


def test_the_probe_names_what_keeps_every_kernel_from_a_gpu():
    probe = on_simulator().runtime.probe
    assert (
        probe(simulator.new_device(capability=70)) == "ours need compute capability 7.5, and this GPU has 7.0"
    )
    with controlled(skips=True):
        assert "our solve of 3x3 torch.float32 gave a wrong result" in probe(simulator.new_device())
    assert probe(here()) == ""


def test_the_check_is_hidden_from_modes_and_leaves_the_random_state():
    A, state = matrices(), torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"), plan.forced() as ran:
        inverse = torch.vmap(linalg.inv)(A)
    assert_close(inverse, torch.linalg.inv(A))
    assert ran == [("inv", "simulator", "thread")] and torch.equal(torch.get_rng_state(), state)


WITHOUT_A_DRIVER = """
import torch, torch_linalg_ext
from torch_linalg_ext._dispatch import native
with torch_linalg_ext.precompile("9.0"):
    pass
maps = open("/proc/self/maps").read()
assert "libnvrtc" in maps and ("libcuda.so" not in maps or torch.version.cuda)
assert not torch.cuda.is_initialized()
if not torch.version.cuda:
    assert "was not found in lib" in native.load("cuda").probe(0)
"""


def test_importing_and_compiling_leave_the_gpu_to_a_forked_child():
    subprocess.run([sys.executable, "-c", WITHOUT_A_DRIVER], check=True)
