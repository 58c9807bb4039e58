"""Every op of op_db gets about as few matrices wrong as torch does, on data as users have it.

That is asked of each output, of the gradient and of a second derivative, in single precision, with torch's
double precision as the truth. test_small_values.py has double precision against mpmath.

A small sample screens every family, and a large one decides for those that it puts in doubt. With
TORCH_LINALG_EXT_LONG=1 the large sample screens every family at every size, and ten times as many decide:
among thousands of tallies, some of 32 matrices are 1 to 0 by chance.
"""

import contextlib
import functools
import math
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import errors, matrices, op_db

pytestmark = pytest.mark.filterwarnings("ignore:.*tie")

LONG = bool(os.environ.get("TORCH_LINALG_EXT_LONG"))
ENTRIES = {op.name: op for op in op_db}
NAMES = [name for name, op in ENTRIES.items() if op.traits and not name.endswith("_ex")]
KINDS = {"definite": "positive_definite", "triangular": "positive_definite"}

# torch's default driver stops at the first small column, in double precision too, so it gives no truth.
PEERS = {"linalg.lstsq": lambda A, B: torch.linalg.lstsq(A, B, driver="gelsd")[:1]}


def ours(name):
    """The `_ex` form if there is one, so that a batch is not cut up for its singular matrices."""
    return ENTRIES.get(f"{name}_ex", ENTRIES[name]).op


def theirs(name):
    short = name.removeprefix("linalg.")
    return (
        PEERS.get(name)
        or ENTRIES[name].traits.in_torch
        or getattr(torch.linalg, f"{short}_ex", getattr(torch.linalg, short, None))
    )


class Unchecked(TorchDispatchMode):
    """Keeps torch from raising for a whole batch at one singular matrix. Any mode also switches off eig's
    check that a loss does not depend on a phase, which rounding trips."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return None if func is torch.ops.aten._linalg_check_errors.default else func(*args, **(kwargs or {}))


def their_readings(name, A):
    """Cutting up the batch is slow, so it is the last resort."""
    for mode in (contextlib.nullcontext, Unchecked):
        with contextlib.suppress(RuntimeError), mode():
            return readings(name, theirs(name), A, lambda function, A, *_: [y.detach() for y in function(A)])
    return readings(name, theirs(name), A, or_nan)


def is_spectrum(name, y):
    return y.ndim == 2 and ("eig" in name or "svd" in name)


def outputs(name, function, A):
    """The floating-point outputs, freed of the choice of order and phase."""
    traits = ENTRIES[name].traits
    if traits.matrices != "general":
        A = A.tril() if traits.matrices == "triangular" else (A + A.mH) / 2
    results = function(*traits.arguments(A), **traits.options)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    for index, dim in traits.phase_free:
        results[index] = results[index] * results[index].sum(dim, keepdim=True).conj()
    results = [y for y in results if (y.is_floating_point() or y.is_complex()) and y.numel() > 0]
    if results and is_spectrum(name, results[0]) and results[0].is_complex():
        order = (results[0].real + 0.37 * results[0].imag).argsort()
        results = [y.gather(-1, order.view(len(y), *[1] * (y.ndim - 2), -1).expand(y.shape)) for y in results]
    return results


def or_nan(function, A, shapes=None):
    """function(A), with NaN for the matrices on which it raises. `shapes` are one matrix's outputs."""
    try:
        return [y.detach().cpu() for y in function(A)]
    except RuntimeError as error:
        if not isinstance(error, torch.linalg.LinAlgError) and "ill-defined" not in str(error):
            raise
    if shapes is None:
        easy = torch.eye(*A.shape[1:]).to(A) * torch.arange(1, A.shape[-1] + 1).to(A)
        shapes = [y.detach().cpu() for y in function(easy[None])]
    if len(A) == 1:
        return [y * math.nan for y in shapes]
    halves = [or_nan(function, half, shapes) for half in A.chunk(2)]
    return [torch.cat(parts) for parts in zip(*halves, strict=True)]


def readings(name, function, A, call):
    evaluate = functools.partial(outputs, name, function)
    found = {f"output {k}": y for k, y in enumerate(call(evaluate, A))}
    if found and ENTRIES[name].supports_autograd:
        found["gradient"], found["second derivative"] = call(
            lambda A: errors.derivatives(evaluate, A), A, [A[:1].cpu()] * 2
        )
    return found


def errors_of(name, found, truth):
    return {
        key: (errors.value_errors if is_spectrum(name, y) else errors.relative_errors)(y, truth[key])
        for key, y in found.items()
    }


