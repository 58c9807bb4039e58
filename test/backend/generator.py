"""Seeded random programs for a batch, as source text.

A line is drawn at random, with any dimensions, and kept if eager mode accepts it. So lines mix items as
readily as they keep them apart, above all when the batch has the size of a matrix.
"""

import random

import torch

# x and y are earlier values, and d and e dimensions of x. All of these keep values moderate.
LINES = [
    *["{x} + {y} * 0.5", "({x} * {y}).tanh()", "{x} / (2 + {y}.cos())", "({x} @ {y}).sin()"] * 3,
    "torch.where({x} > 0.1234, {x}.sin(), {y})",
    "{x}.unsqueeze({d}) * {y}.cos()",
    "({x}.mT @ {x}).atan()",
    "torch.einsum('...ij,...j->...i', {x}, {y}).sin()",
    "torch.einsum('i...,i...->...', {x}, {y}).sin()",
    "torch.nn.functional.linear({x}, {y}, {y}[:, 0]).sin()",
    "torch.linalg.solve({x} @ {x}.mT + torch.eye({x}.shape[-2]).to({x}), {y})",
    "torch.linalg.cholesky({x}.mT @ {x} + torch.eye({x}.shape[-1]).to({x})).inverse()",
    "torch.linalg.det({x}).atan()",
    "torch.linalg.cross({x}, {y}, dim={d}).sin()",
    # Along a dimension, which may be the batch's.
    "{x} - {x}.mean({d}, keepdim=True)",
    "{x}.sum({d}).sin()",
    "{x}.sum(({d}, {e}), keepdim=True).sin() + {y}",
    "{x}.sum().sin() * {y}",
    "{x}.mean()",
    "{x}.amax({d})",
    "({x} + 0.7).norm(dim={d}).cos()",
    "{x}.logsumexp({d}, True).sin()",
    "{x}.softmax({d})",
    "{x}.cumsum({d}).sin()",
    "{x}.roll(1, {d})",
    "{x}.roll(2)",
    "{x}.flip({d})",
    "{x}.tril()",
    "{x}.sort(dim={d}, stable=True).values.detach()",
    "torch.nn.functional.pad({x}, (1, -1, 0, {n}))",
    "torch.cat([{x}, {y}], {d})",
    "torch.stack([{x}, {y}], {d})",
    "torch.stack({x}.unbind({d})[:3], {e})",
    "{x}.split(2, {d})[-1]",
    "torch.diag_embed({x}, 0, {d}, {e})",
    # Views.
    "{x}.transpose({d}, {e})",
    "{x}.movedim({d}, {e}).contiguous()",
    "{x}.flatten({d}, {e})",
    "{x}.unflatten({d}, (-1, 3))",
    "{x}.unflatten({d}, (2, -1))",
    "{x}.reshape(-1, 3, 3)",
    "{x}.reshape(3, -1)",
    "{x}.reshape({y}.shape)",
    "{x}.reshape({x}.shape[::-1])",
    "{x}.unsqueeze({d})",
    "{x}.squeeze()",
    "{x}.select({d}, {n})",
    "{x}.narrow({d}, {n}, 2)",
    "{x}[:3]",
    "{x}[..., ::2]",
    "{x}.diagonal(0, {d}, {e})",
    "{x}.expand_as({y})",
    "{x}.repeat({y}.shape[0], 1, 1)",
    "{x}.detach()",
    # Sizes and positions.
    "{x} / {x}.shape[{d}]",
    "{x} + torch.arange({x}.shape[{d}]).to({x}).sin()",
    "{x} * torch.linspace(0, 1, {x}.shape[0]).to({x}).unsqueeze(-1)",
    "{x} + torch.rand({x}.shape).to({x})",
    "torch.ones_like({x}).sum({d}).sin() + {y}",
    "{x}.new_full({y}.shape, 0.3) * {y}",
    # Indices.
    "{x}[{i}]",
    "{x}[:, {i}]",
    "{x}[..., [2, 0, 1]]",
    "{x}[[1, 0], ..., [0, 2]]",
    "{x}[torch.arange({x}.shape[0], device={x}.device), {i}]",
    "{x}.index_select({d}, {i}.flatten())",
    "torch.nn.functional.embedding({i}, {x})",
    "{x}.gather({d}, {i})",
    "{x}.scatter_add({d}, {i}, {y})",
    "{x}.scatter({d}, {i}.narrow({e}, 0, 1), 0.5)",
    # Edits: of a new tensor, and of one that has been used and may have views.
    "{x}.clone(); {z}[..., {n}] = {y}",
    "{x} + 1; {z}[{n}] *= 0.5",
    "{x} + 0; {z}.view(-1, 3)[:, 1] += 0.25",
    "{x}.clone(); {z}[{y} > 0.1234] = 0.5",
    "{x}.clone(); {z}[..., [2, 0], :] = {y}.sum(-2, True).sin()",
    "{x}.new_zeros({x}.shape); {z}.transpose({d}, {e})[..., :2] = {y}[..., 1:]",
    "{x} + 1; {z}.select({d}, 0).add_({y})",
    "{x} + 1; {x}.add_(0.25)",
    "{x} - 1; {x}.select({d}, {n}).fill_(0.3)",
]


