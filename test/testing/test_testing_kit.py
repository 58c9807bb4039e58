"""The testing module's loading, its matrices, and that its ratios tell a right answer from a wrong one."""

import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import torch_linalg_ext
from torch_linalg_ext import testing
from torch_linalg_ext.testing import accuracy, errors, matrices

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)
KINDS = {
    matrices.general: matrices.GENERAL_FAMILIES,
    matrices.hermitian: matrices.HERMITIAN_FAMILIES,
    matrices.positive_definite: matrices.POSITIVE_DEFINITE_FAMILIES,
}


def output_of(script):
    root = str(Path(torch_linalg_ext.__file__).parents[1])
    path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.costly(0)
def test_only_op_db_imports_torchs_test_internals():
    lines = output_of("""
        import sys
        import torch

        by_torch_itself = set(sys.modules)

        def loaded():
            heavy = ("expecttest", "torch.testing._internal")
            return any(name.startswith(heavy) for name in set(sys.modules) - by_torch_itself)

        import torch_linalg_ext
        from torch_linalg_ext import testing
        from torch_linalg_ext.testing import *

        assert_close([torch.ones(2), 1.0], [torch.ones(2), 1.0])
        print([name for name in ("matrices", "accuracy", "_op_db") if name in vars(testing)])
        A = testing.matrices.general(2, dtype=torch.float32).matrices
        testing.accuracy.inv_ratio(A, A)
        print(loaded())
        print(len(testing.op_db) > 0, loaded())
    """)
    assert lines == ["[]", "False", "True True"]


@pytest.mark.parametrize("missing", ["numpy", "expecttest"])
@pytest.mark.costly(1)
def test_only_op_db_needs_the_test_dependencies(missing):
    lines = output_of(f"""
        import sys

        class Uninstalled:
            def find_spec(self, name, path, target=None):
                if name == "{missing}":
                    raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

        sys.meta_path.insert(0, Uninstalled())
        import torch
        from torch_linalg_ext.testing import accuracy, assert_close, matrices

        A = matrices.general(2, dtype=torch.float32).matrices
        assert_close([A, 1.0, True], [A, 1.0, True])
        accuracy.inv_ratio(A, A)
        try:
            from torch_linalg_ext.testing import op_db
        except ModuleNotFoundError as error:
            print(error)
    """)
    assert lines == [
        f"torch_linalg_ext.testing.op_db needs {missing}, which is not installed. "
        "Install the test extra: pip install 'torch_linalg_ext[test]'"
    ]


def test_other_names_resolve_to_torchs():
    assert testing.make_tensor is torch.testing.make_tensor
    assert testing.assert_close is not torch.testing.assert_close
    assert {"make_tensor", "assert_close", "op_db", "matrices", "accuracy"} <= set(dir(testing))
    assert not hasattr(testing, "_comparison")
    with pytest.raises(AttributeError, match=r"torch_linalg_ext\.testing.*no_such_name"):
        _ = testing.no_such_name


@each_dtype
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("n", [1, 2, 7, 32])
def test_a_batch_holds_every_family_at_every_scaling(kind, n, dtype):
    batch = kind(n, dtype=dtype)
    A = batch.matrices
    assert (A.shape, A.dtype) == ((len(batch), n, n), dtype)
    assert {batch.label(k) for k in range(len(batch))} == {
        f"{family}/{scaling}" for family in KINDS[kind] for scaling in matrices.SCALINGS
    }
    assert A.isfinite().all()
    assert len(set(batch.families[:16])) > 4
    assert torch.equal(A, A.mH) or kind is matrices.general


@each_dtype
def test_positive_definite_matrices_are_so_after_rounding(dtype):
    for n in (1, 2, 3, 5, 16, 32):
        A = matrices.positive_definite(n, dtype=dtype).matrices.to(torch.complex128)
        scale = A.diagonal(0, -2, -1).real.rsqrt()
        assert (torch.linalg.eigvalsh(scale[:, :, None] * A * scale[:, None, :]) > 0).all()


@each_dtype
def test_scalings(dtype):
    info = torch.finfo(dtype)
    small, large = info.tiny / info.eps, info.max * info.eps
    targets = dict(zip(matrices.SCALINGS, (1, small, large, math.sqrt(small), math.sqrt(large)), strict=True))
    batch = matrices.general(100, 3, dtype=dtype, families=["random", "hilbert", "frank"])
    for matrix, scaling in zip(batch.matrices, batch.scalings, strict=True):
        assert 0.25 < matrix.abs().max().item() / targets[scaling] <= 2


