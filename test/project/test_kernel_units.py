"""What a new kernel costs the build, and that the plan goes by its traits."""

import shutil

import pytest
import torch

import build_kernels
import build_units
from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan

# Stands in for the compiler and the linker: it notes what it makes.
COMPILER = """#!/bin/sh
while [ "$1" != -o ]; do shift; done
touch "$2" "$2.d"
echo "$2" >> made
"""


def kernel_units():
    backends = [
        build_units.cpu_units("baseline", is_gcc=True, unrolled=True),
        build_units.cpu_units("avx2", is_gcc=True, unrolled=False),
        build_units.emulator_units(is_gcc=True),
        build_units.launcher_units(simulated=False),
    ]
    return [unit for units in backends for unit in units if unit.text]


@pytest.mark.parametrize("name", ["a_first", "lu_between", "z_last"])
def test_a_new_kernel_compiles_only_its_own_units(name, tmp_path, monkeypatch):
    pytest.importorskip("ninja")
    kernels = shutil.copytree(build_units.SOURCES / "kernels", tmp_path / "csrc/kernels")
    monkeypatch.setattr(build_units, "SOURCES", kernels.parent)
    compiler, made = tmp_path / "compiler", tmp_path / "made"
    compiler.write_text(COMPILER)

    def build():
        made.write_text("")
        build_kernels.compile_targets(tmp_path, {"all.so": kernel_units()}, ["sh", str(compiler)], [])
        return set(made.read_text().split())

    assert len(build()) == len(kernel_units()) + 1
    assert build() == set()
    (kernels / f"{name}.h").touch()
    own = [unit for unit in kernel_units() if f"kernels/{name}.h" in unit.text]
    assert own and all(unit.text.count("TLE_COMPILE") == 1 for unit in own)
    assert build() == {"all.so", *(f"{unit.name}.o" for unit in own)}


def test_most_kernels_share_a_unit():
    """With a unit for each, a full build would compile the common algorithms many times."""
    kernels = {path.stem for path in (build_units.SOURCES / "kernels").glob("*.h")}
    listed = " ".join(build_units._SHARING.values()).split()
    assert len(set(listed)) == len(listed)
    assert set(listed) <= kernels
    assert len(kernels) - len(listed) <= 8, "add some to _SHARING"


@pytest.mark.parametrize(
    ("call", "kernel", "is_ours"),
    [
        (linalg.cholesky, "cholesky", True),
        (linalg.cholesky_with_jitter, "cholesky_with_jitter", True),
        (linalg.eigh, "eigh", True),
        (lambda A: linalg.lstsq(A, A[..., :1], rcond=1e-6), "lstsq", True),
        (linalg.matrix_sqrt, "complex_schur", True),
        (linalg.matrix_exp, "matrix_exp", False),
        (lambda A: linalg.solve_triangular(A, A[..., :1], upper=True), "solve_triangular", False),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_only_a_kernel_with_a_break_even_takes_large_matrices(call, kernel, is_ours):
    header = (build_units.SOURCES / f"kernels/{kernel}.h").read_text()
    assert ("break_even" in header) == is_ours
    with plan.forced() as record:
        call(torch.eye(40).repeat(64, 1, 1) + 0.01)
    assert {ran.backend != plan.ATEN for ran in record if ran.kernel == kernel} == {is_ours}
