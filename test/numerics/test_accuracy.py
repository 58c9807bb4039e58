"""LAPACK's ratios on the hard matrices, and the order and signs of the results, on every code path."""

import functools
import math

import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import native, plan
from torch_linalg_ext.testing import accuracy, matrices

pytestmark = [
    pytest.mark.parametrize(
        "dtype",
        [torch.float32, torch.float64, torch.complex64, torch.complex128],
        ids=lambda dtype: str(dtype).removeprefix("torch."),
    ),
    pytest.mark.costly(2),
]

ALL_SIZES = range(1, 33)
LARGE_SIZES = [41, 128]  # on our kernels, even where the plan would prefer ATen
EMULATED_SIZES = [1, 2, 3, 4, 5, 8, 9, 17, 32]
ALL_RECTANGLES = [
    (1, 7),
    (7, 1),
    (2, 3),
    (3, 2),
    (4, 3),
    (8, 9),
    (9, 8),
    (5, 17),
    (17, 5),
    (31, 32),
    (32, 20),
]
ALL_RECTANGLES += [(100, 3), (3, 60), (64, 16), (2, 100)]
EMULATED_RECTANGLES = [(1, 7), (3, 2), (8, 9), (17, 5), (100, 3), (3, 60)]


def sizes(backend):
    if backend.emulated:
        return EMULATED_SIZES
    return [*ALL_SIZES, *LARGE_SIZES] if backend.name == native.cpu.name else ALL_SIZES


def shapes(backend):
    return [(n, n) for n in sizes(backend)] + (EMULATED_RECTANGLES if backend.emulated else ALL_RECTANGLES)


@functools.cache
def _generate(kind, shape, dtype, thin):
    batch = kind(*shape, dtype=dtype)
    if not thin:
        return batch
    # Each family at one scaling, and the scalings in turn.
    families = sorted(set(batch.families))
    labels = list(zip(batch.families, batch.scalings, strict=True))
    turns = [matrices.SCALINGS[(k + shape[0]) % len(matrices.SCALINGS)] for k in range(len(families))]
    keep = [labels.index(label) for label in zip(families, turns, strict=True)]
    keep += keep[: 1 - len(keep) % 2]
    return matrices.Batch(batch.matrices[keep], *zip(*(labels[k] for k in keep), strict=True))


def batches(backend, dtype, kind=matrices.general, *, rectangular=False):
    for shape in shapes(backend) if rectangular else [(n,) for n in sizes(backend)]:
        square_or_not = shape[:1] if shape[0] == shape[-1] else shape
        batch = _generate(
            kind, square_or_not, dtype, (backend.emulated and max(shape) > 9) or min(shape) > 32
        )
        assert len(batch) > 16 and len(batch) % 2 == 1
        yield batch


def call(backend, op, *args, **kwargs):
    """Runs an op on the backend's device, on copies, so that a faulty kernel cannot spoil the cache."""
    with plan.forced(insist=max(min(arg.shape[1:]) for arg in args if arg.ndim == 3) > 32):
        result = op(*(arg.to(backend.device, copy=True) for arg in args), **kwargs)
    return result.cpu() if isinstance(result, torch.Tensor) else tuple(part.cpu() for part in result)


class Findings:
    """Collects what is wrong at every size: the pattern across sizes and families locates a fault."""

    def __init__(self):
        self.lines = []
        self.checked = 0

    def holds(self, batch, claim, passed, detail=lambda k: ""):
        assert passed.shape == (len(batch),)
        self.checked += len(batch)
        failed = (~passed).nonzero().flatten().tolist()
        if failed:
            m, n = batch.matrices.shape[-2:]
            shown = ", ".join(f"[{k}] {batch.label(k)}{detail(k)}" for k in failed[:5])
            self.lines.append(f"{m}x{n}, {claim}: fails on {len(failed)}: {shown}")

    def within(self, batch, op, ratio, variant="", excused=None):
        passed = ratio < accuracy.LIMITS[op]
        claim = f"{variant or op} ratio below {accuracy.LIMITS[op]:g}"
        self.holds(
            batch, claim, passed if excused is None else passed | excused, lambda k: f" {ratio[k]:.3g}"
        )

    def assert_none(self):
        assert self.checked > 0
        if self.lines:
            pytest.fail("\n".join([f"{len(self.lines)} checks failed", *self.lines[:40]]), pytrace=False)


