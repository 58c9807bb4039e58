"""Seeded patterns on which an iteration may stall. Each takes a shape (count, m, n) and a dtype."""

import math

import torch


def _uniform(*shape):
    return torch.rand(shape, dtype=torch.float64)


def _signs(shape, dtype):
    units = torch.tensor([1, -1, 1j, -1j] if dtype.is_complex else [1, -1], dtype=dtype)
    return units[torch.randint(len(units), shape)]


def _kept(shape):
    """Between one and three entries in a row."""
    return torch.rand(shape) * shape[-1] < 0.7 + 2.3 * torch.rand(shape[0], 1, 1)


def _depth(count, dtype):
    """A number of bits for each matrix: mostly within two precisions, and at times the whole range."""
    info = torch.finfo(dtype)
    bits = torch.where(_uniform(count, 1, 1) < 0.8, -2 * math.log2(info.eps), -math.log2(info.tiny))
    return (bits * _uniform(count, 1, 1)).to(dtype.to_real())


def signs(shape, dtype):
    return _signs(shape, dtype) * _kept(shape)


def signs_and_a_tiny_number(shape, dtype):
    tiny = (-_depth(shape[0], dtype).round()).exp2()
    return signs(shape, dtype) * torch.where(torch.rand(shape) < 0.4, tiny, 1)


def sparse_at_every_scale(shape, dtype):
    return signs(shape, dtype) * (-_depth(shape[0], dtype) * torch.rand(shape)).exp2()


def banded(shape, dtype):
    A = _signs(shape, dtype) * (-_depth(shape[0], dtype) * torch.rand(shape) ** 4).exp2()
    A = A.tril(1) * (torch.rand(shape) < 0.9)
    return torch.where(torch.rand(shape[0], 1, 1) < 0.5, A.triu(), A.triu(-1))


def graded(shape, dtype):
    count, m, n = shape
    rows, columns = (_depth(count, dtype) * torch.rand(count, *size) / 2 for size in ((m, 1), (1, n)))
    return torch.randn(shape, dtype=dtype) * (-rows - columns).exp2()


def graded_of_low_rank(shape, dtype):
    count, m, n = shape
    left = graded((count, m, max(1, min(m, n) // 2)), dtype)
    return left @ _signs((count, left.shape[-1], n), dtype)


def softmax(shape, dtype):
    return (torch.randn(shape) * _depth(shape[0], dtype) * 3).softmax(-1) * _signs((shape[0], 1, 1), dtype)


def _clustered(centre, dtype):
    width = torch.finfo(dtype).eps * (12 * torch.rand(len(centre), 1, 1) - 2).exp2()
    scale = 1 + torch.rand(len(centre), 1, 1)
    return (centre + torch.randn(centre.shape, dtype=dtype) * width) * scale


def near_the_identity(shape, dtype):
    return _clustered(torch.eye(*shape[1:]).expand(shape), dtype)


def near_a_permutation(shape, dtype):
    count, m, n = shape
    chosen = torch.rand(count, max(m, n)).argsort()[:, :m, None] == torch.arange(n)
    A = chosen * _signs(shape, dtype)
    return torch.where(torch.rand(count, 1, 1) < 0.8, _clustered(A, dtype), A)


def near_a_reflection(shape, dtype):
    count, m, n = shape
    v = torch.randn(count, max(m, n), 1, dtype=dtype)
    v = v / (v.conj() * v).sum(1, keepdim=True).sqrt()
    return _clustered(torch.eye(m, n) - 2 * v[:, :m] * v[:, :n].mH, dtype)


PATTERNS = [
    signs,
    signs_and_a_tiny_number,
    sparse_at_every_scale,
    banded,
    graded,
    graded_of_low_rank,
    softmax,
    near_the_identity,
    near_a_permutation,
    near_a_reflection,
]
