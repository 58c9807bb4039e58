"""Compares kornia's geometry and RoMa's functions under the backend of torch.compile with eager mode.

check_libraries.py runs it. Each function is compiled once, and called in float64 on a batch that has the size
of its matrices and on two others. Values, gradients and strides must agree. An argument selects by name.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import kornia.geometry as K
import roma
import torch
from torch import Tensor

import torch_linalg_ext

BATCHES = (3, 50, 37)
TOLERANCE = 1e-7  # relative to a tensor's largest entry

Maker = Callable[[int], Tensor]


def normal(*shape: int) -> Maker:
    return lambda batch: torch.randn(batch, *shape)


def near(center: Tensor, spread: float = 0.1) -> Maker:
    return lambda batch: center.double() + spread * torch.randn(batch, *center.shape)


def quaternion(batch: int) -> Tensor:
    return roma.random_unitquat(batch, dtype=torch.float64)


def rotation(batch: int) -> Tensor:
    return roma.random_rotmat(batch, dtype=torch.float64)


def pose(batch: int) -> Tensor:
    return roma.Rigid(rotation(batch), torch.randn(batch, 3)).to_homogeneous()


def image(batch: int) -> Tensor:
    """Of points in general position, in one of two views."""
    return torch.randn(12, 2, generator=torch.Generator().manual_seed(0)) + 0.1 * torch.randn(batch, 12, 2)


def unsigned(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a result whose sign is that of a singular vector."""
    return lambda *args: function(*args).square()


vector, points = normal(3), normal(7, 3)
camera, homography = near(torch.eye(3, 4), 0.3), near(torch.eye(3))
intrinsics = near(torch.tensor([[2.0, 0, 0.5], [0, 2, 0.5], [0, 0, 1]]), 0.02)
ahead, translation = near(torch.tensor([0.0, 0, 3]), 0.5), normal(3, 1)

CASES: dict[str, tuple[Any, ...]] = {}  # a function, and a maker for each argument


def add(home: Any, names: str, *makers: Maker, wrap: Any = None, **options: Any) -> None:
    for name in names.split():
        function = getattr(home, name)
        label = " ".join([f"{home.__name__.partition('.')[0]}.{name}", *map(str, options.values())])

        def call(*args: Tensor, function: Any = function) -> Any:
            return function(*args, **options)

        CASES[label] = (wrap(call) if wrap else call, *makers)


for solver in ("eigh", "svd", "cofactor"):
    add(K, "triangulate_points", camera, camera, image, image, solver=solver)
for solver in ("lu", "svd"):
    add(K, "find_homography_dlt", image, image, solver=solver)
add(K, "find_fundamental", image, image, wrap=unsigned)
add(K, "sampson_epipolar_distance symmetrical_epipolar_distance", image, image, normal(3, 3))
add(K, "symmetric_transfer_error oneway_transfer_error", image, image, homography)
add(K, "compute_correspond_epilines", image, normal(3, 3))
add(K, "normalize_points convert_points_to_homogeneous", image)
add(K, "convert_points_from_homogeneous", points)
add(K, "transform_points", pose, points)
add(K, "compose_transformations relative_transformation", pose, pose)
add(K, "inverse_transformation", pose)
add(K, "essential_from_Rt relative_camera_motion", rotation, translation, rotation, translation)
add(K, "essential_from_fundamental fundamental_from_essential", normal(3, 3), intrinsics, intrinsics)
add(K, "fundamental_from_projections", camera, camera)
add(K, "projection_from_KRt", intrinsics, rotation, translation)
add(K, "project_points", ahead, intrinsics)
add(K, "unproject_points", normal(2), near(torch.tensor([3.0])), intrinsics)
add(K, "axis_angle_to_rotation_matrix axis_angle_to_quaternion cross_product_matrix", vector)
add(K, "rotation_matrix_to_quaternion rotation_matrix_to_axis_angle", rotation)
add(K, "quaternion_to_rotation_matrix quaternion_to_axis_angle quaternion_exp_to_log", quaternion)
add(K, "get_perspective_transform", *[near(torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]]))] * 2)
add(K, "get_rotation_matrix2d", normal(2), normal(), normal(2))
add(K, "invert_affine_transform", near(torch.eye(2, 3)))
add(roma, "special_procrustes procrustes rotmat_inverse", normal(3, 3))
add(roma, "special_gramschmidt", normal(3, 2))
add(roma, "symmatrixvec_to_unitquat", normal(10), wrap=unsigned)
add(roma, "rotvec_to_rotmat rotvec_to_unitquat", vector)
add(roma, "unitquat_to_rotmat unitquat_to_rotvec quat_inverse quat_normalize", quaternion)
add(roma, "rotmat_to_unitquat rotmat_to_rotvec rotmat_cosine_angle", rotation)
add(roma, "rotmat_geodesic_distance", rotation, rotation)
add(roma, "quat_product unitquat_geodesic_distance", quaternion, quaternion)
add(roma, "quat_action", quaternion, vector)
add(roma, "rotvec_geodesic_distance", vector, vector)
add(roma, "rigid_points_registration rigid_vectors_registration", points, points)
CASES["roma.euler_to_rotmat"] = (lambda angles: roma.euler_to_rotmat("xyz", angles), vector)
CASES["roma.rotmat_to_euler"] = (lambda R: roma.rotmat_to_euler("xyz", R), rotation)
CASES["roma.unitquat_slerp"] = (
    lambda p, q: roma.unitquat_slerp(p, q, torch.linspace(0, 1, 3)),
    quaternion,
    quaternion,
)


def outcome(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
    learned = [x.clone().requires_grad_() for x in inputs]
    result = function(*learned)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    torch.manual_seed(1)
    loss = sum((y * torch.randn(y.shape)).nansum() for y in outputs)
    return outputs, torch.autograd.grad(loss, learned, materialize_grads=True)


def strides(x: Tensor) -> list[int]:
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def difference(function: Callable[..., Any], compiled: Callable[..., Any], inputs: Sequence[Tensor]) -> str:
    actual, expected = outcome(compiled, inputs), outcome(function, inputs)
    for kind, ours, theirs in zip(("an output", "a gradient"), actual, expected, strict=True):
        for x, y in zip(ours, theirs, strict=True):
            bound = TOLERANCE * max(float(y.detach().nan_to_num().abs().max()), 1)
            if x.shape != y.shape or not torch.allclose(x, y, rtol=0, atol=bound, equal_nan=True):
                return f"{kind} differs"
    return "" if list(map(strides, actual[0])) == list(map(strides, expected[0])) else "strides differ"


def main(word: str = "") -> int:
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    fused = failures = 0
    for name, (function, *makers) in ((name, case) for name, case in CASES.items() if word in name):
        torch.compiler.reset()
        compiled, faults = torch.compile(function, backend="torch_linalg_ext"), []
        for batch in BATCHES:
            torch.manual_seed(batch)
            with torch_linalg_ext.report() as report:
                if fault := difference(function, compiled, [make(batch) for make in makers]):
                    faults.append(f"{fault.upper()} at batch {batch}")
        ops = sum(len(region.ops) for region in report.regions)
        counts = f"{ops} ops in {len(report.regions)} regions, {len(report.boundaries)} boundaries"
        print("; ".join([f"{name}: {counts}", *faults]), flush=True)
        fused, failures = fused + bool(ops), failures + bool(faults)
    print(f"compiled: {fused} functions have fused regions, and {failures} differ from eager mode")
    return 0 if fused and not failures else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
