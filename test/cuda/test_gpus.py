"""A library that cannot run on a GPU, or is wrong there, leaves the work to torch. No GPU is needed here."""

import os
import shlex
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import build_kernels
from torch_linalg_ext._dispatch import native
from torch_linalg_ext._dispatch.gpus import Gpus


class Library:
    def __init__(self, **faults):
        self.faults, self.probed = faults, []

    def probe(self, device):
        self.probed.append(device)
        return self.faults.get(f"device{device}", "")


def messages_and_libraries(gpus, devices):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        libraries = [gpus.library_for(device) for device in devices]
    return [str(warning.message) for warning in caught], libraries


def test_a_missing_library_is_one_warning():
    messages, libraries = messages_and_libraries(Gpus(lambda: "it was not built"), [0, 1, 0])
    assert messages == ["CUDA tensors go to torch's own kernels: it was not built."]
    assert libraries == [None] * 3


def test_each_device_is_probed_once_and_fails_alone():
    library = Library(device1="no kernel image")
    messages, libraries = messages_and_libraries(Gpus(lambda: library), [0, 1, 2, 1, 0])
    assert libraries == [library, None, library, None, library]
    assert library.probed == [0, 1, 2]
    assert len(messages) == 1 and "no kernel image" in messages[0]


def test_racing_threads_load_once():
    library, loads, start = Library(), [], threading.Barrier(4)

    def load():
        loads.append(None)
        threading.Event().wait(0.05)  # lets the others run
        return library

    def first_call(_):
        start.wait()
        return gpus.library_for(0)

    gpus = Gpus(load)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_call, range(4))) == [library] * 4
    assert len(loads) == 1 and library.probed == [0]


@pytest.mark.parametrize(("content", "cause"), [(None, "built without"), (b"text", "did not load")])
def test_a_failed_load_gives_its_cause_and_remedy(content, cause, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(native, "_LIBRARIES", tmp_path)
    monkeypatch.setattr(native, "load", native.Backend)
    if content:
        (tmp_path / "cuda.so").write_bytes(content)
    reason = native.load_cuda()
    assert cause in reason and "install it again" in reason


def test_rocm_is_one_warning(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    messages, libraries = messages_and_libraries(Gpus(native.load_cuda), [0, 1])
    assert messages == ["CUDA tensors go to torch's own kernels: ours do not run on ROCm."]
    assert libraries == [None] * 2


def test_another_kind_of_device_is_one_warning(monkeypatch):
    monkeypatch.setattr(native, "gpus", Gpus(native.load_cuda))
    on_mps = SimpleNamespace(is_cpu=False, is_cuda=False, is_meta=False, device=torch.device("mps"))
    with pytest.warns(match="mps tensors go to torch's own kernels") as caught:
        for tensor in (on_mps, torch.empty(1, device="meta"), on_mps):
            assert native.backend_for(tensor) is None
    assert len(caught) == 1


LOOK_UP = """
#include "launcher/symbols.h"
extern "C" int call(const char* library, const char* name) try {
  return tle::torch_function<int()>(library, name)();
} catch (const std::runtime_error&) {
  return -1;
}
"""
STAYS_PRIVATE = """
import ctypes, sys, torch
call, library, name = ctypes.CDLL(sys.argv[1]).call, b"libtorch_cpu.so", "aoti_torch_dtype_float64"
assert call(library, name.encode()) == 7
assert call(library, b"absent") == call(b"libabsent.so", name.encode()) == -1
assert not hasattr(ctypes.CDLL(None), name)
ctypes.CDLL(library.decode(), ctypes.RTLD_GLOBAL)
assert hasattr(ctypes.CDLL(None), name), "the check above could not have failed"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built on Linux only")
def test_looking_up_a_function_of_torch_does_not_publish_its_library(tmp_path):
    """On libtorch_cpu, which torch loads in the same way as libtorch_cuda."""
    compiler, library = shlex.split(os.environ.get("CXX") or "c++"), tmp_path / "look_up.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{build_kernels.SOURCES}", "-xc++", "-", "-ldl"]
    subprocess.run([*compiler, *flags, "-o", library], input=LOOK_UP, text=True, check=True)
    subprocess.run([sys.executable, "-c", STAYS_PRIVATE, library], check=True)
