"""A drop-in for `torch.linalg`. A name that is not defined here resolves to torch's own."""

from typing import Any

import torch

from ._dispatch.failure import INFO_NON_FINITE, INFO_OUTSIDE_DOMAIN
from ._formulas.ties import TieWarning
from ._ops.apply_spectral import apply_spectral, apply_spectral_ex
from ._ops.cholesky import cholesky, cholesky_ex
from ._ops.cholesky_inverse import cholesky_inverse, cholesky_inverse_ex
from ._ops.cond import cond, cond_ex
from ._ops.det import det, slogdet
from ._ops.eig import eig, eig_ex, eigvals, eigvals_ex
from ._ops.eigh import eigh, eigh_ex, eigvalsh, eigvalsh_ex
from ._ops.general_functions import matrix_log, matrix_log_ex, matrix_sqrt, matrix_sqrt_ex
from ._ops.generalized_eigh import generalized_eigh, generalized_eigh_ex
from ._ops.jitter import cholesky_with_jitter, cholesky_with_jitter_ex
from ._ops.lstsq import lstsq, lstsq_ex
from ._ops.lu import lu, lu_factor, lu_factor_ex
from ._ops.lu_solve import lu_solve
from ._ops.matmul import matmul
from ._ops.matrix_exp import matrix_exp
from ._ops.matrix_functions import (
    matrix_exph,
    matrix_exph_ex,
    matrix_logh,
    matrix_logh_ex,
    matrix_powh,
    matrix_powh_ex,
    matrix_sqrth,
    matrix_sqrth_ex,
)
from ._ops.matrix_power import matrix_power, matrix_power_ex
from ._ops.matrix_rank import matrix_rank, matrix_rank_ex
from ._ops.norms import matrix_norm, matrix_norm_ex, norm
from ._ops.pinv import pinv, pinv_ex
from ._ops.polar import nearest_rotation, nearest_rotation_ex, polar, polar_ex
from ._ops.qr import qr
from ._ops.solve import inv, inv_ex, solve, solve_ex
from ._ops.svd import svd, svd_ex, svdvals, svdvals_ex
from ._ops.sylvester import (
    solve_continuous_lyapunov,
    solve_continuous_lyapunov_ex,
    solve_discrete_lyapunov,
    solve_discrete_lyapunov_ex,
    solve_sylvester,
    solve_sylvester_ex,
)
from ._ops.triangular import cholesky_solve, solve_triangular
from ._optimize.riccati_ops import (
    solve_continuous_are,
    solve_continuous_are_ex,
    solve_discrete_are,
    solve_discrete_are_ex,
)

__all__ = [
    "INFO_NON_FINITE",
    "INFO_OUTSIDE_DOMAIN",
    "TieWarning",
    "apply_spectral",
    "apply_spectral_ex",
    "cholesky",
    "cholesky_ex",
    "cholesky_inverse",
    "cholesky_inverse_ex",
    "cholesky_solve",
    "cholesky_with_jitter",
    "cholesky_with_jitter_ex",
    "cond",
    "cond_ex",
    "det",
    "eig",
    "eig_ex",
    "eigh",
    "eigh_ex",
    "eigvals",
    "eigvals_ex",
    "eigvalsh",
    "eigvalsh_ex",
    "generalized_eigh",
    "generalized_eigh_ex",
    "inv",
    "inv_ex",
    "lstsq",
    "lstsq_ex",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "matrix_exp",
    "matrix_exph",
    "matrix_exph_ex",
    "matrix_log",
    "matrix_log_ex",
    "matrix_logh",
    "matrix_logh_ex",
    "matrix_norm",
    "matrix_norm_ex",
    "matrix_power",
    "matrix_power_ex",
    "matrix_powh",
    "matrix_powh_ex",
    "matrix_rank",
    "matrix_rank_ex",
    "matrix_sqrt",
    "matrix_sqrt_ex",
    "matrix_sqrth",
    "matrix_sqrth_ex",
    "nearest_rotation",
    "nearest_rotation_ex",
    "norm",
    "pinv",
    "pinv_ex",
    "polar",
    "polar_ex",
    "qr",
    "slogdet",
    "solve",
    "solve_continuous_are",
    "solve_continuous_are_ex",
    "solve_continuous_lyapunov",
    "solve_continuous_lyapunov_ex",
    "solve_discrete_are",
    "solve_discrete_are_ex",
    "solve_discrete_lyapunov",
    "solve_discrete_lyapunov_ex",
    "solve_ex",
    "solve_sylvester",
    "solve_sylvester_ex",
    "solve_triangular",
    "svd",
    "svd_ex",
    "svdvals",
    "svdvals_ex",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(torch.linalg, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.linalg, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in dir(torch.linalg) if not name.startswith("_"))})
