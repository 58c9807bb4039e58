"""What each backend is made of: its translation units, and their compiler flags."""

from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "csrc"

X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
}
# Kernels are vectorized by hand. Their loops must unroll completely where the sizes are constants.
_KERNEL = ["-O2", "-ffp-contract=fast", "-fno-tree-vectorize"]
# Unaligned, the same loops are a tenth faster or slower on Skylake as the linker happens to place them.
_ALIGNED = ["-falign-functions=64", "-falign-loops=32"]
_GCC = [
    "-fpeel-loops",
    "--param=max-completely-peeled-insns=4000",
    "--param=max-peel-branches=256",
    "-Wno-maybe-uninitialized",
    "-Wno-uninitialized",  # GCC 12 warns about its own AVX-512 header
]
# Clang takes a pack's store to alias the sizes and strides, unless inlining has put those in registers.
_CLANG = ["-fno-slp-vectorize", "-mllvm", "-inline-threshold=2000", "-mllvm", "-unroll-runtime=false"]
_CLANG += ["-Wno-pass-failed"]  # TLE_UNROLL also marks loops whose bounds are not constants
# A register of the tape holds values of any type, and its loops over items are left to the vectorizer.
_TAPE = ["-O2", "-ffp-contract=fast", "-fno-strict-aliasing", "-ftree-vectorize"]
# isclose rounds as torch.isclose does, so its products must not be fused.
_COMPARE = ["-O3", "-ffp-contract=off"]

# Kernels with algorithms in common share a unit, where those compile once. This only shortens a full build:
# a kernel that is not listed has a unit of its own, so adding one compiles nothing else.
_SHARING = {
    "lu": "adjugate det inv inv_backward lu_factor lu_factor_backward lu_permute lu_solve "
    "lu_solve_backward lu_unpack solve solve_adjoint solve_backward",
    "triangular": "cholesky cholesky_backward cholesky_inverse cholesky_inverse_backward "
    "cholesky_with_jitter solve_triangular solve_triangular_backward",
    "products": "congruence matmul matrix_exp matrix_exp_frechet matrix_function_backward "
    "sampled_differences weigh weighted_in_basis",
    "qr": "lstsq lstsq_in_any_units qr qr_backward",
    "svd": "pinv pinv_backward polar_backward polar_factors svd svd_backward",
    "eigh": "eigh eigh_backward generalized_eigh generalized_eigh_backward hermitian_turns matrix_function",
    "eig": "complex_schur eig eig_backward general_turns",
    "schur": "schur_growth schur_log schur_sqrt schur_sylvester sylvester",
}


@dataclass
class Unit:
    name: str
    source: Path  # if relative, `text` is written there, in the build's directory
    flags: list[str]
    text: str = ""


_FIBER = Unit("emulator/fiber", SOURCES / "emulator/fiber.cpp", ["-O2"])


def _groups(merged: bool) -> dict[str, list[str]]:
    """The kernels of each unit. `merged` makes one unit of all that _SHARING lists."""
    kernels = sorted(path.stem for path in (SOURCES / "kernels").glob("*.h"))
    shared = {
        f"{topic}-group": [kernel for kernel in names.split() if kernel in kernels]
        for topic, names in _SHARING.items()
    }
    listed = [kernel for group in shared.values() for kernel in group]
    alone = {kernel: [kernel] for kernel in kernels if kernel not in listed}
    return ({"all-groups": listed} if merged else shared) | alone


def _kernel_units(name: str, header: str, flags: list[str], *, merged: bool = False) -> list[Unit]:
    """Units that compile all of csrc/kernels for a backend's header."""
    units = []
    for label, group in _groups(merged).items():
        lines = [
            f'#include "{header}"',
            *(f'#include "kernels/{kernel}.h"' for kernel in group),
            "namespace tle {",
            *(f"TLE_COMPILE({kernel.title().replace('_', '')}, {kernel});" for kernel in group),
            "}\n",
        ]
        stem = f"{name}/{label}"
        units.append(Unit(stem, Path(f"{stem}.cpp"), flags, "\n".join(lines)))
    return units


def matrix_units(name: str, *, is_gcc: bool, unrolled: bool) -> list[Unit]:
    """The matrix kernels for an instruction set, and their driver. These need nothing of torch."""
    plain = _KERNEL + _ALIGNED + X86_FLAGS.get(name, [])
    flags = plain + (_GCC if is_gcc else _CLANG)
    unrolling = [*flags, f"-DTLE_UNROLLED={unrolled:d}"]
    folder = "unrolled" if unrolled else "not_unrolled"
    return [
        *_kernel_units(f"{name}/looped", "cpu/looped.h", flags),
        *_kernel_units(f"{name}/{folder}", "cpu/unrolled.h", unrolling, merged=not unrolled),
        Unit(f"{name}/driver", SOURCES / "cpu/driver.cpp", flags),
        Unit(f"{name}/transfer", SOURCES / "cpu/transfer.cpp", plain),
    ]


def cpu_units(name: str, *, is_gcc: bool, unrolled: bool) -> list[Unit]:
    isa = X86_FLAGS.get(name, [])
    return [
        *matrix_units(name, is_gcc=is_gcc, unrolled=unrolled),
        Unit(f"{name}/tape", SOURCES / "tape/cpu.cpp", _TAPE + _ALIGNED + isa + (_GCC if is_gcc else [])),
        Unit(f"{name}/compare", SOURCES / "cpu/compare.cpp", _COMPARE + isa),
    ]


def emulator_units(*, is_gcc: bool) -> list[Unit]:
    flags = ["-O1", *(["-Wno-maybe-uninitialized"] if is_gcc else ["-Wno-pass-failed"])]
    return [
        *_kernel_units("emulator/kernels", "emulator/kernel.h", flags),
        Unit("emulator/fibers", SOURCES / "emulator/fibers.cpp", ["-O2"]),
        _FIBER,
        Unit("emulator/compare", SOURCES / "emulator/compare.cpp", ["-O1", "-ffp-contract=off"]),
    ]


def launcher_units(*, simulated: bool) -> list[Unit]:
    """The host's side of the GPU's kernels, over NVIDIA's driver or over the simulator's."""
    files = [f"launcher/{name}" for name in ("context", "driver", "functions", "recipes", "trial")]
    files += (
        ["simulator/driver", "simulator/grid", "simulator/platform"] if simulated else ["launcher/platform"]
    )
    return [
        *_kernel_units("launcher/kernels", "launcher/kernel.h", ["-O2"], merged=True),
        *(Unit(name, SOURCES / f"{name}.cpp", ["-O2"]) for name in files),
        *[_FIBER] * simulated,
    ]
