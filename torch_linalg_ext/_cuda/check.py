"""The check on first use: before a kernel gets any data, it must agree with the CPU's on a few problems."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._dispatch import native, private
from .._dispatch.kernel import INSIST, Kernel
from .recipes import Recipe

# Takes the batch's size, and a tensor for each of the signature's operands and then `info`.
Trial = Callable[[int, Sequence[Tensor | None]], None]

_TOLERANCE = 2e-3  # relative to an output's largest entry
_BATCHES = {"thread": 35, "lockstep": 5, "team": 3}  # more than a warp takes, and no multiple of that


def _operand(place: int, count: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Matrices are close to diagonal, with distinct values near 2, which suits every kernel."""
    if dtype == torch.int32:  # as pivots, these exchange nothing
        return (
            torch.arange(1, math.prod(shape) + 1, dtype=dtype, device="cpu")
            .view(shape)
            .repeat(count, *[1] * len(shape))
        )
    if not shape:
        return torch.full((count,), 2**-6, dtype=dtype, device="cpu")
    steps = torch.arange(count * math.prod(shape), dtype=torch.float64, device="cpu").view(count, *shape)
    angles = (steps + 100 * place).square()
    noise = (angles * 1j).exp() if dtype.is_complex else angles.sin()
    x = noise / (4 * max(*shape, 1))
    diagonal = x.diagonal(0, 1, 2) if len(shape) == 2 else x
    ends = (1.25, 2.5) if place % 2 else (2.5, 1.25)  # so that two operands have distinct ratios too
    diagonal.copy_(
        torch.linspace(*ends, diagonal.shape[-1], dtype=torch.float64, device="cpu") + diagonal / 4
    )
    if len(shape) == 2:  # bidiagonal matrices take a path of their own
        x[1], x[2] = x[1].triu().tril(1), x[2].tril().triu(-1)
    return x.to(dtype)


def _thin_svd(*outputs: Tensor) -> list[Tensor]:
    if len(outputs) == 2:
        return list(outputs)
    U, S, Vh, info = outputs
    return [U[..., : S.shape[-1]], S, Vh[:, : S.shape[-1]], info]


def _schur_product(T: Tensor, V: Tensor, W: Tensor) -> list[Tensor]:
    """V T W^H, without matmul, which may be routed to us or set to lose precision."""
    VT = (V.unsqueeze(-1) * T.unsqueeze(1)).sum(2)
    return [(VT.unsqueeze(2) * W.conj().unsqueeze(1)).sum(-1)]


# Of the kernels whose outputs depend on the method or on rounding, what does not.
_DETERMINED: dict[str, Callable[..., list[Tensor]]] = {"svd": _thin_svd, "complex_schur": _schur_product}


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if expected.dtype == torch.int32 or not expected.numel():
        return bool((actual == expected).all())
    is_finite = expected.isfinite()
    allowed = _TOLERANCE * expected[is_finite].abs().max() if is_finite.any() else 0
    return bool(torch.where(is_finite, (actual - expected).abs() <= allowed, ~actual.isfinite()).all())


def agrees(recipe: Recipe, trial: Trial) -> bool:
    kernel, count = Kernel(recipe.kernel), _BATCHES[recipe.scheme]
    with private.disable_torch_function(), private.disable_dispatch_modes():
        specs = kernel.input_specs(recipe.flags, recipe.dtype, recipe.m, recipe.n, recipe.k)
        inputs = [_operand(place, count, list(shape), dtype) for place, (shape, dtype) in enumerate(specs)]
        op, request = native.cpu.kernels[recipe.kernel]
        expected = [y for y in op(request | recipe.flags | INSIST, *inputs) if y is not None]
        actual = [torch.full_like(y, -1 if y.dtype == torch.int32 else math.nan) for y in expected]
        given = iter(actual)
        outputs = [next(given) if exists else None for exists in kernel.has_outputs(recipe.flags)]
        trial(count, [*inputs, *outputs, next(given, None)])
        determined = _DETERMINED.get(recipe.kernel, lambda *outputs: outputs)
        return all(map(_is_close, determined(*actual), determined(*expected)))