def per_matrix(condition):
    return condition.flatten(1).all(1)


def widen(A):
    return A.to(torch.complex128 if A.is_complex() else torch.float64)


def largest(A, dim=(-2, -1)):
    size = A.abs().amax(dim, keepdim=True)
    return torch.where(size > 0, size, 1.0)


def unit_scaled(A, dim=(-2, -1)):
    A = widen(A)
    return A * largest(A, dim).clamp(min=torch.finfo(torch.float64).tiny).reciprocal()


def one_triangle(A, *, upper, keep_diagonal=True):
    """A with NaN wherever the op must not read."""
    keep = torch.ones(A.shape[-2:], dtype=torch.bool).triu(0 if keep_diagonal else 1)
    return A.masked_fill(~(keep if upper else keep.mT), math.nan)


def right_hand_sides(A):
    """Two columns with a solution near 1, as LAPACK makes them, and one whose solution grows with cond(A)."""
    generator = torch.Generator().manual_seed(0)
    X = torch.randn(*A.shape[:-1], 3, dtype=A.dtype, generator=generator)
    return torch.cat([A @ X[..., :2], X[..., 2:] * largest(A).clamp(max=1)], -1)


def is_numerically_singular(A, suspects):
    """Whether a few roundings can make each suspect singular, however its rows and columns are scaled.

    Whether elimination meets an exact zero in such a matrix depends on the order of its operations.
    A condition number of 0.1 / ulp is not singular in this sense.
    """
    verdict = suspects.clone()
    chosen = A[suspects]
    for scaled in (unit_scaled(chosen), unit_scaled(unit_scaled(chosen, -1), -2)):
        values = torch.linalg.svdvals(scaled)
        verdict[suspects] &= values[:, -1] <= 5 * torch.finfo(A.dtype).eps * values[:, 0]
    return verdict


def inverse_overflows(A, suspects):
    verdict = suspects.clone()
    chosen = A[suspects]
    inverse = torch.linalg.inv_ex(unit_scaled(chosen)).inverse
    size = torch.linalg.matrix_norm(inverse, 1) / widen(largest(chosen)).flatten()
    verdict[suspects] = size > torch.finfo(A.dtype).max
    return verdict


def has_zero_row_or_column(A):
    return (A == 0).all(-1).any(-1) | (A == 0).all(-2).any(-1)


def check_info(findings, batch, info):
    A = batch.matrices
    findings.holds(batch, "only singular matrices fail", (info == 0) | is_numerically_singular(A, info != 0))
    findings.holds(batch, "a zero row or column is reported", (info > 0) | ~has_zero_row_or_column(A))


def has_real_positive_pivots(V):
    """A column's pivot is its first entry whose modulus is within a factor 1 - 2^-8 of the largest."""
    slack = 8 * torch.finfo(V.dtype).eps  # An entry this near the threshold may be taken or passed over.
    modulus = V.abs()
    threshold = (1 - 2**-8) * modulus.amax(-2, keepdim=True)
    certain = (modulus > threshold * (1 + slack)).int()
    candidate = (modulus >= threshold * (1 - slack)) & (certain.cumsum(-2) == certain)
    real_positive = (V.real > 0) & (V.imag.abs() <= slack * V.real) if V.is_complex() else V > 0
    return (candidate & real_positive).any(-2).all(-1)


@pytest.mark.parametrize("form", ["matrix", "vector", "right"])
def test_solve(backend, dtype, form):
    findings = Findings()
    for batch in batches(backend, dtype):
        A = batch.matrices
        if form == "right":  # X A = B is Aᵀ Xᵀ = Bᵀ.
            B = right_hand_sides(A.mT)
            X, info = call(backend, linalg.solve_ex, A, B.mT, left=False)
            A, X = A.mT, X.mT
        elif form == "vector":
            B = right_hand_sides(A)[..., 2:]
            X, info = call(backend, linalg.solve_ex, A, B[..., 0])
            X = X[..., None]
        else:
            B = right_hand_sides(A)
            X, info = call(backend, linalg.solve_ex, A, B)
        check_info(findings, batch, info)
        excused = is_numerically_singular(batch.matrices, (info != 0) | ~per_matrix(X.isfinite()))
        findings.within(batch, "solve", accuracy.solve_ratio(A, B, X), excused=excused)
    findings.assert_none()


