"""The libraries that are measured, and how each is asked for each op.

Every library gets the same values in its own array type, converted before the clock starts. A function of a
matrix that a library lacks is assembled from its ``eigh`` or ``svd``, as its users do. Systems have one
right-hand side, and ``qr`` and ``svd`` are reduced. NumPy computes single precision in double, and has
neither derivatives nor triangular solves. JAX is jitted, and compiled before the clock starts.
"""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_linalg_ext

from .cases import OPS, Case, make_cotangents

Function = Callable[..., Any]

OURS = "ours"
JAX_THREADS = max(4, os.cpu_count() or 1)
POWER = 0.3  # matrix_powh's exponent in its op_db entry


@dataclass(frozen=True)
class Call:
    """A call that is ready to be timed. ``run`` returns every array that it makes."""

    run: Callable[[], Any]
    bytes_read: int


class UnsupportedError(Exception):
    """The library does not have this op, or its derivative."""


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def count_bytes(arrays: Any) -> int:
    return sum(getattr(array, "nbytes", 0) for array in as_list(arrays))


def adjoint(A: Any) -> Any:
    return A.conj().swapaxes(-1, -2)


def shared_functions(linalg: Any) -> dict[str, Function]:
    """The ops that every library spells alike."""
    direct = ["solve", "inv", "det", "slogdet", "cholesky", "qr"]
    iterative = ["eigh", "eigvalsh", "svdvals", "pinv", "eig", "eigvals"]
    functions = {name: getattr(linalg, name) for name in direct + iterative if hasattr(linalg, name)}
    return functions | {"svd": partial(linalg.svd, full_matrices=False)}


def assembled_functions(xp: Any, eigh: Function) -> dict[str, Function]:
    """The functions of matrices, written with the decompositions of the array library ``xp``."""

    def spectral(fn: Function, A: Any) -> Any:
        L, V = eigh(A)
        return (V * fn(L)[..., None, :]) @ adjoint(V)

    def polar(A: Any) -> Any:
        U, S, Vh = xp.linalg.svd(A, full_matrices=False)
        return U @ Vh, (adjoint(Vh) * S[..., None, :]) @ Vh

    def nearest_rotation(A: Any) -> Any:
        U, _, Vh = xp.linalg.svd(A)
        last = xp.arange(A.shape[-1]) == A.shape[-1] - 1
        reflects = xp.linalg.det(A) < 0
        return xp.where(reflects[..., None, None] & last, -U, U) @ Vh

    return {
        "matrix_sqrth": partial(spectral, xp.sqrt),
        "matrix_logh": partial(spectral, xp.log),
        "matrix_exph": partial(spectral, xp.exp),
        "matrix_powh": partial(spectral, lambda L: L**POWER),
        "apply_spectral": partial(spectral, xp.tanh),
        "polar": polar,
        "nearest_rotation": nearest_rotation,
        "isclose": xp.isclose,
        "allclose": xp.allclose,
    }


class Peer(ABC):
    """One library on one device."""

    name: str
    version: str
    runtime: str  # Whose threads and allocator it uses.
    functions: dict[str, Function]

    def __init__(self, device: str) -> None:
        self.device = device

    def function(self, op: str) -> Function:
        """The op itself, or its plain form where the library has no ``_ex`` form."""
        function = self.functions.get(op) or self.functions.get(op.removesuffix("_ex"))
        if function is None:
            raise UnsupportedError(f"no {op}")
        return function

    @abstractmethod
    def prepare(self, case: Case, operands: Sequence[Tensor]) -> Call: ...

    def wait(self) -> None:
        """Returns when all the work that was queued on the device is done."""
        if self.device == "cuda":
            torch.cuda.synchronize()


class Torch(Peer):
    name = runtime = "torch"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.version = str(torch.__version__)
        self.functions = {name: op.in_torch for name, op in OPS.items() if op.in_torch}

    def prepare(self, case: Case, operands: Sequence[Tensor]) -> Call:
        function = self.function(case.op)
        if case.direction == "forward":
            return Call(partial(function, *operands), count_bytes(operands))
        arguments = [x.detach().requires_grad_(x.is_floating_point() or x.is_complex()) for x in operands]
        leaves = [x for x in arguments if x.requires_grad]

        def forward() -> list[Tensor]:
            return [
                output for output in as_list(function(*arguments)) if output.requires_grad and output.numel()
            ]

        cotangents = make_cotangents(case.op, forward())

        def run() -> list[Tensor]:
            outputs = forward()
            return [*outputs, *torch.autograd.grad(outputs, leaves, cotangents)]

        return Call(run, count_bytes([*operands, *cotangents]))


class Ours(Torch):
    name = OURS

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.version = torch_linalg_ext.__version__
        self.functions = {name: op.ours for name, op in OPS.items()}


