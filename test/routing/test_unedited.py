"""Unedited code gets torch's types, strides, `info`, errors and gradients, from every route in the table.

The calls are made from each route's schema, so a new route is compared without an edit here.
"""

import contextlib
import functools
import itertools
import math

import pytest
import torch
from ops.harness import note
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_linalg_ext
from routing import enabled
from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext._routing.table import ROUTES, out_form

pytestmark = pytest.mark.filterwarnings(r"ignore:torch\.\w+ is deprecated", "ignore:.*tie")

BATCH, N = 5, 3
# Other values than the default, or those of an argument that has none. A bool takes both.
OPTIONS = {
    "UPLO": ["U"],
    "mode": ["complete", "r"],
    "n": [-2, -1, 3],
    "ord": {"number": [2, -2], "str": ["nuc"]},
    "p": {"number": [2, 1], "str": ["nuc"]},
    "rcond": [1e-3],
    "tol": [1e-3],
    "atol": [1e-3],
    "beta": [0.3],
    "alpha": [-3],
}
DRIVERS = {"linalg_lstsq": ["gels", "gelsd"]}
NO_GRADIENT = [{"mode": "r"}, {"p": 1}, {"compute_uv": False}]  # in torch


def function_of(route):
    return getattr(torch if route.base == route.short_name else torch.linalg, route.short_name)


def choices(route, argument):
    kind = str(argument.type).removeprefix("Optional[").removesuffix("]")
    found = DRIVERS.get(route.base, []) if argument.name == "driver" else OPTIONS.get(argument.name, [])
    if kind == "bool":
        return [] if argument.name == "pivot" else [False, True]
    if kind == "Tensor":
        return [torch.tensor(x) for x in found]
    return found[kind] if isinstance(found, dict) else found


def is_matrix(argument):
    return str(argument.type) == "Tensor" and argument.name not in OPTIONS


def variants(route, differentiable=False):
    """The options of a plain call, and then with each changed in turn."""
    values = {x: choices(route, x) for x in route.arguments if not is_matrix(x)}
    plain = {
        x.name: found[0] for x, found in values.items() if not x.has_default_value() or x.name in ("ord", "p")
    }
    changes = [
        {x.name: value} for x, found in values.items() for value in found if value is not x.default_value
    ]
    plain |= {"dim": (-2, -1)} if route.short_name == "norm" else {}
    changes = [x for x in changes if x.items() - plain.items() and not (differentiable and x in NO_GRADIENT)]
    return [plain, *(plain | change for change in changes)]


def operands(route, dtype, flaw):
    """Neither Hermitian nor triangular, so what an op does with the other triangle shows. But torch's
    gradient of a Hermitian `pinv` is then wrong, and ours is not."""
    generator, tensors = torch.Generator().manual_seed(0), []
    for argument in filter(is_matrix, route.arguments):
        A = torch.randn(BATCH, N, N, dtype=dtype, generator=generator) / 4
        A = A + A.mH if route.short_name == "pinv" else A
        A.diagonal(0, -2, -1).copy_(torch.arange(N) + 2)
        if flaw == "singular":
            A[1, 1], A[1, :, 1] = 0, 0
        elif flaw and argument.name not in ("B", "b"):
            A[1, 1, 1] = flaw
        is_pivots = argument.name == "pivots"
        tensors.append(torch.tensor([2, 3, 3], dtype=torch.int32).repeat(BATCH, 1) if is_pivots else A)
    return tensors


def flatten(result):
    return [torch.as_tensor(y) for y in (result if isinstance(result, tuple) else (result,))]


def strides(y):
    return [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1 and y.numel()]


def readings(route, result):
    """The outputs without our signs and order."""
    outputs = flatten(result)
    if route.short_name in ("eig", "eigvals"):
        return [(y * y.conj()).real.flatten(1).sort().values for y in outputs]
    return [(y * y.conj()).real for y in outputs] if route.short_name in ("eigh", "svd") else outputs


