"""NVIDIA's run-time compiler, which every CUDA build of torch brings."""

import ctypes
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from .errors import Unavailable


class Source(NamedTuple):
    text: str  # it may include the headers of csrc that the package carries
    contract: bool = True  # whether a product may merge with a sum into one multiply-add
    quick: bool = False  # whether to spare the slowest optimizations, where NVRTC can


class Compiled(NamedTuple):
    image: bytes  # a cubin, or PTX with its final zero
    log: str

    def _most(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)))

    @property
    def registers(self) -> int:
        """Of a thread, by the assembler's report."""
        return self._most(r"Used (\d+) registers")

    @property
    def stack_bytes(self) -> int:
        """Of a thread: its arrays that are not in registers, and its spills."""
        return self._most(r"(\d+) bytes (?:stack frame|cumulative stack size)")


class Nvrtc:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", known)
        self._version, self._known = (major.value, minor.value), list(known)
        self.name = f"NVRTC {major.value}.{minor.value}"

    def _call(self, function: str, *args: object) -> None:
        if result := getattr(self._library, function)(*args):
            raise Unavailable(f"{function} gave {self._library.nvrtcGetErrorString(result).decode()}")

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, data)
        return data.raw

    def options(self, source: Source, capability: int) -> list[str]:
        """They ask for machine code, because a driver that is older than NVRTC refuses its PTX. A GPU
        that NVRTC does not know has a newer driver, and gets the PTX of an earlier GPU."""
        nearest = max((known for known in self._known if known <= capability), default=None)
        if nearest is None:
            raise Unavailable(f"{self.name} cannot compile for compute capability {capability / 10}")
        target = f"{'sm' if nearest == capability else 'compute'}_{nearest}"
        options = [
            f"-arch={target}",
            "-std=c++17",
            "-default-device",
            f"--fmad={str(source.contract).lower()}",
        ]
        options += ["--ptxas-options=-v"] + ["--minimal"] * (self._version >= (12, 4))
        if self._version >= (12, 9):
            # NVRTC's own cache would start the driver, after which a forked child cannot use the GPU.
            options += ["--no-cache"] + ["--Ofast-compile=min"] * source.quick
        return options

    def compile(self, source: str, options: Sequence[str], headers: Path) -> Compiled:
        words = [*(option.encode() for option in options), b"-I" + bytes(headers)]
        program = ctypes.c_void_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            result = self._library.nvrtcCompileProgram(
                program, len(words), (ctypes.c_char_p * len(words))(*words)
            )
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if result:
                raise Unavailable(
                    f"{self.name} gave {self._library.nvrtcGetErrorString(result).decode()}:\n{log}"
                )
            return Compiled(self._fetch(program, "PTX" if "compute_" in options[0] else "CUBIN"), log)
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))


def _candidates() -> list[str]:
    """Torch has loaded its own already, so the bare name finds it. The wheels serve a torch without CUDA."""
    major = (torch.version.cuda or "*").partition(".")[0]
    name = f"libnvrtc.so.{major}"
    folders = (f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib")  # from CUDA 13 on, and before it
    in_wheels = [
        str(path) for folder in folders for root in sys.path for path in Path(root).glob(f"{folder}/{name}")
    ]
    return [name, *in_wheels] if torch.version.cuda else in_wheels


@functools.cache
def find() -> Nvrtc:
    cause = "it is not installed"
    for path in _candidates():
        try:
            return Nvrtc(path)
        except OSError as error:
            cause = str(error)
    raise Unavailable(f"NVRTC did not load ({cause}); install a CUDA build of torch, which brings it")
