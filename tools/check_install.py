"""Installs the last commit from an sdist, from a wheel and from a git URL, and runs the ops each time.

Each installation gets a new environment outside the checkout and is made as a user would make it, with
pip's isolated build. So the kernels are compiled three times.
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

_IS_INSTALLED = """
import pathlib, sys, torch_linalg_ext, torch_linalg_ext.testing
package = pathlib.Path(torch_linalg_ext.__file__).resolve().parent
assert package.is_relative_to(pathlib.Path(sys.prefix).resolve()), f"imported from {package}"
assert (package / "py.typed").exists(), "py.typed is missing"
"""


class _Workspace:
    """A directory to run commands in, where pip takes one version of torch and Python sees no checkout."""

    def __init__(self, directory: Path, torch_version: str) -> None:
        self.directory = directory
        constraints = directory / "constraints.txt"
        constraints.write_text(f"torch=={torch_version}\n")
        self._environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._environment |= {
            "PIP_CONSTRAINT": str(constraints),
            "PIP_BUILD_CONSTRAINT": str(constraints),
            "PIP_COMPILE": "0",
        }

    def run(self, *command: str | Path) -> None:
        if subprocess.run(command, cwd=self.directory, env=self._environment, check=False).returncode:
            sys.exit(f"The install check failed at: {shlex.join(map(str, command))}")

    def check(self, kind: str, requirement: str | Path) -> None:
        print(f"\n== From {kind}: {requirement}", flush=True)
        with tempfile.TemporaryDirectory(dir=self.directory) as environment:
            venv.create(environment, with_pip=True)
            python = Path(environment, "bin", "python")
            self.run(python, "-m", "pip", "install", "--quiet", requirement)
            self.run(python, "-c", _IS_INSTALLED)
            self.run(python, "-m", "torch_linalg_ext")


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch",
        default=importlib.metadata.version("torch").partition("+")[0],
        help="the version of torch to install (default: %(default)s)",
    )
    parser.add_argument("--keep", type=Path, help="a new directory in which to leave the sdist and the wheel")
    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.exists():
        parser.error(f"{arguments.keep} already exists")

    with tempfile.TemporaryDirectory() as directory:
        workspace = _Workspace(Path(directory), arguments.torch)
        clone = workspace.directory / "clone"
        dist = (arguments.keep or workspace.directory / "dist").resolve()
        workspace.run("git", "clone", "--quiet", _ROOT, clone)
        workspace.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, clone)
        (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
        workspace.check("a wheel", wheel)
        workspace.check("an sdist", sdist)
        workspace.check("git", f"git+{clone.as_uri()}")
    print("\nAll three installations work.")


if __name__ == "__main__":
    _main()
