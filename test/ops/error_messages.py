"""What these ops say to the wrong calls of their table entries, in their order."""

# ruff: noqa: E501

from expecttest import Expect

MESSAGES = {
    "isclose": Expect("""\
RuntimeError: isclose: input and other must have the same dtype, but input is torch.float32 and other is torch.float64
RuntimeError: isclose: the shapes of input (3,) and other (4,) do not broadcast
RuntimeError: isclose: rtol must be greater than or equal to zero, but got -1.0
RuntimeError: isclose: atol must be greater than or equal to zero, but got -1.0
RuntimeError: isclose: the shapes of input (3,) and other (3,) and rtol (2,) and atol () do not broadcast
"""),
    "allclose": Expect("""\
RuntimeError: allclose: input and other must have the same dtype, but input is torch.float32 and other is torch.float64
RuntimeError: allclose: the shapes of input (3,) and other (4,) do not broadcast
RuntimeError: allclose: rtol must be greater than or equal to zero, but got -1.0
RuntimeError: allclose: atol must be greater than or equal to zero, but got -1.0
RuntimeError: allclose: the shapes of input (3,) and other (3,) and rtol (2,) and atol () do not broadcast
"""),
    "complex": Expect("""\
NotImplementedError: complex: real must have one of the dtypes torch.float16, torch.float32, torch.float64, but got torch.int64
NotImplementedError: complex: real must have one of the dtypes torch.float16, torch.float32, torch.float64, but got torch.complex64
RuntimeError: complex: real and imag must have the same dtype, but real is torch.float32 and imag is torch.float64
RuntimeError: complex: the shapes of real (3,) and imag (4,) do not broadcast
"""),
    "polar": Expect("""\
NotImplementedError: polar: abs must have one of the dtypes torch.float32, torch.float64, but got torch.int64
NotImplementedError: polar: abs must have one of the dtypes torch.float32, torch.float64, but got torch.complex64
RuntimeError: polar: abs and angle must have the same dtype, but abs is torch.float32 and angle is torch.float64
RuntimeError: polar: the shapes of abs (3,) and angle (4,) do not broadcast
"""),
    "linalg.solve": Expect("""\
RuntimeError: linalg.solve: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.solve: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.solve: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.solve: B must have at least 2 dimensions, but got shape ()
RuntimeError: linalg.solve: incompatible shapes of A (3, 3) and B (2, 4) for the equation AX = B
RuntimeError: linalg.solve: incompatible shapes of A (3, 3) and B (3, 2) for the equation XA = B
RuntimeError: linalg.solve: B of shape (3,) holds vectors, which left=False does not support; pass B[..., None, :]
RuntimeError: linalg.solve: the batches of A (2, 3, 3) and B (4, 3, 1) do not broadcast
RuntimeError: linalg.solve: A and B must have the same dtype, but A is torch.float32 and B is torch.float64
LinAlgError: linalg.solve: (Batch element 1): the input matrix is singular (pivot 2 is zero)
LinAlgError: linalg.solve: (Batch element 1): the input matrix is singular (pivot 2 is zero)
"""),
    "linalg.solve_ex": Expect("""\
RuntimeError: linalg.solve_ex: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.solve_ex: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.solve_ex: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.solve_ex: B must have at least 2 dimensions, but got shape ()
RuntimeError: linalg.solve_ex: incompatible shapes of A (3, 3) and B (2, 4) for the equation AX = B
RuntimeError: linalg.solve_ex: incompatible shapes of A (3, 3) and B (3, 2) for the equation XA = B
RuntimeError: linalg.solve_ex: B of shape (3,) holds vectors, which left=False does not support; pass B[..., None, :]
RuntimeError: linalg.solve_ex: the batches of A (2, 3, 3) and B (4, 3, 1) do not broadcast
RuntimeError: linalg.solve_ex: A and B must have the same dtype, but A is torch.float32 and B is torch.float64
LinAlgError: linalg.solve_ex: (Batch element 1): the input matrix is singular (pivot 2 is zero)
LinAlgError: linalg.solve_ex: (Batch element 1): the input matrix is singular (pivot 2 is zero)
"""),
    "linalg.inv": Expect("""\
RuntimeError: linalg.inv: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.inv: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.inv: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.inv: (Batch element 1): the input matrix is singular (pivot 2 is zero)
"""),
    "linalg.inv_ex": Expect("""\
RuntimeError: linalg.inv_ex: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.inv_ex: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.inv_ex: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.inv_ex: (Batch element 1): the input matrix is singular (pivot 2 is zero)
"""),
    "linalg.det": Expect("""\
RuntimeError: linalg.det: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.det: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.det: A must be a batch of square matrices, but got shape (2, 3)
"""),
    "linalg.slogdet": Expect("""\
RuntimeError: linalg.slogdet: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.slogdet: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.slogdet: A must be a batch of square matrices, but got shape (2, 3)
"""),
    "linalg.cholesky": Expect("""\
RuntimeError: linalg.cholesky: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.cholesky: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.cholesky: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.cholesky: (Batch element 1): the input is not positive-definite (its leading minor of order 2 is not)
LinAlgError: linalg.cholesky: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.cholesky: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.cholesky_ex": Expect("""\
RuntimeError: linalg.cholesky_ex: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.cholesky_ex: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.cholesky_ex: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.cholesky_ex: (Batch element 1): the input is not positive-definite (its leading minor of order 2 is not)
LinAlgError: linalg.cholesky_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.cholesky_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.cholesky_solve": Expect("""\
RuntimeError: cholesky_solve: L must have at least 2 dimensions, but got shape (3,)
RuntimeError: cholesky_solve: L must be a batch of square matrices, but got shape (3, 2)
RuntimeError: cholesky_solve: B must have at least 2 dimensions, but got shape (3,); if B holds vectors, pass B[..., None]
RuntimeError: cholesky_solve: incompatible shapes of L (2, 3, 3) and B (2, 4) for the equation AX = B
RuntimeError: cholesky_solve: the batches of L (2, 3, 3) and B (4, 3, 1) do not broadcast
RuntimeError: cholesky_solve: L and B must have the same dtype, but L is torch.float32 and B is torch.float64
"""),
    "linalg.solve_triangular": Expect("""\
RuntimeError: linalg.solve_triangular: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.solve_triangular: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.solve_triangular: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.solve_triangular: B must have at least 2 dimensions, but got shape (3,); if B holds vectors, pass B[..., None]
RuntimeError: linalg.solve_triangular: incompatible shapes of A (2, 3, 3) and B (2, 4) for the equation AX = B
RuntimeError: linalg.solve_triangular: the batches of A (2, 3, 3) and B (4, 3, 1) do not broadcast
RuntimeError: linalg.solve_triangular: A and B must have the same dtype, but A is torch.float32 and B is torch.float64
RuntimeError: linalg.solve_triangular: incompatible shapes of A (3, 3) and B (3, 2) for the equation XA = B
"""),
    "linalg.qr": Expect("""\
RuntimeError: linalg.qr: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.qr: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.qr: mode must be one of 'reduced', 'complete', 'r', but got 'full'
"""),
    "linalg.eigh": Expect("""\
RuntimeError: linalg.eigh: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.eigh: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.eigh: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.eigh: UPLO must be one of 'L', 'U', but got 'X'
LinAlgError: linalg.eigh: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.eigh: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.eigh_ex": Expect("""\
RuntimeError: linalg.eigh_ex: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.eigh_ex: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.eigh_ex: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.eigh_ex: UPLO must be one of 'L', 'U', but got 'X'
LinAlgError: linalg.eigh_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.eigh_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.eigvalsh": Expect("""\
RuntimeError: linalg.eigvalsh: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.eigvalsh: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.eigvalsh: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.eigvalsh: UPLO must be one of 'L', 'U', but got 'X'
LinAlgError: linalg.eigvalsh: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.eigvalsh: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.svd": Expect("""\
RuntimeError: linalg.svd: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.svd: A must be a floating point or complex tensor, but got torch.int64
LinAlgError: linalg.svd: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.svd: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.svd_ex": Expect("""\
RuntimeError: linalg.svd_ex: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.svd_ex: A must be a floating point or complex tensor, but got torch.int64
LinAlgError: linalg.svd_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.svd_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.svdvals": Expect("""\
RuntimeError: linalg.svdvals: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.svdvals: A must be a floating point or complex tensor, but got torch.int64
LinAlgError: linalg.svdvals: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.svdvals: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.pinv": Expect("""\
RuntimeError: linalg.pinv: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.pinv: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.pinv: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.pinv: atol must be real, but got torch.complex64
RuntimeError: linalg.pinv: the batch shapes of A (2,) and rtol (3,) do not broadcast
LinAlgError: linalg.pinv: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.pinv: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.pinv_ex": Expect("""\
RuntimeError: linalg.pinv_ex: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.pinv_ex: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.pinv_ex: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.pinv_ex: atol must be real, but got torch.complex64
RuntimeError: linalg.pinv_ex: the batch shapes of A (2,) and rtol (3,) do not broadcast
LinAlgError: linalg.pinv_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.pinv_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.eig": Expect("""\
RuntimeError: linalg.eig: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.eig: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.eig: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.eig: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.eig: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.eig_ex": Expect("""\
RuntimeError: linalg.eig_ex: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.eig_ex: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.eig_ex: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.eig_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.eig_ex: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.eigvals": Expect("""\
RuntimeError: linalg.eigvals: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.eigvals: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.eigvals: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.eigvals: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.eigvals: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.eig_backward": Expect("""\
RuntimeError: linalg.eig_backward: V must be a batch of square matrices, but got shape (3, 2)
RuntimeError: linalg.eig_backward: L must have shape (3,), but got (2,)
RuntimeError: linalg.eig_backward: gL must have shape (3,), but got (2,)
RuntimeError: linalg.eig_backward: gV must have shape (3, 3), but got (2, 2)
"""),
    "linalg.matrix_sqrth": Expect("""\
RuntimeError: linalg.matrix_sqrth: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.matrix_sqrth: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.matrix_sqrth: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.matrix_sqrth: (Batch element 1): the input matrix must be positive semidefinite, but it has the eigenvalue -1
LinAlgError: linalg.matrix_sqrth: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.matrix_sqrth: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.matrix_logh": Expect("""\
RuntimeError: linalg.matrix_logh: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.matrix_logh: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.matrix_logh: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.matrix_logh: (Batch element 1): the input matrix must be positive definite, but it has the eigenvalue 0
LinAlgError: linalg.matrix_logh: (Batch element 1): the input matrix must be positive definite, but it has the eigenvalue -1
LinAlgError: linalg.matrix_logh: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.matrix_logh: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.matrix_exph": Expect("""\
RuntimeError: linalg.matrix_exph: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.matrix_exph: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.matrix_exph: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.matrix_exph: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.matrix_exph: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.matrix_powh": Expect("""\
RuntimeError: linalg.matrix_powh: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.matrix_powh: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.matrix_powh: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.matrix_powh: (Batch element 1): the input matrix must be positive definite, but it has the eigenvalue 0
LinAlgError: linalg.matrix_powh: (Batch element 1): the input matrix must be positive semidefinite, but it has the eigenvalue -1
LinAlgError: linalg.matrix_powh: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.matrix_powh: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
RuntimeError: linalg.matrix_powh: the batch shapes of A (2,) and p (3,) do not broadcast
RuntimeError: linalg.matrix_powh: p must be real, but got torch.complex64
"""),
    "linalg.apply_spectral": Expect("""\
RuntimeError: linalg.apply_spectral: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.apply_spectral: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.apply_spectral: A must be a batch of square matrices, but got shape (2, 3)
LinAlgError: linalg.apply_spectral: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.apply_spectral: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.polar": Expect("""\
RuntimeError: linalg.polar: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.polar: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.polar: A must have at least as many rows as columns, but got shape (2, 3)
LinAlgError: linalg.polar: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.polar: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
    "linalg.nearest_rotation": Expect("""\
RuntimeError: linalg.nearest_rotation: A must have at least 2 dimensions, but got shape (3,)
NotImplementedError: linalg.nearest_rotation: A must be a floating point or complex tensor, but got torch.int64
RuntimeError: linalg.nearest_rotation: A must be a batch of square matrices, but got shape (2, 3)
RuntimeError: linalg.nearest_rotation: A must be real, but got torch.complex64
LinAlgError: linalg.nearest_rotation: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
LinAlgError: linalg.nearest_rotation: (Batch element 1): the input matrix has non-finite values (NaN or infinity)
"""),
}
