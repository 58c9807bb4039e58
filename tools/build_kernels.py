"""Compiles csrc/ into one shared library for each backend, with ninja.

`setup.py` calls `build`. Running this file builds the libraries into the source tree, for development.
docs/install.md lists the environment variables.
"""

import argparse
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import build_units
from build_units import SOURCES, X86_FLAGS, Unit

ROOT = Path(__file__).resolve().parents[1]

# The libraries use only what torch 2.10's stable ABI has, so they load under every later torch.
COMMON = ["-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{SOURCES}"]
HOST = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math", "-Wall", "-Wno-psabi"]

# The libraries that compile their kernels when they run, and the folders of the headers that they need then.
_LAUNCHING = ("cuda", "simulator")
_DEVICE_FOLDERS = ("core", "algorithms", "kernels", "compare", "cuda")


class BuildError(Exception):
    """The build cannot go on; the message says what to do."""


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


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def _find_compiler() -> list[str]:
    command = _words("CXX") or ["c++"]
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


def _native_backend() -> str:
    """The library that an import on this machine loads."""
    import torch

    best = torch.backends.cpu.get_cpu_capability().lower()
    return os.environ.get("TORCH_LINALG_EXT_ISA", "").lower() or (best if best in X86_FLAGS else "baseline")


def _is_gcc(cxx: list[str]) -> bool:
    version = subprocess.run([*cxx, "--version"], capture_output=True, text=True, check=True).stdout
    return "clang" not in version


def _backends(is_gcc: bool, quick: bool) -> dict[str, list[Unit]]:
    is_x86 = platform.machine() == "x86_64"
    # The x86 baseline only serves processors without AVX2, so it is not worth the time to unroll.
    unrolled = dict.fromkeys(X86_FLAGS if is_x86 else (), True) | {"baseline": not is_x86}
    backends = {
        name: build_units.cpu_units(name, is_gcc=is_gcc, unrolled=unrolled[name] and not quick)
        for name in unrolled
    }
    if sys.platform == "linux":
        backends["cuda"] = build_units.launcher_units(simulated=False)
    if _switch("TORCH_LINALG_EXT_EMULATOR"):
        backends["emulator"] = build_units.emulator_units(is_gcc=is_gcc)
        if "cuda" in backends:
            backends["simulator"] = build_units.launcher_units(simulated=True)
    return backends


def _libraries(backends: dict[str, list[Unit]]) -> dict[str, list[Unit]]:
    """Each backend's file, with the units that bind it to torch."""
    flags = ["-O2", "-isystem", f"{_torch_directory()}/include"]
    shared = [
        Unit(f"bindings/{name}", SOURCES / f"bindings/{name}.cpp", flags)
        for name in ("tensors", "plan", "run", "is_close")
    ]

    def own(name: str) -> list[Unit]:
        key = "CUDA" if name == "cuda" else "CPU"
        defines = [f"-DTLE_NAMESPACE=_torch_linalg_ext_{name}", f"-DTLE_DISPATCH_KEY={key}"]
        units = [Unit(f"{name}/backend", SOURCES / "bindings/backend.cpp", flags + defines)]
        if name in _LAUNCHING:
            units.append(Unit(f"{name}/on_stream", SOURCES / "bindings/on_stream.cpp", flags + defines))
            units.append(Unit("bindings/first_use", SOURCES / "bindings/first_use.cpp", flags))
        else:
            units.append(Unit("bindings/on_threads", SOURCES / "bindings/on_threads.cpp", flags))
        if name in ("baseline", *X86_FLAGS):
            units.append(Unit(f"{name}/tape_ops", SOURCES / "bindings/tape.cpp", flags + defines))
            units.append(Unit("bindings/load_tape", SOURCES / "tape/load.cpp", flags))
            units += [
                Unit(f"bindings/{x}", SOURCES / f"bindings/{x}.cpp", flags)
                for x in ("plain", "direct", "routed_product")
            ]
        return units

    return {f"{name}.so": [*units, *own(name), *shared] for name, units in backends.items()}


