"""Seeded random programs. A step takes the values so far and a source of choices, and returns a new value."""

import math
import random

import torch

from torch_linalg_ext import linalg, scan, while_loop

FLOATS, INTEGERS = (torch.float32, torch.float64), (torch.int64, torch.int32, torch.int8, torch.uint8)
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    0.1,
    3.0,
    1e8,
    -1e8,
    2.0**24 + 2,
    1e-30,
    1e30,
    math.inf,
    -math.inf,
    math.nan,
]


def number(choices):
    return choices.choice([0, 1, -1, 2, 7, 0.0, -0.0, 1.0, 0.1, -2.5, 0.25, 1e10])


def numeric(x):
    return x.long() if x.dtype == torch.bool else x


def floating(x):
    return x if x.is_floating_point() else x.float()


def index(x, size):
    return (x.nan_to_num(0, 1, 2).clamp(-99, 99) if x.is_floating_point() else x).long() % size


def edited(x, y, choices):
    z = numeric(x).clone()
    view = choices.choice([lambda: z[::2], lambda: z[1:], lambda: z[:1], lambda: z])()
    view.copy_(y[: len(view)] > 0) if choices.random() < 0.3 else view.mul_(3).add_(y[: len(view)] != 0)
    return z


def masked(x, y, choices):
    z = x.clone()
    z[y > 0] = 1
    return z


def running(x, y, choices):
    def combine(carry, pair):
        return torch.where(pair[1] > 0, carry + pair[0], carry * pair[0]), carry

    x = numeric(x)
    return scan(combine, x[0], (x, y), reverse=choices.random() < 0.5)[1]


def repeated(x, y, choices):
    return while_loop(
        lambda k, z: k > 0, lambda k, z: (k - 1, z.roll(1) - z * 2), (index(y[0], 4), floating(x))
    )[1]


# Every value is a vector of the same length. Torch's results for these are the same on any machine.
EXACT = [
    lambda x, y, c: x + y,
    lambda x, y, c: numeric(x) - numeric(y),
    lambda x, y, c: x * y,
    lambda x, y, c: x / y,
    lambda x, y, c: numeric(x) * numeric(y) - numeric(y) * numeric(x),
    lambda x, y, c: x * x + y,
    lambda x, y, c: x + number(c),
    lambda x, y, c: number(c) - numeric(x),
    lambda x, y, c: numeric(x) - number(c),
    lambda x, y, c: x * number(c),
    lambda x, y, c: x + torch.zeros_like(y) + y,
    lambda x, y, c: -numeric(x),
    lambda x, y, c: numeric(x).abs(),
    lambda x, y, c: getattr(
        floating(x), c.choice(["floor", "ceil", "trunc", "round", "reciprocal", "square"])
    )(),
    lambda x, y, c: floating(x).copysign(floating(y).nan_to_num()),
    lambda x, y, c: getattr(x, c.choice(["lt", "le", "eq", "ne", "gt", "logical_and", "logical_xor"]))(y),
    lambda x, y, c: ~(x > 1) | x.isnan(),
    lambda x, y, c: torch.where(x > y, x, y),
    lambda x, y, c: x.maximum(y) + torch.zeros_like(x),
    lambda x, y, c: floating(x).clamp(-0.7, 2),
    lambda x, y, c: x.to(c.choice([*FLOATS, torch.bool])),
    lambda x, y, c: index(x, 1000).to(c.choice(INTEGERS)),
    lambda x, y, c: index(x, 999) * 2**53 // (index(y, 5) + 1) >> 3,
    lambda x, y, c: torch.cat([x[1:], y[:1]]).flip(0),
    lambda x, y, c: x.roll(c.choice([1, -2])) * y[c.randrange(3)],
    lambda x, y, c: torch.stack([x, y]).T.reshape(-1)[1 : len(x) + 1],
    lambda x, y, c: x[index(y, len(x)) - c.choice([0, len(x)])],
    lambda x, y, c: x.gather(0, index(y[:1], len(x))).expand_as(x),
    lambda x, y, c: x.scatter(0, index(y[:1], len(x)), x[1:2]),
    lambda x, y, c: index(x, 9).index_add(0, index(y, len(x)), index(x, 50)),
    lambda x, y, c: index(x, 9).cumsum(0) - (y > 0).sum(),
    lambda x, y, c: torch.zeros_like(x).long() + numeric(x).argmin() + (y > 0).any(),
    lambda x, y, c: torch.searchsorted(torch.tensor([-1.0, 0, 0, 0.5, 9], device=x.device), x.float()),
    edited,
    masked,
    running,
    repeated,
]


