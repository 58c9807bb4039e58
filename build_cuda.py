"""Finds a CUDA toolkit that works, and chooses the architectures to compile for."""

import itertools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

OLDEST = 75  # the kernels count on Turing's 64 KB of shared memory
# Machine code also runs on the later minor versions of its architecture, so these serve every desktop and
# data-centre GPU from 7.5 to 12.x.
WITHOUT_A_GPU = (75, 80, 86, 90, 100, 110, 120)
USUAL_HOME = "/usr/local/cuda"

# The names that torch.utils.cpp_extension accepts in TORCH_CUDA_ARCH_LIST.
NAMES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}

# It needs what the kernels need: C++17, the host's standard library, and a qualifier from CUDA 11.7.
TRIAL = """
#include <functional>
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1107
#error the kernels need CUDA 11.7 or newer
#endif
__global__ void trial(const __grid_constant__ int) {}
"""


class Unusable(Exception):
    """The CUDA kernels cannot be built here; the message says why."""


@dataclass(frozen=True)
class Toolkit:
    command: list[str]  # nvcc, with its host compiler
    architectures: list[str]  # its -gencode flags


def find_nvcc() -> str:
    """Looks where torch does: in CUDA_HOME or CUDA_PATH, else on PATH, else in the usual place."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (not home and shutil.which("nvcc")) or shutil.which(f"{home or USUAL_HOME}/bin/nvcc")
    if not nvcc:
        where = f"in {home}/bin" if home else f"on PATH or in {USUAL_HOME}/bin"
        raise Unusable(f"nvcc was not found {where}. Set CUDA_HOME to the toolkit's directory.")
    return nvcc


def host_flags(cxx: list[str]) -> list[str]:
    """nvcc takes the compiler and its options apart, and no launcher such as ccache."""
    programs = list(itertools.takewhile(lambda word: not word.startswith("-"), cxx))
    options = [word.replace(",", r"\,") for word in cxx[len(programs) :]]
    return ["-ccbin", programs[-1], *(f"-Xcompiler={word}" for word in options)]


def visible_gpus() -> list[int]:
    import torch

    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [10 * major + minor for major, minor in capabilities]


def default_list(known: set[int], gpus: list[int]) -> str:
    """The visible GPUs' architectures, else all. One that nvcc lacks gets the PTX of an earlier one."""
    nearest = {gpu: max((arch for arch in known if arch <= gpu), default=gpu) for gpu in gpus}
    chosen = sorted(set(nearest.values()) or known.intersection(WITHOUT_A_GPU))
    with_ptx = {*chosen[-1:], *(arch for gpu, arch in nearest.items() if arch != gpu)}
    return " ".join(f"{arch // 10}.{arch % 10}{'+PTX' * (arch in with_ptx)}" for arch in chosen)


def architecture_flags(arch_list: str, known: set[int], say: Callable[[str], None]) -> list[str]:
    """nvcc's flags for a list such as "8.0;9.0+PTX" or "Ampere Hopper"."""
    flags, used = [], []
    for word in re.findall(r"[^;,\s]+", arch_list):
        for arch in NAMES.get(word, word).split():
            match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", arch)
            if match is None:
                raise Unusable(
                    f"TORCH_CUDA_ARCH_LIST has {word!r}; write versions such as 9.0 or 8.6+PTX, "
                    "or names such as Hopper."
                )
            number = int(match[1] + match[2])
            if number < OLDEST:
                say(f"Skipping CUDA architecture {arch}: the kernels need 7.5 or newer.")
            elif number not in known:
                say(f"Skipping CUDA architecture {arch}: this nvcc does not know it.")
            else:
                used.append(arch)
                for code in ("sm", "compute") if match[4] else ("sm",):
                    flags.append(f"-gencode=arch=compute_{number}{match[3]},code={code}_{number}{match[3]}")
    if not flags:
        raise Unusable(f"no architecture of {arch_list!r} is left. Set TORCH_CUDA_ARCH_LIST.")
    say(f"CUDA architectures: {' '.join(used)}")
    return list(dict.fromkeys(flags))


def _output_of(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise Unusable(f"{command[0]} does not start: {error}") from None
    if result.returncode:
        raise Unusable(f"{command[0]} failed a trial:\n{(result.stdout + result.stderr).strip()}")
    return result.stdout


def find_toolkit(cxx: list[str], say: Callable[[str], None] = print) -> Toolkit:
    """A toolkit that has compiled and linked a small kernel with this host compiler."""
    nvcc = find_nvcc()
    known = {int(number) for number in re.findall(r"compute_(\d+)", _output_of([nvcc, "--list-gpu-arch"]))}
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if arch_list in ("", "native"):
        arch_list = default_list(known, visible_gpus())
    toolkit = Toolkit([nvcc, *host_flags(cxx)], architecture_flags(arch_list, known, say))
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "trial.cu")
        source.write_text(TRIAL)
        flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", toolkit.architectures[0]]
        _output_of([*toolkit.command, *flags, str(source), "-o", f"{directory}/trial.so"])
    return toolkit
