"""What --sample and --rest promise, on a small suite of their own."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sampling

SUITE = """
import types, pytest

BACKENDS = [types.SimpleNamespace(emulated=False), types.SimpleNamespace(emulated=True)]

@pytest.mark.parametrize("backend", BACKENDS, ids=["real", "emulated"])
@pytest.mark.parametrize("size", range(8))
@pytest.mark.parametrize("op", "abcde")
def test_grid(op, size, backend): ...

@pytest.mark.costly(2)
@pytest.mark.parametrize("page", range(6))
def test_pages(page): ...

def test_plain(): ...
"""


@pytest.fixture(scope="module")
def collect(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "test_it.py").write_text(SUITE)
    variables = {"PYTHONPATH": str(Path(sampling.__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def names(*options):
        command = [sys.executable, "-m", "pytest", "-p", "sampling", "--collect-only", "-q", *options]
        text = subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)
        return set(re.findall(r"::test_(\S+)", text))

    return names


def values(names, backend):
    found = (re.fullmatch(rf"grid\[(.)-(.)-{backend}\]", name) for name in names)
    return set(itertools.chain.from_iterable(match.groups() for match in found if match))


def test_the_sample_and_the_rest(collect):
    sample, rest = collect("--sample"), collect("--rest=1")
    assert len(collect()) == 87
    assert len(sample) == 8 + 2 + 2 + 1
    assert "plain" in sample
    assert values(sample, "real") == set("abcde01234567")
    assert not sample & rest
    assert values(sample | rest, "emulated") == set("abcde01234567")
    assert sample | rest > {f"pages[{page}]" for page in range(6)}
    assert collect("--rest=2") != rest
    assert collect("--sample", "-k", "emulated") == {name for name in sample if "emulated" in name}
