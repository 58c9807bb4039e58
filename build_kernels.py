"""Compiles csrc/ into one shared library for each backend, with ninja.

`setup.py` calls `build`. Running this file builds the libraries into the source tree, for development;
its arguments, if any, name the backends to build, and `native` stands for this processor's.
docs/install.md lists the environment variables.
"""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import build_cuda

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "csrc"

# The libraries use only what torch 2.10's stable ABI has, so they load under every later torch.
COMMON = ["-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{SOURCES}"]
HOST = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math", "-Wall", "-Wno-psabi"]
# Kernels are vectorized by hand. Their loops must unroll completely where the sizes are constants.
KERNEL = ["-O2", "-ffp-contract=fast", "-fno-tree-vectorize"]
GCC_UNROLLING = [
    "-fpeel-loops",
    "--param=max-completely-peeled-insns=4000",
    "--param=max-peel-branches=256",
    "-Wno-maybe-uninitialized",
    "-Wno-uninitialized",  # GCC 12 warns about its own AVX-512 header
]
# isclose rounds as torch.isclose does, so its products must not be fused.
COMPARE = ["-O3", "-ffp-contract=off"]
X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
}


class BuildError(Exception):
    """The build cannot go on; the message says what to do."""


@dataclass
class Object:
    name: str
    source: Path
    flags: list[str]


def _switch(name: str) -> bool | None:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise BuildError(f"{name} must be 0 or 1, but it is {value!r}.")
    return None if value == "" else value == "1"


def _torch_directory() -> Path:
    spec = importlib.util.find_spec("torch")
    directory = Path(spec.origin).parent if spec and spec.origin else None
    if directory is None or not (directory / "include/torch/csrc/stable/version.h").exists():
        raise BuildError("Building needs torch 2.11 or newer: pip install 'torch>=2.11'.")
    return directory


def _find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"The C++ compiler {command[0]!r} was not found. Install GCC or Clang "
            "(on Debian and Ubuntu: apt install g++), or set CXX to its path."
        )
    return command


def _check_platform() -> None:
    if sys.platform not in ("linux", "darwin") or sys.maxsize < 2**32:
        raise BuildError(
            f"torch_linalg_ext builds on 64-bit Linux and macOS, but this is {platform.system()} "
            f"({platform.architecture()[0]}). On Windows, install it under WSL."
        )


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _find_toolkit(cxx: list[str], only: Sequence[str]) -> build_cuda.Toolkit | None:
    wanted = _switch("TORCH_LINALG_EXT_CUDA")
    if only:
        wanted = "cuda" in only
    if wanted is False:
        return None
    try:
        return build_cuda.find_toolkit(cxx, _say)
    except build_cuda.Unusable as reason:
        if wanted:
            raise BuildError(f"The CUDA kernels are required, but {reason}") from None
        _say(f"Leaving out the CUDA kernels, because {reason}")
        return None


def _native_backend() -> str:
    """The library that an import on this machine loads."""
    import torch

    best = torch.backends.cpu.get_cpu_capability().lower()
    return os.environ.get("TORCH_LINALG_EXT_ISA", "").lower() or (best if best in X86_FLAGS else "baseline")


def _kernel_objects(backend: str, source: str, flags: list[str]) -> list[Object]:
    """The backend's kernel file, once for each header in csrc/kernels."""
    return [
        Object(
            f"{backend}/{header.stem}",
            SOURCES / source,
            [
                *flags,
                f"-DTLE_KERNEL={header.stem.title().replace('_', '')}",
                f'-DTLE_KERNEL_NAME="{header.stem}"',
                f'-DTLE_KERNEL_HEADER="kernels/{header.name}"',
            ],
        )
        for header in sorted((SOURCES / "kernels").glob("*.h"))
    ]


def _backends(is_gcc: bool, toolkit: build_cuda.Toolkit | None) -> dict[str, list[Object]]:
    backends = {}
    kernel = KERNEL + (GCC_UNROLLING if is_gcc else [])
    instruction_sets = {"baseline": [], **(X86_FLAGS if platform.machine() == "x86_64" else {})}
    for name, isa in instruction_sets.items():
        backends[name] = [
            *_kernel_objects(name, "cpu/kernel.cpp", kernel + isa),
            Object(f"{name}/driver", SOURCES / "cpu/driver.cpp", kernel + isa),
            Object(f"{name}/transfer", SOURCES / "cpu/transfer.cpp", KERNEL + isa),
            Object(f"{name}/tape", SOURCES / "tape/cpu.cpp", kernel + isa),
            Object(f"{name}/compare", SOURCES / "cpu/compare.cpp", COMPARE + isa),
        ]
    if _switch("TORCH_LINALG_EXT_EMULATOR"):
        backends["emulator"] = [
            *_kernel_objects("emulator", "emulator/kernel.cpp", ["-O1", "-Wno-maybe-uninitialized"]),
            Object("emulator/fibers", SOURCES / "emulator/fibers.cpp", ["-O2"]),
            Object("emulator/probe", SOURCES / "emulator/probe.cpp", ["-O1"]),
            Object("emulator/tape", SOURCES / "tape/emulator.cpp", ["-O1"]),
            Object("emulator/compare", SOURCES / "emulator/compare.cpp", ["-O1", "-ffp-contract=off"]),
        ]
    if toolkit:
        flags = ["-O3", *toolkit.architectures]
        backends["cuda"] = [
            *_kernel_objects("cuda", "cuda/kernel.cu", flags),
            Object("cuda/probe", SOURCES / "cuda/probe.cu", flags),
            Object("cuda/tape", SOURCES / "tape/cuda.cu", flags),
            Object("cuda/compare", SOURCES / "cuda/compare.cu", [*flags, "--fmad=false"]),
        ]
    return backends


