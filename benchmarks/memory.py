"""The most memory that one call holds at a time, its outputs included.

On the CPU this is the rise in the process's peak resident size, which sees every library's allocator and
every C++ temporary alike. It needs Linux and glibc, is good to about ``RESOLUTION``, and misses what an
allocator other than malloc has kept from earlier calls. On a GPU it is the peak of torch's allocator, so it
is known only for the libraries that use it.
"""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch

RESOLUTION = 2**20  # The kernel counts resident pages in batches, for each CPU.


def resident_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def peak_on_cpu(run: Callable[[], object]) -> int | None:
    try:
        # Memory that was freed but is still resident would be reused unseen.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    except (AttributeError, OSError, TypeError):
        return None
    before = resident_bytes("VmRSS")
    outputs = run()
    peak = resident_bytes("VmHWM")
    del outputs
    return max(0, peak - before)


def peak_on_cuda(run: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def peak_bytes(run: Callable[[], object], device: str, runtime: str) -> int | None:
    """The peak of one call, or None where it cannot be measured."""
    if device == "cpu":
        return peak_on_cpu(run)
    return peak_on_cuda(run) if runtime == "torch" else None
