"""Nestings of the torch.func transforms, with vmap's per-example fallback turned off."""

from itertools import product

import pytest
import torch
from torch._C import _functorch
from torch.func import hessian, jacfwd, jacrev, jvp, vjp, vmap

from .harness import (
    DIFFERENTIABLE,
    DISTINCT,
    DISTINCT_DIFFERENTIABLE,
    DOUBLE,
    assert_agree,
    bind,
    bind_smooth,
    central_difference,
    detached,
    first_sample,
    function,
    gradients,
    inexact,
    note,
    over,
    random_like,
    raw,
    samples,
    tensors_of,
)

pytestmark = pytest.mark.costly(10)

# The order of the small samples, so that a rule that mistakes the batch for a matrix dimension still finds
# shapes that fit, and gives a wrong answer.
BATCH = 3

# A formula that is right for complex numbers is right for real ones; gradgradcheck tries both all the same.
over_second_order = over(DISTINCT_DIFFERENTIABLE, (torch.complex128, torch.float64), first_only=True)


@pytest.fixture(autouse=True)
def no_vmap_fallback():
    enabled = _functorch._is_vmap_fallback_enabled()
    _functorch._set_vmap_fallback_enabled(False)
    yield
    _functorch._set_vmap_fallback_enabled(enabled)


def variants(op, device, dtype, **options):
    """For each sample, BATCH versions of it that differ in their values."""
    return zip(*(samples(op, device, dtype, seed=seed, **options) for seed in range(BATCH)), strict=True)


def every_mix(count):
    return [mix for mix in product((False, True), repeat=count) if any(mix)]


def check_vmap(f, examples, mix, dim=0):
    """Compare vmap with a loop. `examples` holds BATCH argument lists; `mix` says which arguments vary."""
    columns = list(zip(zip(*examples, strict=True), mix, strict=True))
    stacked = [torch.stack(column, dim) if batched else column[0] for column, batched in columns]
    actual = vmap(f, tuple(dim if batched else None for batched in mix))(*stacked)
    looped = [f(*(column[i if batched else 0] for column, batched in columns)) for i in range(BATCH)]
    assert_agree(actual, [torch.stack(outputs) for outputs in zip(*looped, strict=True)])


@over(DISTINCT, DOUBLE)
def test_vmap(op, device, dtype):
    for versions in variants(op, device, dtype):
        sample = versions[0]
        examples = [tensors_of(version) for version in versions]
        # The cotangents of eig_backward are free of phase only beside their own V.
        coupled = op.name == "linalg.eig_backward" and sample.kwargs.get("check_phase", True)
        mixes = [(True,) * len(examples[0])] if coupled else every_mix(len(examples[0]))
        for mix, (fn, dim) in product(mixes, [(raw(op, sample), 0), (function(op, sample), -1)]):
            with note(sample.name, "batched:", mix, "along", dim):
                check_vmap(bind(fn, sample)[0], examples, mix, dim)


@over(dtypes=DOUBLE, first_only=True)
def test_nested_vmap(op, device, dtype):
    """The outer level batches the first operand and the inner one the last."""
    for versions in variants(op, device, dtype, small=True):
        sample = versions[0]
        f, inputs = bind(raw(op, sample), sample)
        firsts, lasts = (torch.stack([tensors_of(version)[i] for version in versions]) for i in (0, -1))

        def g(first, last, f=f, inputs=inputs):
            return f(first, *inputs[1:-1], last) if len(inputs) > 1 else f(first + last / 64)

        with note(sample.name):
            check_vmap(
                lambda first, g=g, lasts=lasts: vmap(g, (None, 0))(first, lasts), firsts[:, None], [True]
            )


def pulled_back(f, count):
    """(inputs..., cotangents...) -> gradients, for a function of `count` inputs."""
    return lambda *args: vjp(f, *args[:count])[1](args[count:])


def pushed_forward(f, count):
    """(inputs..., tangents...) -> tangents of the outputs, for a function of `count` inputs."""
    return lambda *args: jvp(f, args[:count], args[count:])[1]


def extended(examples, like):
    """Append to each argument list random tensors shaped as `like`."""
    return [(*example, *random_like(like, seed=len(example) + i)) for i, example in enumerate(examples)]


def smooth_variants(op, device, dtype):
    for versions in variants(op, device, dtype, requires_grad=True, small=True):
        f, _ = bind_smooth(op, raw(op, versions[0]), versions[0])
        yield versions[0].name, f, [detached(bind_smooth(op, op, version)[1]) for version in versions]


def first_order_mixes(inputs, directions):
    """The directions alone, as in a Jacobian; each input alone; and everything."""
    alone = [tuple(i == j for j in range(inputs)) + (False,) * directions for i in range(inputs)]
    return [(False,) * inputs + (True,) * directions, *alone, (True,) * (inputs + directions)]


