"""Every op of op_db is about as accurate as torch, and gets about as few matrices wrong, on users' data.

That is asked of each output, of the gradient and of a second derivative, in single precision, with torch's
double precision as the truth. test_small_values.py has double precision against mpmath.

A family starts with a few matrices. Among thousands of such tallies some are 1 to 0 by chance, so a family in
doubt gets many more, and is judged on all of them: no failure is dropped. At the small sizes, one that is
still in doubt grows to ten times that. With TORCH_LINALG_EXT_LONG=1 there are more sizes, more families and
far more matrices to start with, and a family that is still in doubt grows at every size.
"""

import contextlib
import functools
import itertools
import math
import os
import re
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import errors, matrices, op_db

pytestmark = pytest.mark.filterwarnings("ignore:.*tie")

LONG = bool(os.environ.get("TORCH_LINALG_EXT_LONG"))
ENTRIES = {op.name: op for op in op_db}
# A rank depends on the precision, so a wider one gives no truth. test_measures.py has it.
NAMES = [name for name, op in ENTRIES.items() if op.traits and not name.endswith(("_ex", "matrix_rank"))]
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


def their_readings(name, A, nudge=None):
    """Cutting up the batch is slow, so it is the last resort."""
    for mode in (contextlib.nullcontext, Unchecked):
        with contextlib.suppress(RuntimeError), mode():
            return readings(
                name, theirs(name), A, lambda function, A, *_: [y.detach() for y in function(A)], nudge
            )
    return readings(name, theirs(name), A, or_nan, nudge)


def is_spectrum(name, y):
    return y.ndim == 2 and ("eig" in name or "svd" in name)


def outputs(name, function, nudge, A):
    """The floating-point outputs, freed of the choice of order and phase."""
    traits = ENTRIES[name].traits
    if traits.matrices != "general":
        A = A.tril() if traits.matrices == "triangular" else (A + A.mH) / 2
    operands = [x if x is A or nudge is None else nudge(x) for x in traits.arguments(A)]
    results = function(*operands, **traits.options)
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


def readings(name, function, A, call, nudge=None):
    evaluate = functools.partial(outputs, name, function, nudge)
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


class Sample(NamedTuple):
    shape: tuple[int, int]
    dtype: torch.dtype
    few: int
    many: int
    step: int  # among the families; 0 takes only the plain one


@functools.lru_cache(maxsize=16)
def drawn(kind, shape, dtype, count, families, seed):
    batch = matrices.from_practice(
        KINDS.get(kind, kind), max(shape), dtype=dtype, count=count, families=families, seed=seed
    )
    A = batch.matrices[:, : shape[0], : shape[1]]
    if kind == "triangular":
        A = torch.linalg.cholesky(A.to(torch.complex128 if dtype.is_complex else torch.float64)).to(dtype)
    return A.contiguous(), batch.families


def roundings(x, ulps, seed):
    """A random change of each entry by some ulps of single precision."""
    noise = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(seed))
    return noise * ulps * torch.finfo(torch.float32).eps * x.detach().abs(), noise


def nudged_readings(name, A, ulps, seed):
    """Operands that are computed from A have a rounding of their own, which can swallow a shift."""

    def nudged(x):
        is_inexact = isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
        return x + roundings(x, ulps / 4, seed)[0] if is_inexact else x

    change, noise = roundings(A, ulps, seed)
    floor = math.copysign(1e-16, ulps) * A.abs().amax((-2, -1), keepdim=True)
    return their_readings(name, A + change + noise * floor, nudged)


@functools.lru_cache(maxsize=16)
def reference(name, shape, dtype, count, families, seed):
    """The truth, and torch's errors. But for spectra, the truth is NaN where a few roundings of the entries
    change it by the tolerance, as at a tie: there it is luck to be right. One random nudge can miss that, so
    a family in doubt gets two in the long form. Nor is there a truth for the derivatives of values whose
    order rests on less than their last place, or of outputs that overflow."""
    A, _ = drawn(ENTRIES[name].traits.matrices, shape, dtype, count, families, seed)
    wide = A.to(torch.complex128 if A.is_complex() else torch.float64)
    truth, limits = their_readings(name, wide), torch.finfo(dtype)
    nudged = [
        nudged_readings(name, wide, ulps, k) for k in range(2 if seed and LONG else 1) for ulps in (2, -2)
    ]
    unknown = (truth["output 0"].abs() > limits.max).reshape(len(A), -1).any(-1)
    if is_spectrum(name, values := truth["output 0"]):
        unknown |= (values.diff().abs() < limits.eps / 2 * values[:, 1:].abs()).any(-1)
    for key, y in truth.items():
        moved = torch.stack([errors.relative_errors(found[key], y) for found in nudged]).amax(0)
        if not is_spectrum(name, y):
            chosen = (moved > errors.TOLERANCE) | (unknown & (not key.startswith("output")))
            truth[key] = y.clone().index_fill(0, chosen.nonzero().flatten(), math.nan)
    return truth, errors_of(name, their_readings(name, A), truth)


