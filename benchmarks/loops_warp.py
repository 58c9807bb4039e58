"""The filter and the mesh of `loops.py` as kernels of NVIDIA Warp, with its closed-form inverse and its
approximate 3x3 SVD. Only the forward passes are written."""

from collections.abc import Callable, Sequence

import torch
import warp as wp
from torch import Tensor

from .loop_steps import MOTION

wp.config.log_level = wp.LOG_WARNING
wp.init()
wp.set_module_options({"enable_backward": False})

M42 = wp.types.matrix((4, 2), wp.float32)


@wp.kernel
def likelihoods(
    noises: wp.array(dtype=wp.vec2),
    tracks: wp.array2d(dtype=wp.vec2),
    F: wp.mat44,
    totals: wp.array(dtype=wp.float32),
) -> None:
    i = wp.tid()
    x = wp.vec4()
    P = wp.identity(n=4, dtype=wp.float32)
    total = wp.float32(0.0)
    for step in range(tracks.shape[1]):
        x = F * x
        P = F * P * wp.transpose(F) + noises[i][0] * wp.identity(n=4, dtype=wp.float32)
        S = wp.mat22(P[0, 0] + noises[i][1], P[0, 1], P[1, 0], P[1, 1] + noises[i][1])
        innovation = tracks[i, step] - wp.vec2(x[0], x[1])
        inverse = wp.inverse(S)
        seen = M42(P[0, 0], P[0, 1], P[1, 0], P[1, 1], P[2, 0], P[2, 1], P[3, 0], P[3, 1])
        gain = seen * inverse
        total -= 0.5 * (wp.dot(innovation, inverse * innovation) + wp.log(wp.determinant(S)))
        x += gain * innovation
        P -= gain * wp.transpose(seen)
        P = 0.5 * (P + wp.transpose(P))
    totals[i] = total


@wp.kernel
def forces(
    tetrahedra: wp.array2d(dtype=wp.int64),
    inverse_rests: wp.array(dtype=wp.mat33),
    vertices: wp.array(dtype=wp.vec3),
    totals: wp.array(dtype=wp.vec3),
) -> None:
    i = wp.tid()
    corners = tetrahedra[i]
    first = vertices[corners[0]]
    edges = wp.matrix_from_cols(
        vertices[corners[1]] - first, vertices[corners[2]] - first, vertices[corners[3]] - first
    )
    F = edges * inverse_rests[i]
    U, _S, V = wp.svd3(F)
    R = U * wp.transpose(V)
    each = -inverse_rests[i] * wp.transpose(2.0 * (F - R) + (wp.ddot(R, F) - 3.0) * R)
    wp.atomic_add(totals, corners[0], -(each[0] + each[1] + each[2]))
    for j in range(3):
        wp.atomic_add(totals, corners[j + 1], each[j])


def prepared(name: str, inputs: Sequence[Tensor]) -> Callable[[], list[Tensor]] | None:
    if name == "filter":
        kernel, shape, kind = likelihoods, inputs[0].shape[:1], wp.float32
        given = [*(wp.from_torch(x, dtype=wp.vec2) for x in inputs), wp.mat44(*MOTION.flatten().tolist())]
    elif name == "mesh":
        kernel, shape, kind = forces, inputs[2].shape, wp.vec3
        given = [
            wp.from_torch(x, dtype=y) for x, y in zip(inputs, (wp.int64, wp.mat33, wp.vec3), strict=True)
        ]
    else:
        return None

    def call() -> list[Tensor]:
        totals = torch.zeros(shape)
        wp.launch(kernel, len(inputs[0]), [*given, wp.from_torch(totals, dtype=kind)], device="cpu")
        return [totals]

    return call
