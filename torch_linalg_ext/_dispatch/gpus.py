"""Decides, once for each GPU, whether our CUDA library runs on it."""

import threading
import warnings
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class Warnings:
    """Warns once of each subject, whatever the filters and however many threads race."""

    def __init__(self) -> None:
        self._subjects: dict[str, object] = {}

    def warn(self, message: str, subject: str = "") -> None:
        if self._subjects.setdefault(subject or message, token := object()) is token:
            warnings.warn(message, stacklevel=3)


class Probed(Protocol):
    def probe(self, device: int) -> str:
        """Why its kernels must not run on this device, with the remedy. Empty if they may."""


Library = TypeVar("Library", bound=Probed)


class Gpus(Generic[Library]):
    """`load` returns the library, or the reason why there is none."""

    def __init__(self, load: Callable[[], Library | str]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._library: Library | str | None = None
        self._verdicts: dict[int, Library | str] = {}
        self._usable: dict[int, Library | None] = {}
        self.warnings = Warnings()

    def verdict(self, device: int) -> Library | str:
        """The library, or the reason why this device does without it."""
        with self._lock:
            if self._library is None:
                self._library = self._load()
            if device not in self._verdicts:
                library = self._library
                self._verdicts[device] = (
                    library if isinstance(library, str) else library.probe(device) or library
                )
            return self._verdicts[device]

    def library_for(self, device: int) -> Library | None:
        """The library, or None if torch's kernels must serve. Each reason for that is a warning, once."""
        if device in self._usable:
            return self._usable[device]
        verdict = self.verdict(device)
        if not isinstance(verdict, str):
            self._usable[device] = verdict
            return verdict
        self._usable[device] = None
        self.warnings.warn(f"CUDA tensors go to torch's own kernels: {verdict}.")
        return None