@each_dtype
@pytest.mark.parametrize("shape", [(6, 6), (9, 6), (6, 9)], ids=str)
def test_families_have_their_spectra(shape, dtype):
    ulp = torch.finfo(dtype).eps

    def spectrum(family):
        A = matrices.general(*shape, dtype=dtype, families=[family], scalings=["unit"]).matrices[0]
        values = torch.linalg.svdvals(A.to(torch.complex128))
        return (values / values[0]).tolist()

    for family, expected in {
        "arithmetic": [1, 0.8, 0.6, 0.4, 0.2, 0],
        "geometric": [ulp ** (k / 5) for k in range(6)],
        "clustered_small": [1] + [ulp] * 5,
        "clustered_large": [1] * 5 + [ulp],
        "condition_max": [(10 * ulp) ** (k / 5) for k in range(6)],
        "rank_one": [1] + [0] * 5,
    }.items():
        assert spectrum(family) == pytest.approx(expected, rel=20 * ulp, abs=4 * ulp), family


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("wilkinson", [[1, 1, 0], [1, 0, 1], [0, 1, 1]]),
        ("hilbert", [[1, 1 / 2, 1 / 3], [1 / 2, 1 / 3, 1 / 4], [1 / 3, 1 / 4, 1 / 5]]),
        ("frank", [[1.5, 1, 0.5], [1, 1, 0.5], [0, 0.5, 0.5]]),
        ("grcar", [[1, 1, 1], [-1, 1, 1], [0, -1, 1]]),
        ("jordan", [[1, 1, 0], [0, 1, 1], [0, 0, 1]]),
        ("cyclic", [[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
        ("companion", [[-1, -2 / 3, -2 / 9], [1, 0, 0], [0, 1, 0]]),
        ("hadamard", [[1, 1, 1], [1, -1, 1], [1, 1, -1]]),
    ],
)
def test_classical_matrices(family, expected):
    batch = matrices.general(3, dtype=torch.float64, families=[family], scalings=["unit"])
    assert len(batch) == 17
    testing.assert_close(batch.matrices[0], torch.tensor(expected, dtype=torch.float64), rtol=1e-15, atol=0)


def test_a_matrix_depends_on_its_seed_and_family_alone():
    def random_matrix(**options):
        batch = matrices.general(4, dtype=torch.float32, scalings=["unit"], **options)
        return batch.matrices[batch.is_from("random")][0]

    state = torch.get_rng_state()
    assert torch.equal(random_matrix(), random_matrix(families=["random"]))
    assert not torch.equal(random_matrix(), random_matrix(seed=1))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "wrong",
    [{"dtype": torch.int32}, {"families": ["hilbret"]}, {"families": []}, {"scalings": ["huge"]}],
    ids=str,
)
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=f"matrices: {next(iter(wrong))} must be"):
        matrices.general(3, **{"dtype": torch.float32, **wrong})


def test_empty_matrices_are_refused():
    with pytest.raises(ValueError, match="got 3x0"):
        matrices.general(3, 0, dtype=torch.float32)


# name: (limit, the results from torch, the ratio of those results)
RATIOS = {
    "solve": (
        "solve",
        lambda A: [torch.linalg.solve(A, A.flip(-2))],
        lambda A, X: accuracy.solve_ratio(A, A.flip(-2), X),
    ),
    "inv": ("inv", lambda A: [torch.linalg.inv(A)], accuracy.inv_ratio),
    "slogdet": ("det", torch.linalg.slogdet, accuracy.slogdet_ratio),
    "cholesky": ("cholesky", lambda A: [torch.linalg.cholesky(A)], accuracy.cholesky_ratio),
    "qr": ("qr", torch.linalg.qr, accuracy.qr_ratio),
    "eigh": ("eigh", torch.linalg.eigh, accuracy.eigh_ratio),
    "svd": ("svd", torch.linalg.svd, accuracy.svd_ratio),
    "eig": ("eig", torch.linalg.eig, accuracy.eig_ratio),
    "pinv": ("pinv", lambda A: [torch.linalg.pinv(A)], accuracy.pinv_ratio),
    "eigvalsh": (
        "eigh",
        lambda A: [torch.linalg.eigvalsh(A)],
        lambda A, values: accuracy.values_ratio(A, values, torch.linalg.eigh(A).eigenvalues),
    ),
    "eigvals": (
        "eig",
        lambda A: [torch.linalg.eigvals(A).flip(-1)],
        lambda A, values: accuracy.eigvals_ratio(A, values, *torch.linalg.eig(A)),
    ),
}


