from typing import NamedTuple

from torch_linalg_ext._cuda.runtime import OLDEST, Runtime
from torch_linalg_ext._dispatch import native

ARCHITECTURES = (OLDEST, 90)


class Target(NamedTuple):
    runtime: Runtime
    device: str


def on_simulator():
    return Target(native.load("simulator").runtime, "cpu")