def solved(x, y, choices):
    A = torch.outer(x[:3], y[:3])
    return x + linalg.solve(A @ A.T + torch.eye(3, device=x.device), y[-3:].to(A.dtype)).sum() * 0.3


def filtered(x, y, choices):
    def combine(carry, pair):
        return (carry * 0.5 + pair[0] * y[:2]).tanh().to(carry.dtype), carry.prod() + pair[1]

    return scan(combine, x[:2], (x, y), reverse=choices.random() < 0.5)[1]


def converged(x, y, choices):
    def body(k, z, unused):
        return k + 1, (z.sin() + y[index(k, len(y))] * x[0]).to(z.dtype), (z - z).norm()

    return x + while_loop(lambda k, *_: k < index(y[1] * 7, 5), body, (0, x[:2], x[0]))[1].sum()


def branched(x, y, choices):
    return torch.cond(
        y[0] > 0, lambda: x * y[0].sqrt(), lambda: (x + y * (1 - y[0]).log()).to((x * y[0]).dtype), ()
    )


def written(x, y, choices):
    z = x * y
    z[1::2] += y[: len(z) // 2].sin()
    z[0] = x[-1]
    return z


# These keep values moderate, and are differentiable almost everywhere.
SMOOTH = [
    lambda x, y, c: x + y * 0.5,
    lambda x, y, c: (x * y).tanh(),
    lambda x, y, c: x / (2 + y.cos()),
    lambda x, y, c: x.to(c.choice(FLOATS)).sin(),
    lambda x, y, c: x - y.mean() * x.std(),
    lambda x, y, c: x * (x @ y.to(x.dtype)) / len(x),
    lambda x, y, c: x.softmax(0) + y.logsumexp(0) * 0.1,
    lambda x, y, c: x.cumsum(0) / len(x) - y.amax(),
    lambda x, y, c: torch.cat([x[2:] - x[:-2], y[:2]]).flip(0),
    lambda x, y, c: (torch.stack([x, y], 1) @ torch.stack([x[:2], y[:2]])).sum(1).atan(),
    lambda x, y, c: x[index(y * 50, len(x))] * y,
    lambda x, y, c: x.index_add(0, index(y[:3] * 50, len(x)), x[-3:] * 0.5),
    lambda x, y, c: torch.where(x > 0.1, x.abs().sqrt(), y),
    lambda x, y, c: (torch.polar(x * x + 1, y.to(x.dtype)).sqrt() * (x + 1j)).imag.sin(),
    lambda x, y, c: torch.func.grad(lambda z: (z * y).sin().sum())(x),
    solved,
    filtered,
    converged,
    written,
]


def program(steps, seed, length=8):
    """A function of any number of vectors, which returns its last few values."""

    def function(*values):
        choices, values = random.Random(seed), list(values)
        for _ in range(length):
            first, second = values[-1 - choices.randrange(3)], choices.choice(values)
            step = choices.choice(steps)
            if step in (edited, masked):  # torch.vmap edits only what is batched
                first = torch.where(values[0].isnan() | True, first, first)
            values.append(step(first, second, choices))
        return tuple(values[-3:])

    return function


def special(count, size, dtype):
    """Zeros of both signs, infinities, and numbers that cancel, among ordinary ones."""
    x = torch.where(
        torch.rand(count, size) < 0.5,
        torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), (count, size))],
        4 * torch.randn(count, size).double(),
    )
    return (
        x.to(dtype)
        if dtype.is_floating_point
        else x.nan_to_num(0, 2**40, -(2**62)).clamp(-(2**62), 2**62).long().to(dtype)
    )
