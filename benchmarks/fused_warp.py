"""The steps of `fused_steps.py` as kernels of NVIDIA Warp, which has no solve and no 2x2 eigenvalues.

So they use its closed-form inverse, the quadratic formula, and its approximate 3x3 SVD.
"""

from collections.abc import Callable, Sequence

import torch
import warp as wp
from torch import Tensor

wp.config.log_level = wp.LOG_WARNING
wp.init()
wp.set_module_options({"enable_backward": False})

M66, M63, M36, M61, M31, M23 = (
    wp.types.matrix(shape, wp.float32) for shape in ((6, 6), (6, 3), (3, 6), (6, 1), (3, 1), (2, 3))
)


@wp.kernel
def kalman(
    xs: wp.array(dtype=M61),
    Ps: wp.array(dtype=M66),
    zs: wp.array(dtype=M31),
    F: M66,
    H: M36,
    Q: M66,
    R: wp.mat33,
    new_xs: wp.array(dtype=M61),
    new_Ps: wp.array(dtype=M66),
) -> None:
    i = wp.tid()
    x = F * xs[i]
    P = F * Ps[i] * wp.transpose(F) + Q
    HP = H * P
    gain = wp.transpose(wp.inverse(HP * wp.transpose(H) + R) * HP)
    kept = wp.identity(n=6, dtype=wp.float32) - gain * H
    new_xs[i] = x + gain * (zs[i] - H * x)
    new_Ps[i] = kept * P * wp.transpose(kept) + gain * R * wp.transpose(gain)


@wp.kernel
def splat(
    quaternions: wp.array(dtype=wp.vec4),
    scales: wp.array(dtype=wp.vec3),
    Js: wp.array(dtype=M23),
    inverses: wp.array(dtype=wp.mat22),
    radii: wp.array(dtype=wp.float32),
) -> None:
    i = wp.tid()
    q = wp.normalize(quaternions[i])
    axes = Js[i] * (wp.quat_to_matrix(wp.quat(q[1], q[2], q[3], q[0])) * wp.diag(scales[i]))
    C = axes * wp.transpose(axes) + wp.mat22(0.3, 0.0, 0.0, 0.3)
    half_gap = 0.5 * (C[0, 0] - C[1, 1])
    inverses[i] = wp.inverse(C)
    radii[i] = wp.sqrt(0.5 * wp.trace(C) + wp.sqrt(half_gap * half_gap + C[1, 0] * C[1, 0]))


@wp.kernel
def stress(
    Fs: wp.array(dtype=wp.mat33),
    Cs: wp.array(dtype=wp.mat33),
    new_Fs: wp.array(dtype=wp.mat33),
    stresses: wp.array(dtype=wp.mat33),
) -> None:
    i = wp.tid()
    identity = wp.identity(n=3, dtype=wp.float32)
    F = (identity + 0.01 * Cs[i]) * Fs[i]
    U, _S, V = wp.svd3(F)
    volume = wp.determinant(F)
    new_Fs[i] = F
    stresses[i] = 2.0 * (F - U * wp.transpose(V)) * wp.transpose(F) + identity * (volume * (volume - 1.0))


KERNELS = {"Kalman step": kalman, "splat": splat, "stress": stress}


def prepared(name: str, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """A call that allocates its outputs, in the shapes of `like`, as the other libraries do."""
    kernel = KERNELS[name]
    types = [argument.type for argument in kernel.adj.args]
    given = [
        wp.from_torch(x, dtype=kind.dtype) if len(x) == len(inputs[0]) else kind(*x.flatten().tolist())
        for x, kind in zip(inputs, types, strict=False)
    ]

    def call() -> list[Tensor]:
        outputs = [torch.empty(y.shape) for y in like]
        made = [
            wp.from_torch(y, dtype=kind.dtype) for y, kind in zip(outputs, types[len(given) :], strict=True)
        ]
        wp.launch(kernel, len(inputs[0]), given + made, device="cpu")
        return outputs

    return call
