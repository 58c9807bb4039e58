"""The C functions of the GPU's library, which csrc/bindings/first_use.cpp describes."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64
from pathlib import Path

from torch import Tensor

from .errors import Unavailable

_TRANSIENT = (2, 900)  # the driver's errors for a lack of memory, and for a call during a capture


class Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))
        self._functions.tle_text.restype = ctypes.c_char_p

    def _call(self, name: str, *args: object) -> str:
        result = getattr(self._functions, name)(*args)
        text: str = self._functions.tle_text().decode(errors="replace")
        if result:
            raise Unavailable(text, transient=result in _TRANSIENT)
        return text

    def _number(self, name: str, *args: object) -> int:
        number = c_int64()
        self._call(name, *args, ctypes.byref(number))
        return number.value

    def gpu_of(self, device_index: int) -> int:
        return self._number("tle_gpu_of", device_index)

    def capability(self, device: int) -> int:
        return self._number("tle_capability", device)

    def recipes(self, request: int, dtype: int, m: int, n: int, k: int, batch: int) -> list[str]:
        return self._call(
            "tle_recipes", c_int64(request), dtype, *map(c_int64, (m, n, k, batch))
        ).splitlines()

    def load(self, image: bytes, name: str, device: int) -> int:
        return self._number("tle_load", image, name.encode(), device)

    def try_out(
        self,
        functions: Sequence[int],
        request: int,
        problem: Sequence[int],
        operands: Sequence[Tensor | None],
    ) -> None:
        """`problem` is the dtype's number, m, n, k and the batch. The operands are contiguous, on the CPU."""
        words = [word for x in operands for word in ((0, 0) if x is None else (x.data_ptr(), x.nbytes))]
        buffers = (c_int64 * len(words))(*words)
        self._call("tle_try_out", *map(c_int64, (*functions, request)), *problem, buffers)

    def provide(self, recipe: str, functions: Sequence[int]) -> None:
        self._call("tle_provide", recipe.encode(), *map(c_int64, functions))
