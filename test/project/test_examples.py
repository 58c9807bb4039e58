"""Each example runs as a user runs it, passes its own checks and saves its picture."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

import torch_linalg_ext

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("[!_]*.py"))


def test_examples_are_found():
    assert "terrain_curvature" in [example.stem for example in EXAMPLES]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
@pytest.mark.costly(1)
def test_example(example, tmp_path):
    # The example imports the same copy of the package as the tests, whether or not that is installed.
    paths = [str(Path(torch_linalg_ext.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    # Its threads wait passively, because spinning ones crawl when other tests run beside them.
    run = subprocess.run(
        [sys.executable, example, "--output", tmp_path / "pictures"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_WAIT_POLICY": "PASSIVE"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "ok: " in run.stdout
    assert "torch.linalg" in run.stdout
    assert imread(tmp_path / "pictures" / f"{example.stem}.png").std() > 0