@functools.cache
def sample(kind, shape, dtype, count, families):
    batch = matrices.from_practice(
        KINDS.get(kind, kind), max(shape), dtype=dtype, count=count, families=families
    )
    A = batch.matrices[:, : shape[0], : shape[1]]
    if kind == "triangular":
        A = torch.linalg.cholesky(A.to(torch.complex128 if dtype.is_complex else torch.float64)).to(dtype)
    return A.contiguous(), batch.families


@functools.lru_cache(maxsize=64)
def reference(name, *arguments):
    """The truth, and torch's errors. But for spectra, the truth is NaN where a few roundings of the entries
    change it by the tolerance, as at a tie: there it is luck to be right."""
    A, _ = sample(ENTRIES[name].traits.matrices, *arguments)
    wide = A.to(torch.complex128 if A.is_complex() else torch.float64)
    noise = torch.randn(A.shape, dtype=wide.dtype, generator=torch.Generator().manual_seed(0))
    nudge = noise * (
        2 * torch.finfo(A.dtype).eps * wide.abs() + 1e-16 * wide.abs().amax((-2, -1), keepdim=True)
    )
    truth, *nudged = (their_readings(name, x) for x in (wide, wide + nudge, wide - nudge))
    for key, y in truth.items():
        moved = torch.maximum(*(errors.relative_errors(found[key], y) for found in nudged))
        if not is_spectrum(name, y):
            truth[key] = y.clone().index_fill(0, (moved > errors.TOLERANCE).nonzero().flatten(), math.nan)
    return truth, errors_of(name, their_readings(name, A), truth)


def doubts(name, device, *arguments):
    """The tallies that fail, by family and reading."""
    A, families = sample(ENTRIES[name].traits.matrices, *arguments)
    truth, their_errors = reference(name, *arguments)
    our_errors = errors_of(name, readings(name, ours(name), A.to(device), or_nan), truth)
    assert any(y.isfinite().any() for y in truth.values()) or not truth or len(set(families)) < 4
    return {
        (family, key): tally
        for key in truth
        for family, tally in errors.tally(families, our_errors[key], their_errors[key]).items()
        if not tally.passed
    }


def check(name, samples, device="cpu"):
    """A sample is (shape, dtype, the count that screens, the count that decides, the step among families)."""
    entry, failures = ENTRIES[name], []
    every = matrices.PRACTICAL_FAMILIES[KINDS.get(entry.traits.matrices, entry.traits.matrices)]
    for shape, dtype, few, many, step in samples:
        if dtype not in entry.dtypes or not entry.traits.takes(*shape):
            continue
        failing = functools.partial(doubts, name, device, shape, dtype)
        if LONG:
            doubtful, many = [family for family in every if failing(many, (family,))], 10 * many
        else:
            doubtful = sorted({family for family, _ in failing(few, every[2::step] if step > 1 else every)})
        for family in doubtful:
            for (_, key), tally in failing(many, (family,)).items():
                failures.append(f"{shape} {dtype} {family}, {key}: {tally}")
    assert not failures, "\n".join(failures)


FLOAT, COMPLEX = torch.float32, torch.complex64


@pytest.mark.parametrize("name", NAMES)
def test_the_sizes_that_we_own(name, backend):
    """On both sides of the crossovers between methods, and between unrolled and looped code."""
    if backend.emulated:
        samples = [((n, n), dtype, 1, 100, 1) for n, dtype in [(3, FLOAT), (4, COMPLEX), (6, FLOAT)]]
    else:
        samples = [((n, n), FLOAT, 6, 300, 1) for n in (3, 5, 6, 9)]
        samples += [((n, n), COMPLEX, 3, 300, 1) for n in (4, 7)]
        samples += [((12, 3), FLOAT, 3, 300, 1), ((6, 10), FLOAT, 3, 300, 1), ((32, 32), FLOAT, 1, 32, 4)]
    check(name, samples, backend.device)


@pytest.mark.parametrize("name", NAMES)
def test_our_kernels_at_larger_sizes(name):
    with plan.forced(insist=True):
        check(name, [((48, 48), FLOAT, 1, 48, 4), *[((128, 128), FLOAT, 1, 16, 30)]])


@pytest.mark.parametrize("name", NAMES)
def test_the_shapes_that_go_to_aten(name, device):
    with plan.forced(plan.ATEN):
        samples = [
            ((33, 33), FLOAT, 1, 100, 2),
            ((33, 33), COMPLEX, 1, 100, 6),
            ((128, 128), FLOAT, 1, 16, 30),
        ]
        check(name, samples + [((256, 256), FLOAT, 1, 4, 30)] * LONG, device)
