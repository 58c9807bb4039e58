"""torch.vmap is the specification of `fuse`."""

import torch
from torch.utils import _pytree as pytree

from torch_linalg_ext import fuse


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def definite(*shape, dtype=torch.float64):
    A = randn(*shape, shape[-1], dtype=dtype)
    return A @ A.mH / shape[-1] + torch.eye(shape[-1])


def is_inexact(x):
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def assert_agree(actual, expected, ulps=2000):
    """To rounding, relative to each tensor's largest finite entry. NaN and infinity must match."""
    (actual, structure), (expected, wanted) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert structure == wanted
    eps = max((torch.finfo(y.dtype).eps for y in expected if is_inexact(y)), default=0)
    for x, y in zip(actual, expected, strict=True):
        size = y.detach().abs().nan_to_num(0, 0, 0).max().item() if is_inexact(y) and y.numel() else 0
        bound = ulps * eps * max(size, 1) if is_inexact(y) else 0
        torch.testing.assert_close(x, y, rtol=0, atol=bound, equal_nan=True)


def gradients(outputs, inputs):
    """Of a fixed random linear function of the outputs."""
    outputs = [y for y in pytree.tree_leaves(outputs) if is_inexact(y)]
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, dtype=y.dtype, generator=generator).to(y.device) for y in outputs]
    pairs = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return tuple(map(torch.zeros_like, inputs))
    return torch.autograd.grad([y for y, _ in pairs], inputs, [g for _, g in pairs], materialize_grads=True)


def check(fn, *args, in_dims=0, out_dims=0, differentiate=True, oracle=None, ulps=2000):
    """Values and gradients. The function must fuse."""
    if differentiate:
        args = pytree.tree_map(lambda x: x.detach().requires_grad_() if is_inexact(x) else x, args)
    actual = fuse(fn, in_dims, out_dims, strict=True)(*args)
    expected = torch.vmap(oracle or fn, in_dims, out_dims)(*args)
    assert_agree(actual, expected, ulps)
    inputs = [x for x in pytree.tree_leaves(args) if is_inexact(x)]
    if differentiate and inputs:
        assert_agree(gradients(actual, inputs), gradients(expected, inputs), ulps)


def assert_same_bits(actual, expected):
    """The signs of zeros too, but any NaN is as good as another."""
    for x, y in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=0, equal_nan=True)
        if is_inexact(y):
            x, y = (torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in (x, y))
            assert torch.equal(x.signbit() | x.isnan(), y.signbit() | y.isnan()), (x, y)


def on(backend, *tensors):
    return [x.to(backend.device) for x in tensors]
