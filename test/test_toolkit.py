"""How the build finds nvcc and chooses architectures. A shell script stands in for nvcc."""

import pytest

import build_cuda
import build_kernels
from build_kernels import BuildError

KNOWN = {70, 75, 80, 86, 89, 90, 100, 120}


def install_nvcc(home, compiles=True):
    listed = " ".join(f"compute_{arch}" for arch in KNOWN)
    trial = "exit 0" if compiles else "echo unsupported GNU version >&2; exit 1"
    (home / "bin").mkdir(parents=True)
    nvcc = home / "bin" / "nvcc"
    nvcc.write_text(f'#!/bin/sh\nif [ "$1" = --list-gpu-arch ]; then echo {listed}; else {trial}; fi\n')
    nvcc.chmod(0o755)
    return str(nvcc)


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    for name in ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "TORCH_LINALG_EXT_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    monkeypatch.setattr(build_cuda, "USUAL_HOME", str(tmp_path / "usual"))
    monkeypatch.setattr(build_cuda, "visible_gpus", list)


def test_the_search_follows_torch(monkeypatch, tmp_path):
    with pytest.raises(build_cuda.Unusable, match=r"nvcc was not found.*CUDA_HOME"):
        build_cuda.find_nvcc()
    for place in ("usual", "path", "CUDA_PATH", "CUDA_HOME"):
        nvcc = install_nvcc(tmp_path / place)
        if place.isupper():
            monkeypatch.setenv(place, str(tmp_path / place))
        assert build_cuda.find_nvcc() == nvcc


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([], "7.5 8.0 8.6 9.0 10.0 12.0+PTX"),
        ([75], "7.5+PTX"),
        ([90, 86, 90], "8.6 9.0+PTX"),
        ([103, 120], "10.0+PTX 12.0+PTX"),
    ],
)
def test_default_architectures(gpus, expected):
    assert build_cuda.default_list(KNOWN, gpus) == expected


@pytest.mark.parametrize("separator", [";", " ", ", "])
def test_names_are_accepted_and_old_or_unknown_architectures_skipped(separator):
    said = []
    arch_list = separator.join(["Volta", "Ampere", "8.6", "9.0a", "12.1"])
    assert build_cuda.architecture_flags(arch_list, KNOWN, said.append) == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_86,code=sm_86",
        "-gencode=arch=compute_86,code=compute_86",
        "-gencode=arch=compute_90a,code=sm_90a",
    ]
    assert "7.0+PTX: the kernels need 7.5" in said[0] and "12.1: this nvcc does not know it" in said[1]


@pytest.mark.parametrize(
    ("cxx", "expected"),
    [("g++ -m64", "-ccbin g++ -Xcompiler=-m64"), ("ccache g++", "-ccbin g++"), ("c++", "-ccbin c++")],
)
def test_host_compiler(cxx, expected):
    assert build_cuda.host_flags(cxx.split()) == expected.split()


@pytest.mark.parametrize(
    ("compiles", "arch_list", "cause"),
    [
        (None, "", "nvcc was not found"),
        (False, "", "unsupported GNU version"),
        (True, "Pascal", "no architecture of 'Pascal' is left"),
        (True, "8.0;sm_90", "TORCH_CUDA_ARCH_LIST has 'sm_90'; write versions such as 9.0"),
    ],
)
def test_an_unusable_toolkit_is_skipped_unless_required(
    compiles, arch_list, cause, monkeypatch, tmp_path, capsys
):
    if compiles is not None:
        install_nvcc(tmp_path / "path", compiles)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    assert build_kernels._find_toolkit(["c++"], ()) is None
    assert cause in capsys.readouterr().err
    with pytest.raises(BuildError, match=cause):
        build_kernels._find_toolkit(["c++"], ["cuda"])
    monkeypatch.setenv("TORCH_LINALG_EXT_CUDA", "1")
    with pytest.raises(BuildError, match=cause):
        build_kernels._find_toolkit(["c++"], ())


def test_a_usable_toolkit_is_used_unless_declined(monkeypatch, tmp_path):
    nvcc = install_nvcc(tmp_path / "path")
    toolkit = build_kernels._find_toolkit(["c++"], ())
    assert toolkit.command == [nvcc, "-ccbin", "c++"]
    assert toolkit.architectures[0] == "-gencode=arch=compute_75,code=sm_75"
    assert build_kernels._find_toolkit(["c++"], ["baseline"]) is None
    monkeypatch.setenv("TORCH_LINALG_EXT_CUDA", "0")
    assert build_kernels._find_toolkit(["c++"], ()) is None
