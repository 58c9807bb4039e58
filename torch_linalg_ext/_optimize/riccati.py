"""The stabilizing solutions of the algebraic Riccati equations, by doubling and then Newton's method.

Doubling finds a candidate. Newton's steps refine it, measure its error, and prove the closed loop stable,
since they sum its powers until those vanish. No test here depends on the units of the states or the inputs,
but for the last attempt's guess. The functions take one equation or a batch of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.failure import INFO_NON_FINITE, INFO_OUTSIDE_DOMAIN, QUIET
from .._dispatch.inspection import is_free_to_read, is_plain
from .._dispatch.kernel import Tensors
from .._dispatch.shapes import per_matrix
from .._fallbacks.handover import nan_of
from .._formulas.algebra import H, diagonal, eye, hermitian_part, mm
from .._fuse.control.flow import while_loop
from .._ops.det import slogdet
from .._ops.eigh import eigh_ex
from .._ops.solve import SOLVE, invert_quietly
from .factors import reciprocal

_MOST_DOUBLINGS = 46  # A closed loop that needs more is within a thousand ulps of the boundary.
_MOST_NEWTON_STEPS, _ATTEMPTS = 50, 5
_OFFSET = 1.1357  # of a pole, which is to be no eigenvalue of A
_CONVERGED = 1e-9  # a relative step whose square is below rounding
_USABLE = 1e-4  # the most that rounding may leave of one


class Equation(NamedTuple):
    A: Tensor
    B: Tensor
    Q: Tensor
    R: Tensor
    discrete: bool
    pole: Tensor  # of the Cayley transform, which takes continuous time to discrete time
    typical: Tensor  # a rough guess of the solution's diagonal

    def around(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A, Q and R of the equation that the solution less X solves. This form of the residual is stationary
        in the gain, so errors in that hardly count."""
        loop, K, weight = closed_loop(self.A, self.B, self.R, X, self.discrete)
        # X B is far smaller than its terms when the inputs barely reach a mode, so it is formed first.
        change = (
            mm(H(loop), X, loop) - X if self.discrete else 2 * (mm(X, self.A) - mm(H(mm(H(self.B), X)), K))
        )
        return loop, hermitian_part(change + mm(H(K), self.R, K) + self.Q), weight

    def sizes(self, X: Tensor) -> Tensor:
        """Entry (i, j) of X is measured against size i times size j."""
        return (diagonal(X).abs() + 1e-8 * self.typical + 1e-280).sqrt()


def closed_loop(A: Tensor, B: Tensor, R: Tensor, X: Tensor, discrete: bool) -> Tensors:
    """A - B K; the gain K; and the matrix that weighs the inputs in it."""
    pull = mm(H(B), X)
    weight = R + mm(pull, B) if discrete else R
    K = SOLVE(weight, mm(pull, A) if discrete else pull, *QUIET)[0]
    return A - mm(B, K), K, weight