@each_dtype
@pytest.mark.parametrize("name", RATIOS)
def test_a_ratio_fails_on_the_one_wrong_result_at_every_scaling(name, dtype):
    op, compute, ratio = RATIOS[name]
    batch = matrices.positive_definite(4, dtype=dtype, families=["condition_2"])
    A = batch.matrices
    results = list(compute(A))
    assert (ratio(A, *results) < accuracy.LIMITS[op]).all()

    for which, result in enumerate(results):
        for k in map(batch.scalings.index, matrices.SCALINGS):
            for error in (1e5 * torch.finfo(dtype).eps, math.nan, math.inf):
                wrong = result.clone(memory_format=torch.contiguous_format)
                wrong.view(len(A), -1)[k, 0] += error * result[k].abs().max()
                failed = ratio(A, *results[:which], wrong, *results[which + 1 :]) >= accuracy.LIMITS[op]
                assert failed.nonzero().flatten().tolist() == [k], (which, batch.label(k), error)


def test_ratios_have_lapacks_normalisation():
    eye = torch.eye(2)
    ulp = torch.finfo(eye.dtype).eps
    off = eye + torch.tensor([[0, 8 * ulp], [0, 0]])
    ones = torch.ones(2)
    ratios = {
        "solve": accuracy.solve_ratio(eye, off, eye),
        "inv": accuracy.inv_ratio(eye, off),
        "cholesky": accuracy.cholesky_ratio(off, eye),
        "qr": accuracy.qr_ratio(off, eye, eye),
        "eigh": accuracy.eigh_ratio(off, ones, eye),
        "svd": accuracy.svd_ratio(off, eye, ones, eye),
        "eig": accuracy.eig_ratio(off, ones, eye),
    }
    expected = {"solve": 16, "inv": 8, "cholesky": 8, "qr": 8, "eigh": 4, "svd": 4, "eig": 8}
    assert {op: ratio.item() for op, ratio in ratios.items()} == pytest.approx(expected, rel=1e-5)
    assert [accuracy.LIMITS[op] for op in ratios] == [30, 30, 30, 30, 60, 50, 20]


def test_a_small_residual_does_not_excuse_degenerate_factors():
    zero, eye = torch.zeros(3, 3), torch.eye(3)
    assert accuracy.svd_ratio(zero, eye, zero[0], eye) == 0
    assert accuracy.svd_ratio(zero, zero, zero[0], eye) > 1e6
    assert accuracy.svd_ratio(zero, eye, zero[0], zero) > 1e6
    assert accuracy.svd_ratio(zero, eye, eye[0] * 1e-30, eye) > 1e6
    assert accuracy.eigh_ratio(zero, zero[0], zero) > 1e6
    assert accuracy.qr_ratio(zero, zero, zero) > 1e6
    assert accuracy.eig_ratio(eye, torch.ones(3), eye * eye[0]) > 1e6
    assert accuracy.solve_ratio(eye, eye, zero) > 1e6


def test_det_ratio():
    A = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    limit = accuracy.LIMITS["det"]
    passes = [
        bool(accuracy.det_ratio(A, torch.tensor(det)) < limit) for det in (-2.0, 2.0, -2.01, 0.0, math.nan)
    ]
    assert passes == [True, False, False, False, False]
    assert accuracy.det_ratio(A * 1e-30, torch.tensor(0.0)) < limit
    assert accuracy.det_ratio(A * 1e-30, torch.tensor(-1e-30)) > limit
    assert accuracy.det_ratio(torch.ones(2, 2), torch.tensor(math.nan)) > limit


@pytest.mark.parametrize(
    ("condition", "X"),
    [(0, [[0, 0], [0, 0]]), (1, [[1, 0], [0, 1]]), (2, [[1, 1], [0, 0]]), (3, [[1, 0], [1, 0]])],
)
def test_each_penrose_condition_fails_alone(condition, X):
    ratios = accuracy.penrose_ratios(torch.tensor([[1.0, 0], [0, 0]]), torch.tensor(X, dtype=torch.float32))
    assert (ratios >= accuracy.LIMITS["pinv"]).tolist() == [k == condition for k in range(4)]


def test_a_huge_pseudoinverse_does_not_excuse_itself():
    assert accuracy.pinv_ratio(torch.eye(2), 1e10 * torch.eye(2).flip(0)) > accuracy.LIMITS["pinv"]


