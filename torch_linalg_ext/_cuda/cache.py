"""Compiled kernels on disk.

A file appears whole, by a rename, so processes need no lock. It starts with a digest of its key and
contents, so a damaged one counts as missing.
"""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

VARIABLE = "TORCH_LINALG_EXT_CACHE"
_DIGEST_BYTES = 32


def directory() -> Path:
    """Raises RuntimeError for a user who has no home."""
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_linalg_ext")


def _digest(key: str, image: bytes) -> bytes:
    return hashlib.sha256(key.encode() + image).digest()


def read(key: str) -> bytes | None:
    try:
        stored = (directory() / key).read_bytes()
    except (OSError, RuntimeError):
        return None
    image = stored[_DIGEST_BYTES:]
    return image if stored[:_DIGEST_BYTES] == _digest(key, image) else None


def write(key: str, image: bytes) -> None:
    folder = directory()
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{key}.{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(_digest(key, image) + image)
        partial.replace(folder / key)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