def outcome(route, call, tensors, differentiate):
    """What must be equal, and what must be close."""
    tensors = [x.clone().requires_grad_(differentiate and x.dtype != torch.int32) for x in tensors]
    try:
        results = call(*tensors)
    except RuntimeError as error:
        return (type(error), str(error).partition("\n")[0].removeprefix("linalg.")), []
    # The types of results in `out` are private twins of the usual ones.
    kinds = [type(result).__name__.removesuffix("_out") for result in results]
    layouts = [(y.dtype, y.shape, strides(y)) for result in results for y in flatten(result)]
    values = [y for result in results for y in readings(route, result)]
    if smooth := [y for y in values if y.requires_grad]:
        weights = [torch.arange(y.numel()).view(y.shape).cos().to(y.dtype) for y in smooth]
        gradients = torch.autograd.grad(smooth, [x for x in tensors if x.requires_grad], weights)
        values += [g.masked_fill(~g.isfinite().all((-2, -1), keepdim=True), math.nan) for g in gradients]
        if route.short_name in ("cholesky", "cholesky_ex") and values[-1].is_complex():
            values[-1] = values[-1] + values[-1].mH  # torch adds a skew part, which means nothing
    return (kinds, layouts), [
        y.masked_fill(~y.isfinite(), math.nan) if y.is_floating_point() else y for y in values
    ]


def compare(route, way, calls, flaws, *, wrap=None, differentiate=False, dtype=torch.float64, **tolerances):
    cases = [(call, flaw, operands(route, dtype, flaw)) for call in calls for flaw in flaws]
    expected = [outcome(route, call, tensors, differentiate) for call, _, tensors in cases]
    with way(), plan.forced(insist=True) as ran:
        wrapped = {call: wrap(call) if wrap else call for call in calls}
        actual = [outcome(route, wrapped[call], tensors, differentiate) for call, _, tensors in cases]
    for (call, flaw, _), ours, theirs in zip(cases, actual, expected, strict=True):
        with note(call.args[1:], flaw):
            assert flaw or theirs[1]
            assert ours[0] == theirs[0]
            assert_close(ours[1], theirs[1], equal_nan=True, **tolerances)
    return ran


def call_with(function, options, *tensors):
    return [function(*tensors, **x) for x in options]


def calls_of(route, *, differentiable=False):
    return [functools.partial(call_with, function_of(route), [x]) for x in variants(route, differentiable)]


def flaws_of(route, differentiable=False):
    """At a singular matrix torch's `lstsq` is wrong, as is its gradient of `det`, and others have none."""
    if route.short_name == "eigvals":  # torch's corrupts memory on values that are not finite; ours raises
        return [None, "singular"]
    spared = ["lstsq", *["det", "qr", "svd", "svdvals", "norm", "matrix_norm", "cond"] * differentiable]
    return [None, math.nan, *["singular"] * (route.short_name not in spared), math.inf]


WAYS = [enabled, torch_linalg_ext.override]
over_ways = pytest.mark.parametrize("way", WAYS)


def over(routes):
    return pytest.mark.parametrize("route", routes, ids=lambda route: route.aten.name()[6:])


@over_ways
@over(ROUTES)
def test_eager(route, way):
    assert compare(route, way, calls_of(route), flaws_of(route)) or "close" in route.base
    calls = calls_of(route, differentiable=True)
    compare(route, way, calls, flaws_of(route, True), differentiate=True)
    compare(route, way, calls, [None], differentiate=True, dtype=torch.complex128)


LAYOUTS = [
    lambda x: x,
    lambda x: x.mH.contiguous().mH,
    lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    lambda x: x[0].mH.contiguous().mH,
    lambda x: x[:1].expand_as(x),
]


