"""Which dtypes and shapes run on our kernels. Other shapes go to ATen."""

import torch

MATRIX_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
LOW_PRECISION = (torch.float16, torch.bfloat16)  # computed in float32

MAX_ENTRIES = 32 * 32
COLUMNS_AT_A_TIME = 32  # kMaxColumns in csrc/core/tuning.h


def owns(m: int, n: int, square_factor: bool = False) -> bool:
    """Whether our kernels factor m x n matrices: those whose input and factors all fit MAX_ENTRIES.

    `square_factor` says that a factor is square on the longer side, as in a full SVD. The number of
    right-hand sides never matters.
    """
    longer = m if m > n else n
    return (longer * longer if square_factor else m * n) <= MAX_ENTRIES >= longer


def owns_product(m: int, n: int, k: int) -> bool:
    """Whether our kernel multiplies m x n by n x k."""
    columns = min(k, COLUMNS_AT_A_TIME)
    return owns(m, n) and owns(n, columns) and owns(m, columns) and owns(min(m, n), k)


def fuses_backward(n: int, element_size: int) -> bool:
    """Whether the first derivative of an n x n eigh, svd or eig has one kernel, rather than a formula of
    several. Its five matrices must fit a GPU's shared memory."""
    return owns(n, n) and n * n * element_size <= 8 * MAX_ENTRIES
