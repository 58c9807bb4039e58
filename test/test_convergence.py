"""The iterations on many matrices whose values cluster to within rounding."""

import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import accuracy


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