def measured(name, function, device, *arguments):
    """For each reading, the matrices' families, our errors and torch's."""
    A, families = drawn(ENTRIES[name].traits.matrices, *arguments)
    truth, their_errors = reference(name, *arguments)
    our_errors = errors_of(name, readings(name, function, A.to(device), or_nan), truth)
    return {key: (families, our_errors[key], their_errors[key]) for key in truth}


def tallies(parts):
    """By family and reading, over the parts that `measured` gave."""
    found = {}
    for key in parts[0]:
        families, our_errors, their_errors = zip(*(part[key] for part in parts), strict=True)
        every = errors.tally(sum(families, ()), torch.cat(our_errors), torch.cat(their_errors))
        found |= {(family, key): tally for family, tally in every.items()}
    return found


def failing(found, family, dtype):
    """A family with no known truth counts for neither side."""
    return {
        key: tally
        for (name, key), tally in found.items()
        if name == family and tally.total and not tally.is_as_accurate(dtype)
    }


def is_scarce(found, family, dtype):
    return any(tally.total < 1000 for tally in failing(found, family, dtype).values())


def plain_family(name):
    """Every sample has it. It is well conditioned, so that torch leaves no room for an error."""
    return "near_identity" if ENTRIES[name].traits.matrices == "general" else "whitened"


def failures(name, function, sample, device="cpu"):
    shape, dtype, few, many, step = sample
    kind, plain = ENTRIES[name].traits.matrices, plain_family(name)
    others = [family for family in matrices.PRACTICAL_FAMILIES[KINDS.get(kind, kind)] if family != plain]
    families = (plain, *(others if step == 1 else others[2::step] if step else ()))
    measure = functools.partial(measured, name, function, device, shape, dtype)
    first = measure(few, families, 0)
    assert first
    found = tallies([first])
    for key in first:
        tally = found[plain, key]
        assert 2 * (tally.total - min(tally.ours, tally.theirs)) >= few, f"{sample}, {key}: undecided {tally}"
    for family in families:
        if failing(found, family, dtype):
            parts = [first, measure(many, (family,), 1)]
            if (LONG or max(shape) <= 12) and many > few and failing(tallies(parts), family, dtype):
                parts += [measure(many, (family,), seed) for seed in range(2, 10 if max(shape) < 128 else 4)]
            # The 99th percentile of a hundred is chance, and in some families few matrices are decided.
            while LONG and max(shape) <= 12 and len(parts) < 100 and is_scarce(tallies(parts), family, dtype):
                parts += [measure(many, (family,), seed) for seed in range(len(parts), len(parts) + 10)]
            for key, tally in failing(tallies(parts), family, dtype).items():
                yield f"{shape} {dtype} {family}, {key}: {tally}"


def check(name, samples, device="cpu", paths=(contextlib.nullcontext,)):
    """The paths take a sample in turn, and so share its truth."""
    entry, found = ENTRIES[name], []
    taken = [x for x in samples if x.dtype in entry.dtypes and entry.traits.takes(*x.shape)]
    for sample, path in itertools.product(taken, paths):
        with path():
            found += [f"{x} ({path.__name__})" for x in failures(name, ours(name), sample, device)]
    assert taken and not found, "\n".join(found)


FLOAT, COMPLEX = torch.float32, torch.complex64


def samples_of(shapes, dtype, many, *, quick=None, long):
    """`quick` and `long` are the `few` and the `step` of the two forms."""
    if (chosen := long if LONG else quick) is None:
        return []
    return [Sample(x if isinstance(x, tuple) else (x, x), dtype, chosen[0], many, chosen[1]) for x in shapes]