@over_ways
@over(ROUTES)
def test_strides_for_operands_in_any_layout(route, way):
    def layouts_of(call, given):
        return [(y.shape, strides(y)) for y in flatten(*call(*given))]

    tensors, cases = operands(route, torch.complex128, None), []
    for layouts in itertools.product(LAYOUTS, repeat=len(tensors)):
        given = [layout(x) if x.ndim == 3 else x for layout, x in zip(layouts, tensors, strict=True)]
        for call in calls_of(route):
            with contextlib.suppress(RuntimeError, IndexError):  # torch does not take every combination
                cases.append((call, given, layouts_of(call, given)))
    assert cases
    with way(), plan.forced(insist=True):
        for call, given, expected in cases:
            assert layouts_of(call, given) == expected


@over_ways
@over([route for route in ROUTES if out_form(route) and route.short_name != "matrix_exp"])
def test_out(route, way):
    def call(options, likes, is_empty, *tensors):
        out = tuple(y.new_empty(0 if is_empty else y.shape) for y in likes)
        result = function_of(route)(*tensors, **options, out=out if len(out) > 1 else out[0])
        assert all(y is x for y, x in zip(flatten(result), out, strict=True))
        return [result]

    tensors, calls = operands(route, torch.float64, None), []
    for options in variants(route):
        likes = flatten(function_of(route)(*tensors, **options))
        calls += [functools.partial(call, options, likes, is_empty) for is_empty in (False, True)]
    assert compare(route, way, calls, flaws_of(route)[:3])


@pytest.mark.parametrize(
    ("route", "way"),
    [(route, way) for route in ROUTES for way in WAYS if way is not enabled or route.level != "composed"],
    ids=lambda x: getattr(x, "__name__", None) or x.aten.name()[6:],
)
@pytest.mark.costly(5)
def test_compiled(route, way):
    def compiled(call):
        torch.compiler.reset()
        is_whole = route.short_name not in ("allclose", "lstsq")  # torch cannot trace those
        return torch.compile(lambda *tensors: call(*tensors), backend="aot_eager", fullgraph=is_whole)

    call = functools.partial(call_with, function_of(route), variants(route, True))
    # Whether these two raise at a non-finite matrix depends on which routine of LAPACK torch has chosen.
    flaws = [None] if route.short_name in ("cond", "matrix_rank") else flaws_of(route, True)
    flaws = flaws[:3] if route.base == "cholesky_inverse" else flaws  # torch's gradient has 0 * inf
    ran = compare(route, way, [call], flaws, wrap=compiled, differentiate=True)
    assert ran or "close" in route.base


@over_ways
@over(ROUTES)
def test_autocast(route, way):
    with torch.autocast("cpu"):
        compare(route, way, calls_of(route), [None], dtype=torch.float32, rtol=0.02, atol=0.02)


@over_ways
def test_a_missing_sensor_is_ignored(way):
    A, b = torch.tensor([[2, 1], [1, math.inf]]), torch.ones(2)
    with way():
        for solve in (torch.linalg.solve, lambda A, b: torch.vmap(torch.linalg.solve)(A[None], b[None])[0]):
            assert solve(A, b).tolist() == [0.5, 0]


@over_ways
def test_gels_raises_at_a_deficient_matrix(way):
    A = torch.tensor([[1.0, 0], [2, 0], [3, 0]])
    with way(), pytest.raises(torch.linalg.LinAlgError, match="full rank"):
        torch.linalg.lstsq(A, torch.ones(3), driver="gels")


