"""The Python side of the simulator, which runs the GPU's generated text on the host for the tests.

The host's compiler stands in for NVRTC here, and csrc/simulator for the driver.
"""

import contextlib
import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._dispatch import native
from .errors import Unavailable
from .nvrtc import Compiled, Source

_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\((.*?)\)\s+)?(\w+)\(")


class HostCompiler:
    def __init__(self) -> None:
        self._command = shlex.split(os.environ.get("CXX") or "c++")
        self.name = subprocess.check_output([*self._command, "--version"], text=True)

    def options(self, source: Source, capability: int) -> list[str]:
        language = ["-std=c++17", "-nostdinc", "-w", "-O0", "-ffp-contract=off", "-fvisibility=hidden"]
        return [f"-D__CUDA_ARCH__={10 * capability}", *language, "-shared", "-fPIC", "-pipe", "-s"]

    def compile(self, source: str, options: Sequence[str], headers: Path) -> Compiled:
        entries = "".join(f"\nTLE_SIMULATE({name}, {bounds})" for bounds, name in _KERNEL.findall(source))
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "module.so")
            files = [f"-I{headers}", "-include", "simulator/device.h", "-xc++", "-", "-o", str(library)]
            command = [*self._command, *options, *files]
            result = subprocess.run(
                command, input=source + entries, capture_output=True, text=True, check=False
            )
            if result.returncode:
                raise Unavailable(f"the host's compiler failed:\n{result.stderr}")
            return Compiled(library.read_bytes(), result.stderr)


find_compiler = functools.cache(HostCompiler)


class _Controls(ctypes.Structure):
    """As in csrc/simulator/controls.h, which explains the fields."""

    _fields_ = (
        ("device", ctypes.c_int),
        ("stream", ctypes.c_int),
        ("skips", ctypes.c_bool),
        ("captures", ctypes.c_bool),
        ("records", ctypes.c_bool),
        ("failing", ctypes.c_char * 64),
        ("failure", ctypes.c_int),
    )


class Launch(NamedTuple):
    device: int
    stream: int
    blocks: int
    threads: int
    shared_bytes: int


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(native.load("simulator").path))
    library.tle_simulator_calls.restype, library.tle_simulator_replay.restype = ctypes.c_char_p, ctypes.c_bool
    return library


def new_device(capability: int = 90) -> int:
    """Adds a GPU, on which nothing is loaded. The first, number 0, is there from the start."""
    return int(_library().tle_simulator_new_device(capability))


def current_context() -> int | None:
    """The GPU whose context is current in this thread."""
    device = ctypes.c_int()
    return None if _library().cuCtxGetDevice(ctypes.byref(device)) else device.value


@contextlib.contextmanager
def context_of(device: int) -> Iterator[None]:
    """Makes a GPU's context current in this thread, as torch does."""
    context, library = ctypes.c_void_p(), _library()
    if library.cuInit(0) or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        raise ValueError(f"there is no GPU {device}")
    library.cuCtxPushCurrent_v2(context)
    try:
        yield
    finally:
        library.cuCtxPopCurrent_v2(ctypes.byref(context))


@contextlib.contextmanager
def controlled(**values: Any) -> Iterator[None]:
    """Sets some of the controls for a while, in every thread."""
    controls = _Controls.in_dll(_library(), "tle_simulator_controls")
    previous = _Controls.from_buffer_copy(controls)
    try:
        for name, value in values.items():
            getattr(_Controls, name).__set__(controls, value)
        yield
    finally:
        ctypes.pointer(controls)[0] = previous


@contextlib.contextmanager
def recorded() -> Iterator[list[str | Launch]]:
    """Yields a list that afterwards holds each launch, and the name of each other call of the driver."""
    calls: list[str | Launch] = []
    try:
        with controlled(records=True):
            yield calls
    finally:
        for name, *numbers in map(str.split, _library().tle_simulator_calls().decode().splitlines()[1:]):
            calls.append(Launch(*map(int, numbers)) if numbers else name)


def replay() -> None:
    """Runs, once, the launches that were made under `controlled(captures=True)`."""
    if not _library().tle_simulator_replay():
        raise RuntimeError("a captured launch failed")
