"""csrc/launcher/driver.h declares what NVIDIA's cuda.h does."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import build_kernels

PLACES = [
    *(Path(root, "nvidia/cu13") for root in sys.path),
    Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")),
]
HEADER = next((place / "include/cuda.h" for place in PLACES if (place / "include/cuda.h").exists()), None)

# Ours come first, because cuda.h turns some names into those of their symbols.
COMPARISON = """
#include <string_view>
#include <type_traits>
#include "launcher/driver.h"
#include <cuda.h>

template <class T> struct Ours { using Type = std::conditional_t<std::is_enum_v<T>, int, T>; };
template <class T> struct Ours<T*> { using Type = typename Ours<T>::Type*; };
template <class R, class... P> struct Ours<R(P...)> {
  using Type = typename Ours<R>::Type(typename Ours<P>::Type...);
};
template <> struct Ours<CUcontext> { using Type = tle::cu::Context; };
template <> struct Ours<CUmodule> { using Type = tle::cu::Module; };
template <> struct Ours<CUfunction> { using Type = tle::cu::Function; };
template <> struct Ours<CUstream> { using Type = tle::cu::Stream; };

#define TEXT(name) #name
#define SAME_VALUE(name, value) static_assert(::name == value && sizeof(::name) == sizeof(int));
#define SAME_FUNCTION(name, suffix, ...) \\
  static_assert(std::string_view(TEXT(name)) == #name #suffix); \\
  static_assert(std::is_same_v<Ours<decltype(&::name)>::Type, decltype(tle::cu::Api::name##suffix)>);
TLE_DRIVER_CONSTANTS(SAME_VALUE)
TLE_DRIVER_FUNCTIONS(SAME_FUNCTION)
"""


def compiles(text):
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = ["-std=c++17", "-fsyntax-only", f"-I{build_kernels.SOURCES}", f"-I{HEADER.parent}", "-xc++", "-"]
    return subprocess.run([*compiler, *flags], input=text, text=True, check=False).returncode == 0


@pytest.mark.skipif(HEADER is None, reason="cuda.h was not found")
def test_symbols_signatures_and_constants():
    assert compiles(COMPARISON)
    assert not compiles(COMPARISON + "SAME_FUNCTION(cuInit, _v2, unsigned)")
