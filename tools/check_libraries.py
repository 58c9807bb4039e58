"""Runs the linear-algebra tests that ship with other libraries, with and without `enable()`.

It fails if a test's outcome differs for a reason that docs/differences.md does not give. The libraries'
source distributions are unpacked in a folder of their own, and nothing is installed in the environment.
The check named "compiled" compares kornia's geometry and RoMa under our backend of torch.compile
with eager mode.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

_ROOT = Path(__file__).resolve().parents[1]
_COMPILED = "compiled"


@dataclass(frozen=True)
class _Library:
    version: str
    tests: tuple[str, ...]
    sources: tuple[str, ...] = ()  # the other libraries here that it imports
    wheels: tuple[str, ...] = ()


_LIBRARIES = {
    "linear_operator": _Library("0.6.1", ("test/functions", "test/operators", "test/utils")),
    "gpytorch": _Library(
        "1.15.2",
        (
            "test/distributions",
            "test/functions",
            "test/likelihoods",
            "test/mlls",
            "test/priors",
            "test/variational",
        ),
        sources=("linear_operator",),
    ),
    "e3nn": _Library(
        "0.6.0",
        (
            "tests/math/perm_test.py",
            *(f"tests/o3/{name}_test.py" for name in ("irreps", "reduce_tensor", "rotation", "s2", "wigner")),
            "tests/o3/tensor_product_sub_test.py",
        ),
        wheels=("opt_einsum==3.4.0", "opt_einsum_fx==0.1.4"),
    ),
    "roma": _Library("1.8.0", ("test",)),
}

# For the tests that may differ, a pattern of their names, and the words of docs/differences.md that say why.
_EXPLAINED: dict[str, str] = {}


def pytest_runtest_setup() -> None:
    """This file is also a plugin of both runs, so that each test draws the same numbers in both."""
    import numpy
    import torch

    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


def _pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


def _unpacked(name: str, folder: Path) -> Path:
    library = _LIBRARIES[name]
    source = folder / f"{name}-{library.version}"
    if not (source / "unpacked").exists():
        _pip("download", f"{name}=={library.version}", "--no-binary", name, "--dest", str(folder))
        with tarfile.open(folder / f"{source.name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        (source / "__init__.py").unlink(missing_ok=True)  # roma's, which pytest would take for a package
        if library.wheels:
            _pip("install", *library.wheels, "--upgrade", "--target", str(source / "wheels"))
        (source / "unpacked").touch()
    return source


def _run(name: str, folder: Path, routed: bool, selection: list[str]) -> tuple[dict[str, str], int]:
    """The outcome of each test, and how many calls were ours."""
    library = _LIBRARIES[name]
    source = _unpacked(name, folder)
    paths = [source, source / "wheels", *(_unpacked(other, folder) for other in library.sources)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, _ROOT, _ROOT / "tools"])),
        "OMP_NUM_THREADS": "1",
    }
    stem = folder / f"{name}-{'routed' if routed else 'torch'}"
    results, log = stem.with_suffix(".xml"), stem.with_suffix(".log")
    results.unlink(missing_ok=True)
    command = [
        *(sys.executable, *(["-m", "torch_linalg_ext", "run", "--report"] if routed else [])),
        *("-m", "pytest", "-q", "-c", os.devnull, f"--rootdir={source}", f"--junitxml={results}"),
        *("-p", Path(__file__).stem, "-p", "no:cacheprovider", "--tb=short", *library.tests, *selection),
    ]
    with log.open("w") as output:
        status = subprocess.run(command, cwd=source, env=environment, stdout=output, stderr=output).returncode
    if status not in (0, 1):  # 1: some tests failed
        sys.exit(f"{name}: pytest ended with status {status}; see {log}")
    outcomes = {}
    for case in ElementTree.parse(results).iter("testcase"):
        marks = (child.tag for child in case if child.tag in ("failure", "error", "skipped"))
        outcomes[f"{case.get('classname')}::{case.get('name')}"] = next(marks, "passed")
    summary = re.search(r"^torch_linalg_ext: (\d+) calls were ours", log.read_text(), re.MULTILINE)
    return outcomes, int(summary[1]) if summary else 0


def _explanation(test: str) -> str | None:
    page = (_ROOT / "docs/differences.md").read_text()
    return next(
        (why for pattern, why in _EXPLAINED.items() if re.search(pattern, test) and why in page), None
    )


def _check(name: str, folder: Path, selection: list[str]) -> bool:
    expected, _ = _run(name, folder, False, selection)
    actual, calls = _run(name, folder, True, selection)
    passed = [list(outcomes.values()).count("passed") for outcomes in (expected, actual)]
    print(
        f"{name}: of {len(expected)} tests, {passed[0]} pass on torch and {passed[1]} under enable(), ",
        end="",
    )
    print(f"where {calls} calls were ours", flush=True)
    is_good = passed[0] > 0 and calls > 0
    for test in sorted(expected.keys() | actual.keys()):
        if expected.get(test) != actual.get(test):
            why = _explanation(test)
            print(f"  {test}: {expected.get(test)}, then {actual.get(test)}: {why or 'NOT EXPLAINED'}")
            is_good &= why is not None
    return is_good


def _check_compiled(word: str) -> bool:
    command = [sys.executable, "-m", "tools.compiled_libraries", word]
    return subprocess.run(command, cwd=_ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*_LIBRARIES, _COMPILED]
    parser.add_argument("libraries", nargs="*", help=f"some of {', '.join(names)}; all by default")
    parser.add_argument("--folder", type=Path, default=_ROOT / "build/libraries", help="for sources and logs")
    parser.add_argument("-k", help="pytest's selection of tests")
    options = parser.parse_args()
    if unknown := set(options.libraries) - set(names):
        parser.error(f"there is no library {unknown.pop()!r}")
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    selection = ["-k", options.k] if options.k else []
    checks = (
        _check_compiled(options.k or "") if name == _COMPILED else _check(name, folder, selection)
        for name in options.libraries or names
    )
    if all(list(checks)):
        return 0
    print(f"A difference is not explained, or nothing was compared. The logs are in {folder}.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