def test_inv(backend, dtype):
    findings = Findings()
    for batch in batches(backend, dtype):
        A = batch.matrices
        X, info = call(backend, linalg.inv_ex, A)
        check_info(findings, batch, info)
        no_result = (info != 0) | ~per_matrix(X.isfinite())
        excused = is_numerically_singular(A, no_result) | inverse_overflows(A, no_result)
        findings.within(batch, "inv", accuracy.inv_ratio(A, X), excused=excused)
    findings.assert_none()


def test_det_and_slogdet(backend, dtype):
    findings = Findings()
    for batch in batches(backend, dtype):
        A = batch.matrices
        sign, logabsdet = call(backend, linalg.slogdet, A)
        findings.within(batch, "det", accuracy.slogdet_ratio(A, sign, logabsdet), "slogdet")
        singular = has_zero_row_or_column(A)
        findings.holds(batch, "slogdet is (0, -inf)", (sign == 0) & (logabsdet == -math.inf) | ~singular)

        det = call(backend, linalg.det, A)
        # Hadamard's bound on the determinant, and on every minor that is met on the way to it.
        lengths = torch.linalg.vector_norm(unit_scaled(A), dim=-2) * largest(A)[..., 0]
        may_overflow = lengths.clamp(min=1).log().sum(-1) > math.log(torch.finfo(dtype).max)
        excused = may_overflow & ~det.isfinite()
        findings.within(batch, "det", accuracy.det_ratio(A, det), excused=excused)
        findings.holds(batch, "det is 0", (det == 0) | ~singular | excused)
    findings.assert_none()


@pytest.mark.parametrize("upper", [False, True], ids=["lower", "upper"])
def test_cholesky_and_cholesky_solve(backend, dtype, upper):
    findings = Findings()
    for batch in batches(backend, dtype, matrices.positive_definite):
        A = batch.matrices
        factor, info = call(backend, linalg.cholesky_ex, one_triangle(A, upper=upper), upper=upper)
        L = factor.mH if upper else factor
        diagonal = L.diagonal(0, -2, -1)
        findings.holds(batch, "info is 0", info == 0)
        findings.holds(batch, "the factor is triangular", per_matrix(L.triu(1) == 0))
        findings.holds(
            batch, "its diagonal is positive", per_matrix((diagonal == diagonal.real) & (diagonal.real > 0))
        )
        findings.within(batch, "cholesky", accuracy.cholesky_ratio(A, L))

        B = right_hand_sides(A)
        X = call(backend, linalg.cholesky_solve, B, factor, upper=upper)
        findings.within(batch, "solve", accuracy.solve_ratio(A, B, X), "cholesky_solve")
    findings.assert_none()


def substitution_may_overflow(T, B, *, upper):
    """Solving with the comparison matrix, |diagonal| - |the rest|, bounds every partial sum."""
    modulus = widen(T).abs()
    comparison = 2 * torch.diag_embed(modulus.diagonal(0, -2, -1)) - modulus
    bound = torch.linalg.solve_triangular(comparison, widen(B).abs(), upper=upper)
    return ~per_matrix(torch.maximum(bound, modulus @ bound) < torch.finfo(T.dtype).max)


