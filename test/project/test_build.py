"""What a build or an import says when it cannot go on."""

import importlib.util
import runpy
import subprocess
import sys

import pytest
import torch

import build_kernels
from build_kernels import BuildError
from torch_linalg_ext._dispatch import native, private


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Starts a build with the given variables, and with Python standing in for the compiler."""

    def start(**variables):
        for name, value in {"CXX": sys.executable, **variables}.items():
            monkeypatch.setenv(name, value)
        build_kernels.build(tmp_path / "scratch", tmp_path / "package")

    return start


def test_missing_compiler(build):
    with pytest.raises(BuildError, match=r"'no-such-compiler' was not found\. Install GCC or Clang.*CXX"):
        build(CXX="no-such-compiler")


def test_setup_reports_a_missing_compiler_without_a_traceback(monkeypatch, tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    monkeypatch.setenv("CXX", "no-such-compiler")
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    result = subprocess.run(command, cwd=build_kernels.ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "error: The C++ compiler 'no-such-compiler' was not found" in result.stderr
    assert "Traceback" not in result.stderr


def test_bad_switch(build):
    with pytest.raises(BuildError, match="TORCH_LINALG_EXT_EMULATOR must be 0 or 1, but it is 'yes'"):
        build(TORCH_LINALG_EXT_EMULATOR="yes")


def test_unsupported_platform(build, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(BuildError, match=r"builds on 64-bit Linux and macOS.*WSL"):
        build()
    assert not (tmp_path / "scratch").exists()


def test_native_is_the_library_that_an_import_loads():
    assert build_kernels._native_backend() == native.cpu.name


@pytest.mark.parametrize("installed", [False, True], ids=["no-torch", "no-stable-headers"])
def test_building_needs_a_recent_torch(installed, build, monkeypatch, tmp_path):
    spec = importlib.util.spec_from_file_location("torch", tmp_path / "__init__.py") if installed else None
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
    with pytest.raises(BuildError, match=r"needs torch 2\.11 or newer: pip install"):
        build()


@pytest.mark.parametrize("version", ["2.10.0", "2.9.1+cu128", "2.10.0a0+git1234567", "1.13.1"])
def test_import_under_an_old_torch(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or newer.*pip install --upgrade") as error:
        runpy.run_path(private.__file__)
    assert version in str(error.value)


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0.dev20260101+cpu", "2.11.0a0+git1234567", "3.0.0"])
def test_import_under_a_supported_torch(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert runpy.run_path(private.__file__)["is_subclass_like"] is private.is_subclass_like


def test_import_names_a_missing_private_name(monkeypatch):
    monkeypatch.delattr(torch._C, "_dispatch_isTensorSubclassLike")
    with pytest.raises(
        ImportError, match=r"needs torch\._C\._dispatch_isTensorSubclassLike, which .*Upgrade"
    ):
        runpy.run_path(private.__file__)


def test_import_without_kernels(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "_LIBRARIES", tmp_path)
    with pytest.raises(ImportError, match=r"kernels are not in .*make build"):
        native._load_cpu()


def test_import_with_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("TORCH_LINALG_EXT_ISA", "mmx")
    with pytest.raises(
        ImportError, match=r"TORCH_LINALG_EXT_ISA is 'mmx', but this processor has .*baseline"
    ):
        native._load_cpu()