# On both sides of the crossovers between methods, and between unrolled and looped code.
OWN = [
    *samples_of([3], FLOAT, 300, quick=(2, 1), long=(200, 1)),
    *samples_of([5, 6, 9], FLOAT, 300, quick=(1, 2), long=(100, 1)),
    *samples_of([4], COMPLEX, 300, quick=(1, 1), long=(100, 1)),
    *samples_of([7], COMPLEX, 300, quick=(1, 3), long=(50, 1)),
    *samples_of([(12, 3), (6, 10)], FLOAT, 300, quick=(2, 1), long=(200, 1)),
    *samples_of([32], FLOAT, 32, quick=(1, 8), long=(8, 1)),
]
EMULATED = [
    *samples_of([3], FLOAT, 300, quick=(1, 1), long=(20, 1)),
    *samples_of([4], COMPLEX, 300, quick=(1, 3), long=(10, 1)),
    *samples_of([6], FLOAT, 300, quick=(1, 3), long=(10, 1)),
]
LARGER = [
    *samples_of([33], FLOAT, 50, quick=(1, 6), long=(8, 1)),
    *samples_of([33], COMPLEX, 50, quick=(1, 30), long=(2, 1)),
    *samples_of([48], FLOAT, 24, long=(4, 1)),
]
LARGEST = samples_of([128], FLOAT, 16, quick=(1, 30), long=(1, 1))
BEYOND = samples_of([256], FLOAT, 2, long=(1, 8))
# One matrix of 128x128 takes these about a second, and any other op a tenth.
COSTLY = re.compile("_are|sylvester|lyapunov|spectral|matrix_(exp|log|powh|sqrt$)")


def kernels():
    return plan.forced(insist=True)


def aten():
    return plan.forced(plan.ATEN)


@pytest.mark.parametrize("name", NAMES)
def test_the_sizes_that_we_own(name, backend):
    check(name, EMULATED if backend.emulated else OWN, backend.device)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.costly(12)
def test_larger_sizes_on_our_kernels_and_on_aten(name, device):
    samples = LARGER + LARGEST * (LONG or not COSTLY.search(name))
    check(name, samples, device, (kernels, aten) if device == "cpu" else (aten,))


@pytest.mark.skipif(not LONG, reason="needs TORCH_LINALG_EXT_LONG=1")
@pytest.mark.parametrize("name", NAMES if LONG else NAMES[:1])
def test_a_size_beyond_our_kernels(name, device):
    check(name, BEYOND, device)


@pytest.mark.parametrize(("family", "count"), [("laplacian", 10), ("covariance_blocks", 100)])
def test_values_that_are_small_beside_the_largest_are_no_tie(family, count):
    found = measured("linalg.eigh", ours("linalg.eigh"), "cpu", (48, 48), FLOAT, count, (family,), 1)
    assert all(tally.total > count / 2 for tally in tallies([found]).values())
    assert not failing(tallies([found]), family, FLOAT)


SLIGHTLY = 1000 * torch.finfo(FLOAT).eps
MUTATIONS = {
    "zero": lambda y: y * 0,
    "values": lambda y: y * (1 + SLIGHTLY),
    "derivatives": lambda y: y + SLIGHTLY * (y - y.detach()),
}


def is_caught(name, mutation, sample):
    def mutant(*args, **kwargs):
        results = ours(name)(*args, **kwargs)
        results = [results] if isinstance(results, torch.Tensor) else results
        return [MUTATIONS[mutation](y) for y in results if y.is_floating_point() or y.is_complex()]

    return plain_family(name) in next(failures(name, mutant, sample), "")


@pytest.mark.parametrize("name", NAMES)
def test_a_mutant_is_caught(name):
    mutations = [x for x in MUTATIONS if x != "derivatives" or ENTRIES[name].supports_autograd]
    assert [x for x in mutations if is_caught(name, x, Sample((3, 3), FLOAT, 4, 4, 0))] == mutations


def test_a_mutant_is_still_caught_when_its_family_has_grown():
    assert all(is_caught("linalg.inv", x, Sample((3, 3), FLOAT, 4, 100, 0)) for x in MUTATIONS)


@pytest.mark.parametrize("name", ["eigh", "svd", "eig", "pinv", "inv"])
def test_a_mutant_is_caught_in_the_sparsest_sample(name):
    assert all(is_caught(f"linalg.{name}", x, Sample((128, 128), FLOAT, 1, 1, 0)) for x in ("zero", "values"))