def _ninja_file(backends: dict[str, list[Object]], cxx: list[str], toolkit: build_cuda.Toolkit | None) -> str:
    def command(*words: str) -> str:
        return shlex.join(words).replace("$", "$$")

    def path(source: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(source))

    torch = _torch_directory()
    binding = ["-O2", "-isystem", f"{torch}/include"]
    shared = [
        Object(f"bindings/{name}", SOURCES / f"bindings/{name}.cpp", binding)
        for name in ("tensors", "plan", "run", "is_close", "tape")
    ]
    shared.append(Object("bindings/load_tape", SOURCES / "tape/load.cpp", binding))
    device = [*(toolkit.command if toolkit else ["nvcc"]), "-Xcompiler=-fPIC,-fvisibility=hidden"]
    libraries = command(f"-L{torch}/lib", "-ltorch_cpu")
    if sys.platform == "darwin":  # where torch's libraries are named by @rpath
        libraries += " -Wl,-rpath,@loader_path/../../torch/lib"
    dependencies = "-MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc\n  description = $out"
    lines = [
        f"rule cpp\n  command = {command(*cxx, *COMMON, *HOST)} $flags {dependencies}",
        f"rule cu\n  command = {command(*device, *COMMON, '--expt-relaxed-constexpr')} $flags {dependencies}",
        f"rule link\n  command = $linker -shared $in -o $out {libraries}\n  description = $out",
    ]
    objects = list(shared)
    for name, own in backends.items():
        defines = [f"-DTLE_NAMESPACE=_torch_linalg_ext_{name}", *(["-DUSE_CUDA"] if name == "cuda" else [])]
        own = [*own, Object(f"{name}/backend", SOURCES / "bindings/backend.cpp", binding + defines)]
        objects += own
        inputs = " ".join(f"{item.name}.o" for item in own + shared)
        linker = command(*(device if name == "cuda" else cxx))
        lines.append(f"build {name}.so: link {inputs}\n  linker = {linker}")
    for item in objects:
        rule = item.source.suffix[1:]
        lines.append(f"build {item.name}.o: {rule} {path(item.source)}\n  flags = {command(*item.flags)}")
    return "\n".join(lines) + "\n"


def build(scratch: Path, package: Path, only: Sequence[str] = ()) -> list[Path]:
    """Builds in `scratch`, puts the libraries in `package`/_lib, and returns their paths. `only` names
    the backends to build, if not all."""
    _check_platform()
    only = [_native_backend() if name == "native" else name for name in only]
    cxx = _find_compiler()
    toolkit = _find_toolkit(cxx, only)
    version = subprocess.run([*cxx, "--version"], capture_output=True, text=True, check=True).stdout
    backends = _backends(is_gcc="clang" not in version, toolkit=toolkit)
    if unknown := set(only) - set(backends):
        raise BuildError(f"There is no backend {unknown.pop()!r}; this build has {', '.join(backends)}.")
    libraries = [f"{name}.so" for name in only or backends]
    scratch.mkdir(parents=True, exist_ok=True)
    (scratch / "build.ninja").write_text(_ninja_file(backends, cxx, toolkit))

    import ninja

    _say(f"Compiling the kernels that are out of date, for {', '.join(only or backends)}.")
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    command: list[str | Path] = [Path(ninja.BIN_DIR) / "ninja", "-C", scratch, "-j", jobs, *libraries]
    if subprocess.run(command, check=False).returncode:
        raise BuildError("The kernels did not compile; the compiler's messages are above.")

    (package / "_lib").mkdir(parents=True, exist_ok=True)
    targets = [package / "_lib" / library for library in libraries]
    for target in targets:
        target.unlink(missing_ok=True)  # a running process keeps the file that it has mapped
        shutil.copy(scratch / target.name, target)
    return targets


if __name__ == "__main__":
    try:
        build(ROOT / "build" / "kernels", ROOT / "torch_linalg_ext", sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