def _iterate(step: Callable[..., Any], limit: int, is_open: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
    """is_open, *state = step(count, *state) for the open equations, until none is or `limit` is reached."""

    def body(count: Tensor, is_open: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        goes_on, *new = step(count, is_open, *state)
        if is_open.ndim and not (is_free_to_read(is_open) and is_open.all()):
            pairs = zip(new, state, strict=True)
            new = [torch.where(per_matrix(is_open, x.ndim - is_open.ndim), x, old) for x, old in pairs]
        return count + 1, is_open & goes_on, *new

    def goes_on(count: Tensor, is_open: Tensor, *_: Tensor) -> Tensor:
        return is_open.any() & (count < limit)

    carried: tuple[Tensor, ...] = is_open.new_zeros((), dtype=torch.float64), is_open, *state
    if not is_plain(is_open):
        return while_loop(goes_on, body, carried)[1:]
    while goes_on(*carried):  # which spares a small batch while_loop's checks
        carried = body(*carried)
    return carried[1:]


def _weighted_norm(M: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A norm of diag(rows) M diag(columns)."""
    return mm(rows.unsqueeze(-2), M.abs(), columns.unsqueeze(-1))[..., 0, 0]


def _outer(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.unsqueeze(-1) * columns.unsqueeze(-2)


def _cayley(A: Tensor, G: Tensor | None, Q: Tensor, pole: Tensor) -> tuple[Tensor, Any, Tensor]:
    """The discrete equation with the solution of A^H X + X A - X G X + Q = 0 (Chu, Fan and Lin, A
    structure-preserving doubling algorithm for continuous-time algebraic Riccati equations)."""
    identity, pole = eye(A, A.shape[-1]), per_matrix(pole, 2)
    shifted = A - pole * identity
    inverse = invert_quietly(shifted)
    spread = mm(G, H(inverse))
    W = 2 * pole * (inverse if G is None else invert_quietly(shifted + mm(spread, Q)))
    return identity + W, mm(W, spread), mm(H(W), Q, inverse)


def _doubled(equation: Equation, X: Tensor, pole: Tensor, is_open: Tensor) -> Tensor:
    """2^k steps of the Riccati recursion from X, for the price of k (Anderson, Second-order convergent
    algorithms for the steady-state Riccati equation)."""
    A, Q, weight = equation.around(X)
    G, n = mm(equation.B, SOLVE(weight, H(equation.B), *QUIET)[0]), A.shape[-1]
    if not equation.discrete:
        A, G, Q = _cayley(A, G, Q, pole)

    def step(count: Tensor, is_open: Tensor, A: Tensor, G: Tensor, Q: Tensor, sizes: Tensor) -> Tensors:
        # The solution can outgrow its guess by hundreds of decades, so its present sizes choose the pivots.
        rows = sizes.unsqueeze(-1)
        WA, WG = SOLVE(rows * (identity + mm(G, Q)), rows * torch.cat([A, G], -1), *QUIET)[0].split(n, -1)
        gain = mm(H(A), Q, WA)
        Q = Q + gain
        sizes = equation.sizes(X + Q)
        inverse = 1 / sizes
        return _weighted_norm(gain, inverse, inverse) > _CONVERGED, mm(A, WA), G + mm(A, WG, H(A)), Q, sizes

    identity = eye(A, n)
    *_, Q, _ = _iterate(step, _MOST_DOUBLINGS, is_open, A, G, Q, equation.sizes(X))
    return X + hermitian_part(Q)


def _newton_step(equation: Equation, X: Tensor, is_open: Tensor) -> Tensor:
    """By Smith's doubling of the series of Stein's equation. NaN unless the closed loop is stable."""
    A, Q, _ = equation.around(X)
    if not equation.discrete:
        A, _, Q = _cayley(A, None, Q, equation.pole)
    sizes = equation.sizes(X)

    def step(count: Tensor, is_open: Tensor, A: Tensor, Q: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        square = mm(A, A)
        norm = _weighted_norm(square, sizes, 1 / sizes)
        return (norm > 0.01) & (norm < torch.inf), square, Q + mm(H(A), Q, A), norm

    *_, Q, norm = _iterate(step, _MOST_DOUBLINGS, is_open, A, Q, torch.ones_like(equation.pole))
    return torch.where(per_matrix(norm <= 0.01, 2), hermitian_part(Q), torch.nan)


def _refined(equation: Equation, X: Tensor, is_open: Tensor) -> Tensors:
    """X; whether it is the stabilizing solution (Kleinman; Hewer); and the states that have not settled,
    since a guess far too large hides their error."""
    A, B, R = equation.A, equation.B, equation.R

    def step(count: Tensor, is_open: Tensor, X: Tensor, last: Tensor, _: Tensor) -> Tensors:
        change = _newton_step(equation, X, is_open)
        sizes = equation.sizes(X)
        error = (change.abs() / _outer(sizes, sizes)).amax((-2, -1))
        # Where control is cheap, a step far from the solution can halve the gain and barely show in X.
        before, after = (closed_loop(A, B, R, Y, equation.discrete)[0] for Y in (X, X + change))
        shift, whole = (_weighted_norm(M, sizes, 1 / sizes) for M in (after - before, before))
        error = torch.where(shift > 0.01 * (whole + equation.pole), error.clamp_min(1), error)
        own, moved = diagonal(X).abs(), diagonal(change).abs()
        drift = torch.where(2 * own < sizes * sizes, moved / (own + 1e-280), 0)
        is_hidden = (drift > _CONVERGED).any(-1) & (count < 5)  # few steps, since a true zero never settles
        is_noise = (error <= _USABLE) & (error > 0.75 * last) & ~is_hidden
        goes_on = (error > _CONVERGED) & ~is_noise | is_hidden
        return goes_on, torch.where(per_matrix(is_noise, 2), X, X + change), error, drift

    last, drift = torch.full_like(equation.pole, torch.inf), torch.zeros_like(equation.typical)
    is_open, X, error, drift = _iterate(step, _MOST_NEWTON_STEPS, is_open, X, last, drift)
    return X, ~is_open & (error <= _USABLE), drift > _USABLE / 100


def _spread(weights: Tensor, links: Tensor) -> Tensor:
    """Gives each state with no weight that of its neighbours."""

    def step(count: Tensor, is_open: Tensor, old: Tensor) -> tuple[Tensor, ...]:
        new = torch.where(old > 0, old, mm(old.unsqueeze(-2), links).squeeze(-2))
        return (new > old).any(-1), new

    return _iterate(step, weights.shape[-1], (weights == 0).any(-1), weights)[-1]


def _links(A: Tensor, pole: Tensor) -> Tensor:
    return (A / per_matrix(pole, 2)).abs().square()


def _posed(A: Tensor, B: Tensor, Q: Tensor, R: Tensor, discrete: bool) -> tuple[Equation, Tensor]:
    """With a guess from what the states cost, which may be zero, and another from the effort to move them."""
    pole = torch.ones_like(A.real[..., 0, 0])
    if not discrete:
        # The geometric mean of the moduli of the closed loop's eigenvalues, which are the Hamiltonian's.
        G = mm(B, SOLVE(R, H(B), *QUIET)[0])
        hamiltonian = torch.cat([torch.cat([A, -G], -1), torch.cat([-Q, -H(A)], -1)], -2)
        pole = (slogdet(hamiltonian)[1] / hamiltonian.shape[-1]).exp()
    rate, links = pole.unsqueeze(-1), _links(A, pole)
    cost = _spread(diagonal(Q).abs() / rate, links)
    reach = (B.abs().square() * reciprocal(diagonal(R).abs()).unsqueeze(-2)).sum(-1) / rate
    return Equation(A, B, Q, R, discrete, pole, cost), reciprocal(_spread(reach, links.mT))


def _in_units(equation: Equation, effort: Tensor) -> tuple[Equation, Tensor]:
    """In units in which the solution's diagonal is guessed to be about 1, and those units. Their bounds keep
    the solution in range when the guess is far off."""
    A, B, Q, R, discrete, pole, cost = equation
    typical = torch.where(cost > 0, cost, effort)
    units = torch.where(typical > 0, (typical.log2() / 2).round().clamp(-256, 256).exp2(), 1)
    A, B, Q = A * _outer(units, 1 / units), B * units.unsqueeze(-1), Q * _outer(1 / units, 1 / units)
    return Equation(A, B, Q, R, discrete, pole, typical / units / units), units


def _patient_effort(equation: Equation, effort: Tensor, is_open: Tensor) -> Tensor:
    """The effort to move the states, given time: the first push to reach the far end of a chain is many
    decades weaker than those that follow. It doubles the horizon of the controllability Gramian, until that
    grows no faster than time does or an unstable mode takes over."""
    equation, units = _in_units(equation._replace(typical=effort), effort)
    A, n = equation.A, effort.shape[-1]
    W = reciprocal(equation.typical).diag_embed().to(A.dtype)
    if not equation.discrete:
        A = _cayley(A, None, W, equation.pole * _OFFSET)[0]

    def step(count: Tensor, is_open: Tensor, A: Tensor, W: Tensor) -> Tensors:
        gain, square = mm(A, W, H(A)), mm(A, A)
        grows = (diagonal(gain).abs() > 2 * diagonal(W).abs()).any(-1)
        return grows & ((square * square.mT).abs().sum((-2, -1)) < 16 * n), square, W + gain

    reach = diagonal(_iterate(step, _MOST_DOUBLINGS, is_open, A, W)[-1]).abs()
    # A state that no input reaches keeps its zero, where the transform's rounding would pass for a push.
    return effort.minimum(reciprocal(reach) * units * units)


def stabilizing_solution(A: Tensor, B: Tensor, Q: Tensor, R: Tensor, discrete: bool) -> tuple[Tensor, Tensor]:
    """X and `info`, in double precision whatever the dtype. All four have the same batch."""
    dtype = A.dtype
    A, B, Q, R = (M.to(torch.promote_types(dtype, torch.float64)) for M in (A, B, Q, R))
    is_finite = torch.cat([M.flatten(-2) for M in (A, B, Q, R)], -1).isfinite().all(-1)
    given, effort = _posed(A, B, hermitian_part(Q), hermitian_part(R), discrete)

    def reconsider(count: Tensor, is_open: Tensor, effort: Tensor) -> Tensors:
        return is_open, _patient_effort(given, effort, is_open)

    def attempt(count: Tensor, is_open: Tensor, effort: Tensor, X: Tensor) -> Tensors:
        # Most equations are solved from zero, and are spared the Gramian.
        _, effort = _iterate(reconsider, 1, is_open & (count == 1), effort)
        # A fast unstable mode hides how easily the slow ones move. The last resort trusts the given units.
        least = torch.where(effort > 0, effort, torch.inf).amin(-1, keepdim=True)
        effort = torch.where(count == _ATTEMPTS - 1, effort.minimum(least), effort)
        equation, units = _in_units(given, effort)
        # From zero, the recursion misses an unstable mode that costs nothing, and cannot start if R is
        # singular. From a positive definite matrix it does neither.
        both = equation.typical + effort / units / units
        start = torch.where(count < 2, count * equation.typical, torch.where(count == 3, 1e3 * both, both))
        pole = equation.pole * (_OFFSET + 0.4 * count)
        X, is_solved, is_unsettled = _refined(
            equation, _doubled(equation, start.diag_embed().to(X.dtype), pole, is_open), is_open
        )
        X = X * _outer(units, units)
        # A state that costs nothing and need not be moved is worth what it does to the others, if anything.
        is_unsettled = is_unsettled & (given.typical == 0) & is_solved.unsqueeze(-1)
        worth = _spread(torch.where(is_unsettled, 0, diagonal(X).abs() + 1e-300), _links(A, given.pole))
        is_overrated = is_unsettled & (worth < 1e-4 * effort)
        return ~is_solved | is_overrated.any(-1), torch.where(is_overrated, worth, effort), X

    has_failed, _, X = _iterate(attempt, _ATTEMPTS, is_finite, effort, torch.zeros_like(A))
    X = X.to(dtype)
    info = torch.where(
        is_finite, (has_failed | ~X.isfinite().flatten(-2).all(-1)) * INFO_OUTSIDE_DOMAIN, INFO_NON_FINITE
    )
    return torch.where(per_matrix(info == 0, 2), X, nan_of(X)), info.int()


def in_own_basis(A: Tensor, B: Tensor, Q: Tensor, R: Tensor, discrete: bool) -> Tensor:
    """A second try, which gives NaN if it fails too. Where few inputs move many states, X is huge in some
    directions, and rounding its entries hides the others. In a basis of its eigenvectors that is only a
    matter of units. Turning the equation rounds it, so two different turns must give the same solution."""
    dtype = A.dtype
    A, B, Q, R = (M.to(torch.promote_types(dtype, torch.float64)) for M in (A, B, Q, R))
    given, effort = _posed(A, B, hermitian_part(Q), hermitian_part(R), discrete)
    is_open = torch.ones_like(given.pole, dtype=torch.bool)
    equation, units = _in_units(given, _patient_effort(given, effort, is_open))
    A, B, Q, R = equation[:4]

    def solved(guess: Tensor) -> Tensor:
        V = eigh_ex(guess).eigenvectors
        Y, _ = stabilizing_solution(mm(H(V), A, V), mm(H(V), B), mm(H(V), Q, V), R, discrete)
        return hermitian_part(mm(V, Y, H(V)))

    first = solved(
        _doubled(equation, equation.typical.diag_embed().to(A.dtype), equation.pole * _OFFSET, is_open)
    )
    X = solved(first)
    sizes = equation.sizes(X)
    agree = ((X - first).abs() <= _USABLE / 4 * _outer(sizes, sizes)).all((-2, -1), keepdim=True)
    return torch.where(agree, X * _outer(units, units), nan_of(X)).to(dtype)
