"""NVRTC, the cache on disk, and `precompile`."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_linalg_ext
from torch_linalg_ext import linalg
from torch_linalg_ext._cuda import cache, nvrtc
from torch_linalg_ext._cuda.compiler import Compiler, Source
from torch_linalg_ext._cuda.errors import Unavailable
from torch_linalg_ext._cuda.recipes import Comparison
from torch_linalg_ext._cuda.runtime import PROBE
from torch_linalg_ext._dispatch import native, plan

SOURCE = Source(
    '#include "own/factor.h"\nextern "C" __global__ void f(float* x) { *x = x[1] * kFactor + x[2]; }'
)
CUBIN = b"\x7fELF"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """The text of each."""
    texts, compile = [], nvrtc.Nvrtc.compile
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", lambda *args: texts.append(args[1]) or compile(*args))
    return texts


@pytest.fixture
def new_compiler(tmp_path):
    """As a new process has it, with headers of its own."""

    def make(factor=3, place="héaders here"):
        (tmp_path / place / "own").mkdir(parents=True, exist_ok=True)
        (tmp_path / place / "own/factor.h").write_text(f"constexpr float kFactor = {factor};")
        return Compiler(nvrtc.find, tmp_path / place)

    return make


def test_only_a_change_of_the_code_compiles_again(new_compiler, compilations, monkeypatch):
    image = new_compiler().image(SOURCE, 90)
    assert image.startswith(CUBIN)
    assert new_compiler(place="moved").image(SOURCE, 90) == image and len(compilations) == 1
    others = [
        new_compiler().image(SOURCE, 75),
        new_compiler().image(SOURCE._replace(contract=False), 90),
        new_compiler().image(Source(SOURCE.text.replace("+", "-")), 90),
        new_compiler(factor=5).image(SOURCE, 90),
    ]
    assert len({image, *others}) == 5
    monkeypatch.setattr(nvrtc.find(), "name", "NVRTC 99.0")
    new_compiler().image(SOURCE, 90)
    assert len(compilations) == 6


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b"?" + b[100:]])
def test_a_damaged_file_is_replaced(new_compiler, compilations, folder, damage):
    image = new_compiler().image(SOURCE, 90)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert new_compiler().image(SOURCE, 90) == new_compiler().image(SOURCE, 90) == image
    assert len(compilations) == 2


def test_readers_never_see_half_a_file(folder):
    images = [bytes([k]) * 300_000 for k in range(4)]
    cache.write("key", images[0])

    def write_and_read(k):
        cache.write("key", images[k % 4])
        return cache.read("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(60))) <= set(images)
    assert os.listdir(folder) == ["key"]


@pytest.mark.parametrize("has_home", [True, False])
def test_a_cache_that_cannot_be_written_costs_only_time(new_compiler, folder, monkeypatch, has_home):
    folder.touch()  # which stops root too, as permissions would not
    if not has_home:
        monkeypatch.delenv(cache.VARIABLE)
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert new_compiler().image(SOURCE, 90).startswith(CUBIN)
    with pytest.raises((OSError, RuntimeError)):
        new_compiler().image(SOURCE, 90, must_store=True)


def test_the_cache_is_the_users(monkeypatch):
    monkeypatch.delenv(cache.VARIABLE)
    monkeypatch.setenv("HOME", "/somewhere")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.directory() == Path("/somewhere/.cache/torch_linalg_ext")
    monkeypatch.setenv("XDG_CACHE_HOME", "/elsewhere")
    assert cache.directory() == Path("/elsewhere/torch_linalg_ext")


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(new_compiler):
    image = new_compiler().image(SOURCE, 990)
    assert b".target sm_1" in image and image.endswith(b"\0")
    with pytest.raises(Unavailable, match=r"cannot compile for compute capability 2\.0"):
        new_compiler().image(SOURCE, 20)


def test_nvrtcs_errors_and_report(new_compiler):
    with pytest.raises(Unavailable, match=r"NVRTC_ERROR_COMPILATION:\n.*undeclared_name"):
        new_compiler().compile(Source("int x = undeclared_name;"), 90)
    indexed = 'extern "C" __global__ void f(int* x) { volatile int a[64]; a[x[0]] = x[1]; *x = a[x[2]]; }'
    assert new_compiler().compile(Source(indexed), 90).stack_bytes == 256
    compiled = new_compiler().compile(SOURCE, 90)
    assert compiled.stack_bytes == 0 < compiled.registers


@pytest.mark.parametrize(("cuda", "place"), [("12.6", "cuda_nvrtc"), ("13.0", "cu13"), (None, "cu13")])
def test_nvrtc_is_looked_for_where_torchs_wheels_have_it(cuda, place, tmp_path, monkeypatch):
    library = tmp_path / f"nvidia/{place}/lib/libnvrtc.so.{(cuda or '13')[:2]}"
    library.parent.mkdir(parents=True)
    library.touch()
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert nvrtc._candidates() == [library.name] * bool(cuda) + [str(library)]
    monkeypatch.setattr(nvrtc, "_candidates", lambda: [str(library)])
    with pytest.raises(Unavailable, match=r"NVRTC did not load.*install a CUDA build of torch"):
        nvrtc.find.__wrapped__()


def test_precompile_stores_what_a_gpu_will_ask_for(compilations, folder):
    A = torch.randn(2, 2, requires_grad=True)
    with torch_linalg_ext.precompile("7.5", "9.0"):
        linalg.inv(A).sum().backward()
        linalg.det(A.detach())  # by the shortcut for one matrix
        linalg.inv(torch.randn(40, 40))  # which a GPU leaves to torch
        assert torch_linalg_ext.allclose(A > 0, A > 0)
    linalg.cholesky(torch.eye(2))
    assert len(compilations) == len(os.listdir(folder)) == 10

    runtime = native.load("cuda").runtime
    calls = [PROBE, *((name, 0, torch.float32, 2, 2, 0) for name in ("inv", "inv_backward", "det"))]
    for recipe in [Comparison(torch.uint8), *(runtime.recipes(*call)[0] for call in calls)]:
        for capability in (75, 90):
            assert runtime.compiler.image(*recipe.sources(), capability).startswith(CUBIN)
    assert len(compilations) == 10


@pytest.mark.parametrize("capability", ["7.0", "sm_90", 9.0, "9", ""])
def test_precompile_refuses_what_is_no_capability(capability):
    with pytest.raises(ValueError, match=r'such as "9\.0"'), torch_linalg_ext.precompile(capability):
        pass


def test_precompile_stops_with_its_block(compilations):
    with pytest.raises(ZeroDivisionError), torch_linalg_ext.precompile("9.0"):
        _ = 1 / 0
    assert plan.precompiler is None and not compilations