def _ninja_file(targets: dict[str, list[Unit]], cxx: list[str], link: list[str]) -> str:
    def command(*words: str) -> str:
        return shlex.join(words).replace("$", "$$")

    def path(source: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(source))

    rest = "-MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc\n  description = $out"
    lines = [
        f"rule cpp\n  command = {command(*cxx, *COMMON, *HOST)} $flags {command(*_words('CXXFLAGS'))} {rest}",
        f"rule link\n  command = {command(*cxx)} $in -o $out {command(*link, *_words('LDFLAGS'))}",
        "  description = $out",
    ]
    for name, units in targets.items():
        lines.append(f"build {name}: link {' '.join(f'{unit.name}.o' for unit in units)}")
    for unit in {unit.name: unit for units in targets.values() for unit in units}.values():
        lines.append(f"build {unit.name}.o: cpp {path(unit.source)}\n  flags = {command(*unit.flags)}")
    return "\n".join(lines) + "\n"


def compile_targets(scratch: Path, targets: dict[str, list[Unit]], cxx: list[str], link: list[str]) -> None:
    """Compiles the units that are out of date, and links each target in `scratch`."""
    import ninja

    for unit in (unit for units in targets.values() for unit in units if unit.text):
        source = scratch / unit.source
        if not source.exists() or source.read_text() != unit.text:
            source.parent.mkdir(parents=True, exist_ok=True)
            source.write_text(unit.text)
    (scratch / "build.ninja").write_text(_ninja_file(targets, cxx, link))
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    if subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", scratch, "-j", jobs], check=False).returncode:
        raise BuildError("The kernels did not compile; the compiler's messages are above.")


def _copy_headers(directory: Path, simulated: bool) -> list[Path]:
    """The GPU's kernels are compiled from this copy, so that they match the library that starts them."""
    shutil.rmtree(directory, ignore_errors=True)
    for folder in (*_DEVICE_FOLDERS, *["simulator"] * simulated):
        shutil.copytree(SOURCES / folder, directory / folder, ignore=shutil.ignore_patterns("*.cpp"))
    return sorted(directory.rglob("*.h"))


def build(scratch: Path, directory: Path, only: Sequence[str] = (), quick: bool = False) -> list[Path]:
    """Builds in `scratch`, puts the libraries and headers in `directory`, and returns their paths. `only`
    names the backends to build, if not all. `quick` leaves out the code that is unrolled for
    the smallest sizes."""
    _check_platform()
    only = [_native_backend() if name == "native" else name for name in only]
    cxx = _find_compiler()
    backends = _backends(_is_gcc(cxx), quick)
    if unknown := set(only) - set(backends):
        raise BuildError(f"There is no backend {unknown.pop()!r}; this build has {', '.join(backends)}.")
    if {"emulator", *_LAUNCHING} & set(only):  # these two share their headers, so they change together
        only += [name for name in _LAUNCHING if name in backends and name not in only]
    libraries = _libraries({name: backends[name] for name in only or backends})
    link = ["-shared", f"-L{_torch_directory()}/lib", "-ltorch_cpu", "-ldl"]
    if sys.platform == "darwin":  # where torch's libraries are named by @rpath, and Python's are left open
        link += ["-Wl,-rpath,@loader_path/../../torch/lib", "-Wl,-undefined,dynamic_lookup"]

    _say(f"Compiling the kernels that are out of date, for {', '.join(only or backends)}.")
    compile_targets(scratch, libraries, cxx, link)
    directory.mkdir(parents=True, exist_ok=True)
    for name in libraries:
        (directory / name).unlink(missing_ok=True)  # a running process keeps the file that it has mapped
        shutil.copy(scratch / name, directory)
    headers = (
        _copy_headers(directory / "include", "simulator.so" in libraries) if "cuda.so" in libraries else []
    )
    return [*(directory / name for name in libraries), *headers]


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help="all by default; `native` stands for this processor's")
    parser.add_argument("--quick", action="store_true", help="no unrolled code for the smallest sizes")
    arguments = parser.parse_args()
    scratch, directory = ROOT / "build/kernels", ROOT / "torch_linalg_ext/_lib"
    if elsewhere := os.environ.get("TORCH_LINALG_EXT_LIBRARIES"):
        scratch, directory = Path(elsewhere, "objects"), Path(elsewhere)
    try:
        build(scratch, directory, arguments.backends, arguments.quick)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