@each_dtype
@pytest.mark.parametrize("kind", matrices.PRACTICAL_FAMILIES)
def test_practical_matrices_are_of_their_kind(kind, dtype):
    for n in (2, 3, 12):
        batch = matrices.from_practice(kind, n, dtype=dtype, count=5)
        A = batch.matrices
        assert sorted(batch.families) == sorted(matrices.PRACTICAL_FAMILIES[kind] * 5)
        assert A.shape == (len(batch), n, n) and A.dtype == dtype and A.isfinite().all()
        assert torch.equal(A, matrices.from_practice(kind, n, dtype=dtype, count=5).matrices)
        assert torch.equal(A, A.mH) or kind == "general"
        assert not torch.linalg.cholesky_ex(A).info.any() or kind != "positive_definite"


def test_errors_of_values_are_relative_to_each():
    truth = torch.tensor([[0, 1e-9, 1]], dtype=torch.float64).repeat(5, 1)
    truth[4] = math.nan
    values = torch.tensor([[1e-7, 1e-9, 1], [0, 2e-9, 1], [1e-3, 1e-9, 1], [0, math.nan, 1], [5, 5, 5]])
    assert (errors.value_errors(values, truth) > errors.TOLERANCE).tolist() == [
        False,
        True,
        True,
        True,
        False,
    ]
    assert (errors.relative_errors(values, truth) > 1e-4).tolist() == [False, False, True, True, False]
    spectrum = torch.tensor([[1j, -1j, 2]])
    assert errors.value_errors(spectrum.flip(-1), spectrum) == 0
    assert errors.value_errors(torch.tensor([[1j, 1j, 2]]), spectrum) == 2
    with pytest.raises(ValueError, match="one shape"):
        errors.value_errors(values, truth[:2])


def test_a_tally_allows_half_as_many_again_and_one_in_a_hundred():
    def wrong(count):
        return torch.where(torch.arange(200) < count, math.inf, 0.009)

    assert errors.tally(["a"] * 200, wrong(17), wrong(10)) == {"a": errors.Tally(200, 17, 10)}
    assert errors.Tally(200, 17, 10).passed and not errors.Tally(200, 18, 10).passed


def test_a_tally_counts_no_unknown_truth():
    unknown = torch.tensor([math.nan, math.nan, 0.0, 1.0])
    tallies = errors.tally(["a", "b", "b", "b"], unknown, unknown)
    assert tallies == {"a": errors.Tally(0, 0, 0), "b": errors.Tally(2, 1, 1)}
    assert not tallies["a"].passed and not tallies["a"].is_as_accurate(torch.float32)


def test_a_tally_compares_the_median_and_the_tail():
    def is_as_accurate(ours, theirs=1e-5):
        return errors.tally(["a"] * 200, ours, torch.full((200,), theirs))["a"].is_as_accurate(torch.float32)

    def outliers(count):
        return torch.where(torch.arange(200) < count, 2e-4, 1e-5)

    assert is_as_accurate(torch.full((200,), 4e-5)) and not is_as_accurate(torch.full((200,), 5e-5))
    assert is_as_accurate(outliers(2)) and not is_as_accurate(outliers(3))
    assert is_as_accurate(torch.full((200,), 1e-6), 0.0) and is_as_accurate(torch.full((200,), math.nan), 0.1)
    assert not is_as_accurate(torch.full((200,), 0.1))


def test_true_values_resolve_what_double_precision_cannot():
    A = torch.tensor([[[1e-40, 1e-21], [1e-21, 1]]], dtype=torch.float64)
    for name, place in (("eigvalsh", 0), ("svdvals", 1)):
        assert errors.true_values(A, name)[0, place].item() == pytest.approx(0.99e-40, rel=1e-12, abs=0)
    assert errors.true_values(A, "eigvals").abs().min().item() == pytest.approx(0.99e-40, rel=1e-12, abs=0)
    assert errors.true_values(A[:, 1:, 1:], "eigvals").tolist() == [[1]]


def test_derivatives_of_a_cube():
    A = torch.rand(2, 3, 3, dtype=torch.float64) + 1
    (weights, zeros), (first, second) = (errors.derivatives(lambda A, p=p: [A**p], A) for p in (1, 3))
    direction = errors.derivatives(lambda A: [A**2], A)[1] / (2 * weights)
    torch.testing.assert_close((first, second), (3 * weights * A**2, 6 * weights * A * direction))
    assert not zeros.any() and direction.all()