@pytest.mark.parametrize("unitriangular", [False, True], ids=["nonunit", "unit"])
@pytest.mark.parametrize("left", [True, False], ids=["left", "right"])
@pytest.mark.parametrize("upper", [False, True], ids=["lower", "upper"])
def test_solve_triangular(backend, dtype, upper, left, unitriangular):
    findings = Findings()
    for batch in batches(backend, dtype):
        T = batch.matrices.triu() if upper else batch.matrices.tril()
        stored = one_triangle(T, upper=upper, keep_diagonal=not unitriangular)
        if unitriangular:
            T.diagonal(0, -2, -1).fill_(1)
        T = T if left else T.mT
        B = right_hand_sides(T)
        flags = {"upper": upper, "left": left, "unitriangular": unitriangular}
        X = call(backend, linalg.solve_triangular, stored, B if left else B.mT, **flags)
        X = X if left else X.mT

        suspects = ~per_matrix(X.isfinite())
        excused = suspects.clone()
        excused[suspects] = substitution_may_overflow(T[suspects], B[suspects], upper=upper == left)
        findings.within(batch, "solve", accuracy.solve_ratio(T, B, X), "solve_triangular", excused)
    findings.assert_none()


# Rounding cannot change the sign of a pivot in these. The triangular ones are not even reflected.
QR_SIGN_FAMILIES = ("random", "condition_2", "zero_leading_pivot", "identity", "diagonal", "upper_triangular")


def test_qr(backend, dtype):
    findings = Findings()
    for batch in batches(backend, dtype, rectangular=True):
        A = batch.matrices
        m, n = A.shape[-2:]
        chosen = batch.is_from(*QR_SIGN_FAMILIES)
        lapack_signs = torch.linalg.qr(unit_scaled(A[chosen]), mode="r").R.diagonal(0, -2, -1).real.sign()

        reduced_Q = None
        for mode in ("reduced", "complete", "r"):
            Q, R = call(backend, linalg.qr, A, mode=mode)
            k = m if mode == "complete" else min(m, n)
            assert Q.shape == ((0,) if mode == "r" else (len(A), m, k)) and R.shape == (len(A), k, n)
            reduced_Q = Q if mode == "reduced" else reduced_Q
            findings.within(batch, "qr", accuracy.qr_ratio(A, reduced_Q if mode == "r" else Q, R), mode)

            diagonal = R.diagonal(0, -2, -1)
            same_signs = ~chosen
            same_signs[chosen] = per_matrix(diagonal[chosen].real.sign() == lapack_signs)
            findings.holds(batch, f"{mode}: R is triangular", per_matrix(R.tril(-1) == 0))
            findings.holds(batch, f"{mode}: R's diagonal is real", per_matrix(diagonal == diagonal.real))
            findings.holds(batch, f"{mode}: R's diagonal has LAPACK's signs", same_signs)
    findings.assert_none()


@pytest.mark.parametrize("uplo", ["L", "U"])
def test_eigh_and_eigvalsh(backend, dtype, uplo):
    findings = Findings()
    for batch in batches(backend, dtype, matrices.hermitian):
        A = batch.matrices
        stored = one_triangle(A, upper=uplo == "U")
        L, V = call(backend, linalg.eigh, stored, UPLO=uplo)
        findings.within(batch, "eigh", accuracy.eigh_ratio(A, L, V))
        findings.holds(batch, "eigh ascends", per_matrix(L.diff() >= 0))
        findings.holds(batch, "pivots are real and positive", has_real_positive_pivots(V))

        values = call(backend, linalg.eigvalsh, stored, UPLO=uplo)
        findings.within(batch, "eigh", accuracy.values_ratio(A, values, L), "eigvalsh")
        findings.holds(batch, "eigvalsh ascends", per_matrix(values.diff() >= 0))
    findings.assert_none()


def descends_to_zero(S):
    return per_matrix(S.diff() <= 0) & (S[:, -1] >= 0)


def test_svd_and_svdvals(backend, dtype):
    findings = Findings()
    for batch in batches(backend, dtype, rectangular=True):
        A = batch.matrices
        m, n = A.shape[-2:]
        for full in (False, True):
            variant = f"svd(full_matrices={full})"
            U, S, Vh = call(backend, linalg.svd, A, full_matrices=full)
            k = min(m, n)
            assert (U.shape[1:], S.shape[1:], Vh.shape[1:]) == (
                (m, m if full else k),
                (k,),
                (n if full else k, n),
            )
            findings.within(batch, "svd", accuracy.svd_ratio(A, U, S, Vh), variant)
            findings.holds(batch, f"{variant} descends", descends_to_zero(S))
            findings.holds(batch, f"{variant}: pivots are real and positive", has_real_positive_pivots(Vh.mH))

        values = call(backend, linalg.svdvals, A)
        findings.within(batch, "svd", accuracy.values_ratio(A, values, S), "svdvals")
        findings.holds(batch, "svdvals descends", descends_to_zero(values))
    findings.assert_none()


