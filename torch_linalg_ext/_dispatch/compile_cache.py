"""Keeps torch.compile's caches on disk from serving the formulas of another version of this package.

They know an op by its name alone, but they store the graphs that its body and derivatives were traced to.
"""

import zlib
from pathlib import Path

import torch.compiler.config


def _checksum() -> int:
    package = Path(__file__).parents[1]
    sources = sorted(path for path in package.rglob("*.py") if not path.is_relative_to(package / "testing"))
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


_VERSION, _ENABLED = f"+torch_linalg_ext.{_checksum():08x}", "+torch_linalg_ext.enable"
_ours = _VERSION


def tag_cache_keys(enabled: bool | None = None) -> None:
    """Adds a checksum of the package's source to every key, and whether `enable` is in force.

    A program may assign the tag, and each thread may have its own. So a primitive calls this again whenever
    it is traced, which is before any graph that holds it is looked up.
    """
    global _ours
    if enabled is not None:
        _ours = _VERSION + _ENABLED * enabled
    tag = torch.compiler.config.cache_key_tag
    if (wanted := tag.replace(_VERSION, "").replace(_ENABLED, "") + _ours) != tag:
        torch.compiler.config.cache_key_tag = wanted
