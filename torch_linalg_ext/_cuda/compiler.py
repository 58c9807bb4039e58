"""From the text of a kernel to an image that the driver loads, by way of the cache."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from . import cache
from .nvrtc import Compiled
from .nvrtc import Source as Source


class Tool(Protocol):
    """NVRTC, or the simulator's stand-in for it."""

    name: str  # with its version

    def options(self, source: Source, capability: int) -> list[str]: ...

    def compile(self, source: str, options: Sequence[str], headers: Path) -> Compiled: ...


class Compiler:
    """A capability is a number such as 90, for compute capability 9.0."""

    def __init__(self, find_tool: Callable[[], Tool], headers: Path) -> None:
        self._find_tool, self._headers = find_tool, headers

    @functools.cached_property
    def _headers_digest(self) -> str:
        paths = sorted(self._headers.glob("*/**/*.h"), key=str)
        return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()

    def compile(self, source: Source, capability: int) -> Compiled:
        """Leaves the cache alone."""
        tool = self._find_tool()
        return tool.compile(source.text, tool.options(source, capability), self._headers)

    def image(self, source: Source, capability: int, *, must_store: bool = False) -> bytes:
        tool = self._find_tool()
        facts = (tool.name, *tool.options(source, capability), self._headers_digest, source.text)
        key = hashlib.sha256("\0".join(facts).encode()).hexdigest()
        image = cache.read(key)
        if image is None:
            image = self.compile(source, capability).image
            with contextlib.suppress(*(() if must_store else (OSError, RuntimeError))):
                cache.write(key, image)
        return image
