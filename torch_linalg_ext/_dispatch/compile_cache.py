"""Keeps torch.compile's caches on disk from serving the formulas of another version of this package.

They know an op by its name alone, but they store the graphs that its body and derivatives were traced to.
"""

import zlib
from pathlib import Path

import torch.compiler.config


def tag_cache_keys() -> None:
    """Adds a checksum of the package's source to every key."""
    package = Path(__file__).parents[1]
    sources = sorted(path for path in package.rglob("*.py") if not path.is_relative_to(package / "testing"))
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in sources))
    torch.compiler.config.cache_key_tag += f"+torch_linalg_ext.{checksum:08x}"