def inputs(batch, device="cpu"):
    """Batched matrices and vectors, shared ones, and a batch that is stored last."""
    shapes = [(*batch, 3, 3), (*batch, 3), (3, 3), (3,), (*batch[:-1], 1, 3, 3), (3, *batch)]
    made = [torch.randn(shape, dtype=torch.float64).to(device) for shape in shapes]
    made[-1] = made[-1].movedim(0, -1)
    return [x.requires_grad_(place != 5) for place, x in enumerate(made)]


def _function(lines, count):
    names = [f"v{place}" for place in range(count + len(lines))]
    body = "".join(f"    {line}\n" for line in lines)
    text = f"def program({', '.join(names[:count])}):\n{body}    return [{', '.join(names)}]\n"
    return text, names


def _defined(text):
    scope = {"torch": torch}
    exec(text, scope)
    return scope["program"]


def accepts(function, given):
    """Its values, if eager mode computes them and their gradients, and they are small and finite."""
    try:
        own = [x.detach().clone().requires_grad_(x.requires_grad) for x in given]
        values = function(*own)
        loss = sum(y.sum() for y in values) + own[0].sum()
        torch.autograd.grad(loss, [x for x in own if x.requires_grad], allow_unused=True)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None
    return values if loss.isfinite() and all(0 < y.numel() <= 4000 and y.ndim < 6 for y in values) else None


def program(seed, given, length=10):
    """The function and its text. It returns the values that nothing else reads, and a few more."""
    choices, lines, values = random.Random(seed), [], given
    while len(lines) < length:
        template = choices.choice(LINES)
        for _ in range(4):
            x = (
                len(values) - 1 - choices.randrange(3)
                if choices.random() < 0.6
                else choices.randrange(len(values))
            )
            y, z, ndim = choices.randrange(len(values)), len(values), max(values[x].ndim, 1)
            d, e, n = choices.randrange(-ndim, ndim), choices.randrange(ndim), choices.randrange(2)
            # Dynamo does not know the strides that a permuted index gives.
            index = f"((v{choices.randrange(z)} * 7.77).long() % 3).contiguous()"
            line = f"v{z} = " + template.format(x=f"v{x}", y=f"v{y}", z=f"v{z}", d=d, e=e, n=n, i=index)
            if found := accepts(_defined(_function([*lines, line], len(given))[0]), given):
                lines, values = [*lines, line], found
                break
    text, names = _function(lines, len(given))
    made = names[len(given) :]
    read = {name for name in made if any(name in line.partition(" = ")[2] for line in lines)}
    returned = [name for name in made if name not in read or name == made[-1] or choices.random() < 0.1]
    text = text[: text.rindex("[")] + f"[{', '.join(returned)}]\n"
    return _defined(text), text