class NumPy(Peer):
    name = runtime = "numpy"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.xp = xp = importlib.import_module(self.name)
        self.version = xp.__version__
        self.functions = shared_functions(xp.linalg) | assembled_functions(xp, xp.linalg.eigh)
        self.functions["svdvals"] = partial(xp.linalg.svd, compute_uv=False)
        self.functions["assert_close"] = partial(xp.testing.assert_allclose, rtol=1.3e-6, atol=1e-5)

    def prepare(self, case: Case, operands: Sequence[Tensor]) -> Call:
        if case.direction != "forward":
            raise UnsupportedError("no derivatives")
        arrays = [self.xp.asarray(operand.cpu().numpy()) for operand in operands]
        return Call(partial(self.function(case.op), *arrays), count_bytes(arrays))


class CuPy(NumPy):
    name = runtime = "cupy"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        scipy_linalg = importlib.import_module("cupyx.scipy.linalg")
        self.functions["solve_triangular"] = partial(scipy_linalg.solve_triangular, lower=True)


class Jax(Peer):
    name = runtime = "jax"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        # By default JAX reserves most of the GPU's memory, which the other libraries need.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # A backward pass runs batched LAPACK calls side by side, and each waits for XLA's thread pool
        # from inside it. With two threads that deadlocks.
        os.environ.setdefault("PJRT_NPROC", str(JAX_THREADS))
        self.jax = jax = importlib.import_module("jax")
        self.version = jax.__version__
        jax.config.update("jax_enable_x64", True)
        try:
            self.target = jax.devices(device)[0]
        except RuntimeError as error:
            raise ImportError(f"it has no {device} backend") from error
        jnp, scipy_linalg = jax.numpy, importlib.import_module("jax.scipy.linalg")
        # Like the others, JAX reads one triangle when it is told not to symmetrize.
        eigh = partial(jnp.linalg.eigh, symmetrize_input=False)
        self.functions = shared_functions(jnp.linalg) | assembled_functions(jnp, eigh)
        self.functions |= {
            "eigh": eigh,
            "eigvalsh": lambda A: eigh(A)[0],
            "cholesky": partial(jax.lax.linalg.cholesky, symmetrize_input=False),
            "cholesky_solve": lambda B, L: scipy_linalg.cho_solve((L, True), B),
            "solve_triangular": partial(scipy_linalg.solve_triangular, lower=True),
        }

    def prepare(self, case: Case, operands: Sequence[Tensor]) -> Call:
        jax, function = self.jax, self.function(case.op)
        arrays = [jax.device_put(operand.cpu().numpy(), self.target) for operand in operands]
        if case.direction == "backward":
            function, arrays = self.with_backward(case.op, function, arrays)
        jitted = jax.jit(function)

        def run() -> Any:
            outputs = jitted(*arrays)
            for output in as_list(outputs):
                output.block_until_ready()
            return outputs

        return Call(run, count_bytes(arrays))

    def with_backward(self, op: str, function: Function, arrays: list[Any]) -> tuple[Function, list[Any]]:
        """A function of the operands and then the cotangents, which returns the outputs and the gradients."""
        jax, count = self.jax, len(arrays)
        if op.removesuffix("_ex") == "eig":
            function = partial(jax.lax.linalg.eig, compute_left_eigenvectors=False, enable_eigvec_derivs=True)

        def forward(*operands: Any) -> list[Any]:
            return as_list(function(*operands))

        def both(*arguments: Any) -> list[Any]:
            outputs, pull_back = jax.vjp(forward, *arguments[:count])
            return [*outputs, *pull_back(list(arguments[count:]))]

        outputs = [torch.tensor(jax.device_get(output)) for output in jax.jit(forward)(*arrays)]
        # JAX's complex cotangents are the conjugates of torch's.
        cotangents = [cotangent.numpy().conj() for cotangent in make_cotangents(op, outputs)]
        return both, [*arrays, *jax.device_put(cotangents, self.target)]


PEERS: dict[str, dict[str, Callable[[str], Peer]]] = {
    "cpu": {"torch": Torch, "jax": Jax, "numpy": NumPy},
    "cuda": {"torch": Torch, "jax": Jax, "cupy": CuPy},
}


def load_peers(names: Sequence[str], device: str) -> tuple[list[Peer], list[str]]:
    """Ours, then those of the named peers that can run; and a line for each that cannot."""
    peers: list[Peer] = [Ours(device)]
    notes = []
    for name in dict.fromkeys(names):
        if name not in PEERS[device]:
            notes.append(f"{name} is left out: it does not run on {device}.")
            continue
        try:
            peers.append(PEERS[device][name](device))
        except ImportError as error:
            notes.append(f"{name} is left out: {'it is not installed' if error.name == name else error}.")
    return peers, notes
