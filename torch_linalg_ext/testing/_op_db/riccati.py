"""The algebraic Riccati equations."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .entry import Case, ExtOpInfo, Wrong, ex_form
from .operands import Array, Family, adjoint, definite, draw_general, draw_normal, family, literal, ones
from .schur import to_unit_disc
from .traits import Traits

# In either kind of time, about half of the modes are unstable.
_dynamics = family(lambda rng, shape, dtype: draw_normal(rng, shape, dtype) / max(shape[-1], 1) ** 0.5)
_inputs = family(draw_general)


def _stable(discrete: bool) -> Family:
    shift = 0 if discrete else -1
    return family(lambda rng, shape, dtype: draw_general(rng, shape, dtype) / 3 + shift * np.eye(shape[-1]))


def _hamiltonian(xp: Any, a: Any, b: Any, q: Any, r: Any, discrete: bool) -> Any:
    """Or the Cayley transform of the symplectic pencil. Its stable subspace is spanned by [I; X]. `xp` is
    NumPy or torch, and the batches are equal."""
    g, q = b @ xp.linalg.solve((r + adjoint(r)) / 2, adjoint(b)), (q + adjoint(q)) / 2

    def blocks(*rows: list[Any]) -> Any:
        return xp.concatenate([xp.concatenate(row, -1) for row in rows], -2)

    if not discrete:
        return blocks([a, -g], [-q, -adjoint(a)])
    one = 0 * a + xp.eye(a.shape[-1], device=a.device)
    left, right = blocks([a, 0 * a], [-q, one]), blocks([one, g], [0 * a, adjoint(a)])
    return xp.linalg.solve(left + right, left - right)


def _by_eigenvectors(*operands: Array, discrete: bool) -> Any:
    """Potter's method."""
    batch, n = np.broadcast_shapes(*(x.shape[:-2] for x in operands)), operands[0].shape[-1]
    a, b, q, r = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in operands)
    values, vectors = np.linalg.eig(_hamiltonian(np, a, b, q, r, discrete))
    stable = np.take_along_axis(vectors, values.real.argsort(-1)[..., None, :n], -1)
    X = stable[..., n:, :] @ np.linalg.inv(stable[..., :n, :])
    return X if np.iscomplexobj(a) else X.real


def _by_sign(a: Tensor, b: Tensor, q: Tensor, r: Tensor, discrete: bool) -> Any:
    """Roberts's method, whose derivatives survive repeated eigenvalues. Its steps suffice for `_system`."""
    Z, n = _hamiltonian(torch, a, b, q, r, discrete), a.shape[-1]
    for _ in range(7):
        Z = (Z + torch.linalg.inv(Z)) / 2
    return -torch.linalg.solve(Z[..., :n, n:], Z[..., :n, :n] + torch.eye(n, device=a.device))


def _system(A: Tensor) -> tuple[Tensor, ...]:
    """Every state has an input and a cost, so there is a solution whatever A is."""
    n = A.shape[-1]
    A = to_unit_disc(A)
    one = torch.eye(n, dtype=A.dtype, device=A.device)
    return 2 * A, one + A.flip(-1) / 2, one + A @ A.mH, one + A.mH @ A


def _case(matrix: Family, batch: tuple[int, ...], n: int, m: int, *others: tuple[int, ...]) -> Case:
    """`a` has the whole batch, as the reference of an `_ex` form assumes."""
    b, q, r = others or (batch,) * 3
    return Case(matrix(*batch, n, n), _inputs(*b, n, m), definite(*q, n, n), definite(*r, m, m))


def _entry(discrete: bool) -> ExtOpInfo:
    stable, right = _stable(discrete), [ones(2, 3, 3), ones(3, 2), ones(3, 3), ones(2, 2)]
    wrong = {
        "a": [ones(3), ones(3, 2)],
        "b": [ones(3), ones(2, 2), ones(4, 3, 2), ones(3, 2).to(torch.float64)],
        "q": [ones(3), ones(3, 2), ones(4, 3, 3), ones(3, 3).to(torch.float64)],
        "r": [ones(2), ones(3, 3), ones(4, 2, 2), ones(2, 2).to(torch.float64)],
    }
    unreachable = Case(
        literal([np.eye(2) * 2] * 3),
        literal([np.eye(2), np.diag([1, 0]), np.eye(2)]),
        *[literal(np.eye(2))] * 2,
    )
    return ExtOpInfo(
        f"linalg.solve_{'discrete' if discrete else 'continuous'}_are",
        ref=partial(_by_eigenvectors, discrete=discrete),
        traits=Traits("general", _system, in_torch=partial(_by_sign, discrete=discrete), scaled=(2, 3)),
        cases=[
            _case(stable, (2,), 3, 2).small(),
            Case(*(make(17, 3, 3).strided() for make in (_dynamics, _inputs, definite, definite))),
            _case(stable, (), 33, 3),
            _case(stable, (2, 3), 2, 4, (3,), (), (2, 1)),
            *(_case(stable, batch, n, 2) for batch, n in [((2,), 0), ((0,), 3)]),
        ],
        errors=[
            *(
                Wrong(Case(*right[:place], x, *right[place + 1 :]), rf"\b{name}\b")
                for place, name in enumerate(wrong)
                for x in wrong[name]
            ),
            Wrong(unreachable, r"Batch element 1\b.*no stabilizing solution", torch.linalg.LinAlgError),
        ],
    )


ENTRIES = [entry for plain in map(_entry, (True, False)) for entry in (plain, ex_form(plain, ["result"]))]