@pytest.mark.parametrize("hermitian", [False, True], ids=["general", "hermitian"])
def test_pinv(backend, dtype, hermitian):
    findings = Findings()
    kind = matrices.hermitian if hermitian else matrices.general
    for batch in batches(backend, dtype, kind, rectangular=not hermitian):
        A = batch.matrices
        # The default cut-off admits condition numbers that leave no digit to check; the second one does not.
        for rtol in (None, math.sqrt(torch.finfo(dtype).eps)):
            X = call(backend, linalg.pinv, A, rtol=rtol, hermitian=hermitian)
            findings.within(batch, "pinv", accuracy.pinv_ratio(A, X, rtol=rtol), f"pinv(rtol={rtol})")
    findings.assert_none()


def check_eigenvalue_order(findings, batch, op, L):
    A = batch.matrices
    n = A.shape[-1]
    size = torch.linalg.matrix_norm(widen(A), 1)[:, None]
    rounding = accuracy.LIMITS["eig"] * n * torch.finfo(A.dtype).eps * size
    real_step, imag_step = widen(L).real.diff(), widen(L).imag.abs().diff()
    findings.holds(batch, f"{op} ascends by real part", per_matrix(real_step >= -rounding))
    findings.holds(
        batch, f"{op}: equal real parts go by |Im|", per_matrix((real_step != 0) | (imag_step >= -rounding))
    )

    # A skew-symmetric matrix has conjugate pairs in every dtype, and real parts that are all rounding error.
    others = ~batch.is_from("skew_symmetric")
    pairs = L.imag[:, n % 2 :]
    findings.holds(batch, f"{op}: tied real parts go by |Im|", per_matrix(imag_step >= -rounding) | others)
    positive_first = per_matrix(pairs[:, 0::2] > 0) & per_matrix(pairs[:, 1::2] < 0)
    findings.holds(batch, f"{op}: a pair has its positive imaginary part first", positive_first | others)

    if not A.is_complex():
        opens, closes = L.imag > 0, L.imag < 0
        adjacent = per_matrix(opens.roll(1, -1) == closes) & ~opens[:, -1]
        exact = per_matrix((L.roll(1, -1).conj() == L) | ~closes)
        findings.holds(batch, f"{op}: values are exactly real or in adjacent exact pairs", adjacent & exact)


def test_eig_and_eigvals(backend, dtype):
    findings = Findings()
    for batch in batches(backend, dtype):
        A = batch.matrices
        L, V = call(backend, linalg.eig, A)
        # This ratio has no factor n. LAPACK's own results reach 45 at 128x128, so beyond 48 it gets one.
        findings.within(batch, "eig", accuracy.eig_ratio(A, L, V) / max(1, A.shape[-1] / 48))
        length_error = (torch.linalg.vector_norm(widen(V), dim=-2) - 1).abs().amax(-1)
        findings.within(batch, "eig", length_error / torch.finfo(dtype).eps, "unit norm")
        findings.holds(batch, "pivots are real and positive", has_real_positive_pivots(V))
        check_eigenvalue_order(findings, batch, "eig", L)
        if not dtype.is_complex:
            info = torch.finfo(dtype)
            imag = L.imag[:, None, :]
            underflowed = (
                L.abs()[:, None, :] < info.tiny
            )  # A pair this small may have lost its imaginary part.
            real = per_matrix((V.imag == 0) | (imag != 0) | underflowed)
            conjugate = per_matrix(((V.roll(1, -1).conj() - V).abs() <= 8 * info.eps) | (imag >= 0))
            findings.holds(batch, "real values have real vectors", real)
            findings.holds(batch, "pairs have conjugate vectors", conjugate)

        values = call(backend, linalg.eigvals, A)
        findings.within(batch, "eig", accuracy.eigvals_ratio(A, values, L, V), "eigvals")
        check_eigenvalue_order(findings, batch, "eigvals", values)
    findings.assert_none()
