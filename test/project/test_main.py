import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch_linalg_ext
from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import native


def run_here(capsys):
    """The exit status and the output."""
    with pytest.raises(SystemExit) as stop, mock.patch.object(sys, "argv", ["torch_linalg_ext"]):
        runpy.run_module("torch_linalg_ext", run_name="__main__")
    return stop.value.code, capsys.readouterr().out


def test_describes_the_installation_and_passes():
    directory = Path(torch_linalg_ext.__file__).parents[1]
    command = [sys.executable, "-m", "torch_linalg_ext"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    facts = (torch_linalg_ext.__version__, torch.__version__, torch_linalg_ext.cpu_instruction_set(), "CUDA")
    for fact, line in zip(facts, result.stdout.splitlines(), strict=False):
        assert fact in line
    assert result.stdout.endswith("The self-check passed.\n")


def broken(A):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    "inv", [lambda A: A, lambda A: A * torch.nan, broken], ids=["wrong", "nan", "raises"]
)
def test_a_bad_op_fails_the_check(inv, monkeypatch, capsys):
    monkeypatch.setattr(linalg, "inv", inv)
    status, output = run_here(capsys)
    assert status == 1
    assert {line.split()[0] for line in output.splitlines() if "FAILED" in line} == {"inv", "The"}


def test_says_why_cuda_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(native, "load_cuda", lambda: "the reason")
    status, output = run_here(capsys)
    assert status == 0
    assert "not loaded: the reason" in output
