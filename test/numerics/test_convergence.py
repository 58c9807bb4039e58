"""The iterations converge on sparse, graded and clustered patterns; and what happens if one does not.

TORCH_LINALG_EXT_SWEEP=1000 runs that many seeds of the sweep instead of one.
"""

import os

import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch.kernel import Kernel
from torch_linalg_ext.testing import accuracy

from .hard_to_converge import PATTERNS

SEEDS = int(os.environ.get("TORCH_LINALG_EXT_SWEEP", "1"))
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
SQUARES = [(n, n) for n in (2, 3, 4, 5, 6, 7, 12, 31)]
JUDGED = 100  # matrices of a pattern whose residual is computed, which costs far more than the op


def patterns(name, shape, dtype, count):
    A = torch.cat([pattern((count, *shape), dtype) for pattern in PATTERNS])
    if name == "eigh":
        A = A.tril() / 2 + A.tril().mH / 2
    return A[torch.randperm(len(A))]


def ratios(name, A, outputs):
    """Zero for a matrix that is so small that its values are subnormal."""
    info = torch.finfo(A.dtype)
    return getattr(accuracy, f"{name}_ratio")(A, *outputs) * (A.abs().amax((-2, -1)) > info.tiny / info.eps)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["eigh", "svd", "eig"])
def test_sweep(backend, name, dtype, record_property):
    shapes = [(3, 3), (6, 6)] if backend.emulated else SQUARES + [(8, 3), (6, 9)] * (name == "svd")
    tried = judged = spoiled = 0
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        for shape in shapes:
            entries = 100 if backend.emulated else 2000 if SEEDS == 1 else 20_000
            A = patterns(name, shape, dtype, entries // (shape[0] * shape[1]))
            *outputs, info = (y.cpu() for y in getattr(linalg, f"{name}_ex")(A.to(backend.device)))
            assert not info.any(), f"seed {seed}: no convergence on {A[info != 0][0].tolist()}"
            ratio = ratios(name, A[: JUDGED * len(PATTERNS)], [y[: JUDGED * len(PATTERNS)] for y in outputs])
            above = ~(ratio < accuracy.LIMITS[name])
            tried, judged, spoiled = tried + len(A), judged + len(ratio), spoiled + int(above.sum())
            assert ratio.isfinite().all()
            assert name == "eig" or not above.any(), f"seed {seed}: {A[: len(above)][above][0].tolist()}"
    record_property("matrices, judged, above the limit", (tried, judged, spoiled))
    # The eigenvalues of a balanced matrix may admit no vector with a small residual. torch, which does not
    # repair its vectors, exceeds the limit far more often.
    assert spoiled <= 1 + judged / 1000


@pytest.mark.parametrize("n", [3, 9])
@pytest.mark.parametrize("name", ["eigh", "svd", "eig", "pinv"])
def test_a_matrix_that_does_not_converge_fails_alone(backend, monkeypatch, name, n):
    A = torch.arange(1.0, n + 1).diag().repeat(19, 1, 1).to(backend.device)
    A[5] += 1
    A[11] = (A[11] + 1) * 1e3 ** torch.arange(n).clamp(max=1).outer(torch.ones(n)).to(A.device)
    A[11] = A[11] * A[11].T  # graded, which takes another method
    plain, ex = getattr(linalg, name), getattr(linalg, f"{name}_ex")
    *expected, info = ex(A)
    assert not info.any()

    run = Kernel.__call__

    def without_sweeps(self, flags, *operands):
        return run(self, flags | self.bits["no_sweeps"] if self.name == name else flags, *operands)

    monkeypatch.setattr(Kernel, "__call__", without_sweeps)
    *outputs, info = ex(A.requires_grad_())
    failed = info != 0
    assert failed.nonzero().flatten().tolist() == [5, 11] and info.max() < linalg.INFO_NON_FINITE
    for y, right in zip(outputs, expected, strict=True):
        assert y[failed].isnan().all() and torch.equal(y[~failed], right[~failed])
    (gradient,) = torch.autograd.grad(outputs[name == "svd"][~failed].abs().sum(), A)
    assert gradient.isfinite().all() and not gradient[failed].any()
    with pytest.raises(torch.linalg.LinAlgError, match=r"(?i:batch element) 5\b.*converge"):
        plain(A)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [3, 5, 6, 12, 31])
def test_clusters_a_few_ulps_wide(backend, n, dtype):
    count = 9 if backend.emulated else 30_000 // n**2
    noise = torch.randn(count, n, n, dtype=dtype) * torch.rand(count, 1, 1) * 8 * torch.finfo(dtype).eps
    scale = 1 + torch.rand(count, 1, 1, dtype=dtype)
    A = torch.linalg.qr(torch.randn(count, n, n, dtype=dtype)).Q * scale + noise
    factors = (y.cpu() for y in linalg.svd(A.to(backend.device)))
    assert accuracy.svd_ratio(A, *factors).max() < accuracy.LIMITS["svd"]
    A = torch.eye(n) * scale + (noise + noise.mT)
    for name in ("eigh", "eig"):
        L, V = (y.cpu() for y in getattr(linalg, name)(A.to(backend.device)))
        assert getattr(accuracy, f"{name}_ratio")(A, L, V).max() < accuracy.LIMITS[name]
