"""The dtypes of the matrix ops."""

import torch

MATRIX_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)  # in the kernels' order
LOW_PRECISION = (torch.float16, torch.bfloat16)  # computed in float32