@over(DISTINCT_DIFFERENTIABLE, DOUBLE)
def test_vmap_of_vjp(op, device, dtype):
    for name, f, examples in smooth_variants(op, device, dtype):
        count, outputs = len(examples[0]), f(*examples[0])
        for mix in first_order_mixes(count, len(outputs)):
            with note(name, "batched:", mix):
                check_vmap(pulled_back(f, count), extended(examples, outputs), mix)


@over_second_order
def test_vmap_of_jvp(op, device, dtype):
    for name, f, examples in smooth_variants(op, device, dtype):
        count = len(examples[0])
        for mix in first_order_mixes(count, count):
            with note(name, "batched:", mix):
                check_vmap(pushed_forward(f, count), extended(examples, examples[0]), mix)


@over_second_order
def test_vjp_and_jvp_of_vmap(op, device, dtype):
    for name, f, examples in smooth_variants(op, device, dtype):

        def looped(*args, f=f):
            return tuple(map(torch.stack, zip(*map(f, *args), strict=True)))

        with note(name):
            inputs = tuple(map(torch.stack, zip(*examples, strict=True)))
            leaves = [x.clone().requires_grad_() for x in inputs]
            outputs, pull_back = vjp(vmap(f), *inputs)
            assert_agree(pull_back(random_like(outputs)), gradients(looped(*leaves), leaves))
            tangents = random_like(inputs)
            expected = central_difference(looped, inputs, tangents)
            assert_agree(jvp(vmap(f), inputs, tangents)[1], expected, rtol=1e-6, atol=1e-6)


@over_second_order
@pytest.mark.parametrize("outer", [pulled_back, pushed_forward], ids=["vjp", "jvp"])
def test_vmap_of_derivative_of_vjp(op, device, dtype, outer):
    for name, f, examples in smooth_variants(op, device, dtype):
        inputs = examples[0]
        examples = extended(examples, f(*inputs))
        g = outer(pulled_back(f, len(inputs)), len(examples[0]))
        examples = extended(examples, inputs if outer is pulled_back else examples[0])
        with note(name):
            check_vmap(g, examples, [True] * len(examples[0]))


@over(DISTINCT_DIFFERENTIABLE, DOUBLE)
def test_jvp_of_jvp(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        f, inputs = bind_smooth(op, raw(op, sample), sample)
        inputs = detached(inputs)
        inner, outer = random_like(inputs, seed=1), random_like(inputs, seed=2)

        def derivative(*args, f=f, inner=inner):
            return jvp(f, args, inner)[1]

        with note(sample.name):
            expected = central_difference(derivative, inputs, outer, step=1e-5)
            assert_agree(jvp(derivative, inputs, outer)[1], expected, rtol=1e-4, atol=1e-4)


def on_real_coordinates(fn, sample):
    """The op from one real vector to another, with no wrapper between: phases and both triangles count."""
    f, inputs = bind(fn, sample, lambda x: x.requires_grad)

    def flatten(tensors):
        # The clone resolves a lazy conjugate, whose imaginary part is a view that vmap has no rule for.
        parts = [torch.stack([x.real, x.clone().imag], -1) if x.is_complex() else x for x in tensors]
        return torch.cat([part.reshape(-1) for part in parts])

    def g(vector):
        chunks = vector.split([x.numel() * (1 + x.is_complex()) for x in inputs])
        tensors = [
            (chunk[::2] + 1j * chunk[1::2] if x.is_complex() else chunk).reshape(x.shape)
            for chunk, x in zip(chunks, inputs, strict=True)
        ]
        return flatten(inexact(f(*tensors)))

    return g, flatten(detached(inputs))


@over(DIFFERENTIABLE, DOUBLE)
def test_jacfwd_equals_jacrev(op, device, dtype):
    for sample in samples(op, device, dtype, requires_grad=True, small=True):
        with note(sample.name):
            f, x = on_real_coordinates(op, sample)
            assert_agree([jacfwd(f)(x)], [jacrev(f)(x)])


@over(DISTINCT_DIFFERENTIABLE, DOUBLE, first_only=True)
def test_hessian(op, device, dtype):
    sample = first_sample(op, device, dtype, requires_grad=True)
    f, x = on_real_coordinates(raw(op, sample), sample)
    (weights,) = random_like([f(x)])

    def loss(x):
        return (weights * f(x).sin()).sum()

    expected = hessian(loss)(x)
    assert_agree([expected.mT, jacrev(jacrev(loss))(x), jacrev(jacfwd(loss))(x)], [expected] * 3)