@over_ways
@pytest.mark.parametrize("driver", [None, "gelsd"])
@pytest.mark.parametrize(("m", "n"), [(30, 4), (3, 3), (4, 9), (400, 40)])
def test_lstsq_drops_a_column_of_noise(m, n, driver, way):
    """Such as a constant one after centring. Our own `lstsq` cannot tell it from one in small units."""
    A, B = torch.randn(17, m, n) + 3 * torch.eye(m, n), torch.randn(17, m, 1)
    A[..., min(m, n) - 1 :] = 0
    A = (A + 1e-8 * torch.randn_like(A)).requires_grad_()

    def outputs(driver):
        X, _, rank, _ = torch.linalg.lstsq(A, B, driver=driver)
        return X, rank, torch.autograd.grad(X.sum(), A)[0][..., : min(m, n) - 1]

    expected = outputs("gelsd")
    assert expected[1].eq(min(m, n) - 1).all()
    with way(), plan.forced(insist=True) as ran:
        assert_close(outputs(driver), expected, rtol=1e-4, atol=1e-4)
    assert ran


@over_ways
@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("sides", [1, 2, 4, 16])
def test_lstsq_has_torchs_residuals(sides, count, way):
    A, B = torch.randn(count, 8, 2), torch.randn(count, 8, sides)
    expected = torch.linalg.lstsq(A, B, driver="gelsd").residuals
    with way(), plan.forced(insist=True):
        assert_close(torch.linalg.lstsq(A, B, driver="gelsd").residuals, expected, rtol=1e-4, atol=1e-4)


@over_ways
def test_lstsq_has_torchs_shapes(way):
    A, B = torch.randn(5, 4, 2), torch.randn(5, 4, 1)
    A[1, :, 1] = 0
    with way():
        assert torch.linalg.lstsq(A, B, driver="gelsd").residuals.shape == (0,)
        with pytest.raises(RuntimeError, match=r"input.dim\(\) must be"):
            torch.linalg.lstsq(A[0], B)


@over_ways
def test_a_dispatch_mode_counts_the_products(way):
    A = torch.randn(500, 3, 3)
    with way(), FlopCounterMode(display=False) as counter:
        A @ A, A.matrix_power(2)
    assert counter.get_total_flops() == 2 * 500 * 2 * 27


@over_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize(("m", "n"), [(2, 2), (3, 3), (4, 3), (1, 3), (7, 7), (1, 9)])
def test_small_products_round_each_term(m, n, dtype, way):
    """As torch's do on x86-64, so that the distance of a point from itself is not the root of a negative."""
    X = torch.randn(512, m, n, dtype=dtype)
    re, im = X.real, X.imag if X.is_complex() else torch.zeros_like(X)
    expected = sum(
        re[..., k, None] * re[:, None, :, k] + im[..., k, None] * im[:, None, :, k] for k in range(n)
    )
    with way(), plan.forced(insist=True) as ran:
        for Y in (X.mH, X.mH.contiguous()):
            assert (X @ Y).real.equal(expected)
    assert [x.backend != plan.ATEN for x in ran] == [True] * 2


def test_a_program_cannot_lose_our_cache_tags():
    def tag_when_compiled():
        seen = []
        torch.compiler.reset()
        with torch.compiler.config.patch(cache_key_tag="mine"):

            def backend(graph, _):
                seen.append(torch.compiler.config.cache_key_tag)
                return graph

            torch.compile(lambda A: linalg.inv(torch.linalg.inv(A)), backend=backend)(torch.eye(3))
        return seen[0]

    plain = tag_when_compiled()
    with enabled():
        assert tag_when_compiled() == plain + "+torch_linalg_ext.enable"
    assert plain.startswith("mine+torch_linalg_ext.")


def test_info_may_be_edited_before_the_backward_pass():
    """Torch's `cond` does so, which a checkpoint would notice."""
    A = (torch.randn(64, 3, 3) + 4 * torch.eye(3)).requires_grad_()

    def gradient():
        inverse, info = torch.linalg.inv_ex(A)
        info.clamp_(max=1)
        condition = checkpoint(torch.linalg.cond, A, 1, use_reentrant=False)
        return torch.autograd.grad(inverse.sum() + condition.sum(), A)

    expected = gradient()
    with enabled():
        assert_close(gradient(), expected, rtol=1e-3, atol=1e-3)
