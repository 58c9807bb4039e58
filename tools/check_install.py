"""Installs the package as users would, into new environments outside the checkout, and runs the ops.

The wheel, which `make wheel` builds from the sdist, is installed with no compiler in reach. The git URL goes
beside the oldest torch that we support, while pip's isolated build compiles against the newest.
"""

import argparse
import importlib.metadata
import os
import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_OLDEST_TORCH = "2.11.0"

_IS_INSTALLED = """
import pathlib, sys, torch_linalg_ext, torch_linalg_ext.testing
package = pathlib.Path(torch_linalg_ext.__file__).resolve().parent
assert package.is_relative_to(pathlib.Path(sys.prefix).resolve()), f"imported from {package}"
assert (package / "py.typed").exists(), "py.typed is missing"
assert (package / "_lib/cuda.so").exists(), "the GPU's library is missing"
assert (package / "_lib/include/cuda/grid.h").exists(), "the GPU's headers are missing"
"""


def _run(directory: Path, *command: str | Path, **variables: str) -> None:
    """Runs a command where Python sees no checkout."""
    hidden = ("PYTHONPATH", "TORCH_LINALG_EXT_LIBRARIES")
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    if subprocess.run(command, cwd=directory, env=environment, check=False).returncode:
        sys.exit(f"The install check failed at: {shlex.join(map(str, command))}")


def _check(package: str, torch_version: str, *, with_compiler: bool) -> None:
    print(f"\n== {package}, under torch {torch_version}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        venv.create(directory, with_pip=True)
        python = directory / "bin/python"
        variables = {} if with_compiler else {"PATH": str(python.parent), "CXX": ""}
        install = ["-m", "pip", "install", "--quiet", "--no-compile", f"torch=={torch_version}", package]
        for arguments in (install, ["-c", _IS_INSTALLED], ["-m", "torch_linalg_ext"]):
            _run(directory, python, *arguments, **variables)


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="what `make wheel` built")
    wheel = parser.parse_args().wheel.resolve()
    _check(str(wheel), importlib.metadata.version("torch").partition("+")[0], with_compiler=False)
    _check(f"git+{_ROOT.as_uri()}", _OLDEST_TORCH, with_compiler=True)  # its last commit
    print("\nBoth installations work.")


if __name__ == "__main__":
    _main()
