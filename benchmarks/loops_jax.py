"""The programs of `loops.py` in JAX, with its `scan` and `while_loop`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor

from . import loop_steps as steps


def _likelihood(noise: Any, track: Any) -> Any:
    def step(carry: Any, z: Any) -> Any:
        x, P, term = steps.filter_step(jnp, carry[0], carry[1], z, noise, jnp.asarray(steps.MOTION.numpy()))
        return (x, P, carry[2] + term), None

    return jax.lax.scan(step, (jnp.zeros((4, 1)), jnp.eye(4), jnp.zeros(())), track)[0][2]


def _integrate(t: Any, h: Any, y: Any, k: Any) -> Any:
    def step(state: Any) -> Any:
        t, h, y = state
        return steps.ode_step(jnp, t, h, y, k)

    return jax.lax.while_loop(lambda state: state[0] < steps.END, step, (t, h, y))[2]


def _forces(tetrahedra: Any, inverse_rest: Any, vertices: Any) -> Any:
    each = steps.corner_forces(jnp, vertices[tetrahedra], inverse_rest)
    return jnp.zeros_like(vertices).at[tetrahedra].add(each)


_PROGRAMS: dict[str, Any] = {
    "gradient": jax.vmap(jax.grad(_likelihood)),
    "filter": jax.vmap(_likelihood),
    "ode": jax.vmap(_integrate),
    "mesh": _forces,
    "score": lambda poses, *points: jax.lax.map(lambda pose: steps.score(pose, *points), poses),
}


def prepared(name: str, inputs: Sequence[Tensor]) -> Callable[[], Any]:
    compiled, arrays = jax.jit(_PROGRAMS[name]), [jnp.asarray(x.numpy()) for x in inputs]
    return lambda: [jax.block_until_ready(compiled(*arrays))]
