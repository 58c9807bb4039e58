"""`python -m torch_linalg_ext`: describes the installation, and checks a few ops against torch's.

`python -m torch_linalg_ext run [--report] script.py [args]` runs a script under `enable()`.
"""

import sys
import time
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from . import __version__, cpu_instruction_set, linalg
from ._cuda import nvrtc
from ._dispatch import native
from ._routing import runner

_BATCH, _SIZE = 4096, 4
_TOLERANCE = 1e-4  # relative to the largest entry; the matrices are float32 and well conditioned
_REPEATS = 3

# Takes our linalg or torch's, and positive definite matrices.
_Check = Callable[[ModuleType, Tensor], Tensor]


def _cholesky_gradient(module: ModuleType, A: Tensor) -> Tensor:
    A = A.detach().requires_grad_()
    return torch.autograd.grad(module.cholesky(A).sum(), A)[0]


# No result depends on an order or a sign that the two libraries choose differently.
_CHECKS: dict[str, _Check] = {
    "solve": lambda module, A: module.solve(A, A[..., :1] + 1),
    "inv": lambda module, A: module.inv(A),
    "det": lambda module, A: module.det(A),
    "cholesky": lambda module, A: module.cholesky(A),
    "qr": lambda module, A: module.qr(A).R,
    "eigh": lambda module, A: module.eigh(A).eigenvalues,
    "svd": lambda module, A: module.svd(A).S,
    "pinv": lambda module, A: module.pinv(A),
    "eig": lambda module, A: module.eig(A).eigenvalues.real.amax(-1),
    "cholesky + backward": _cholesky_gradient,
}


def _timed(check: _Check, module: ModuleType, A: Tensor) -> tuple[Tensor, float]:
    """The result, and the shortest of a few runs in milliseconds."""
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        result = check(module, A)
        if A.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return result, 1e3 * min(times)


def _compare(check: _Check, A: Tensor) -> tuple[bool, str]:
    """Whether our result is torch's, and the rest of the table's row."""
    try:
        actual, our_time = _timed(check, linalg, A)
    except RuntimeError as error:
        return False, f"  FAILED: {error}"
    # Some of torch's CUDA routines loop over the batch, so the reference always runs on the CPU.
    expected, torch_time = _timed(check, torch.linalg, A.cpu())
    difference = float((actual.cpu() - expected).abs().max() / expected.abs().max())
    passed = difference <= _TOLERANCE
    return passed, f"{our_time:9.3f}{torch_time:17.3f}{difference:12.1e}  {'ok' if passed else 'FAILED'}"


def _self_check(device: str) -> bool:
    X = torch.randn(_BATCH, _SIZE, _SIZE, generator=torch.Generator().manual_seed(0))
    A = (X @ X.mT + _SIZE * torch.eye(_SIZE)).to(device)
    print(f"\n{_BATCH} float32 {_SIZE}x{_SIZE} matrices on {device}")
    print(f"{'':20}{'ours (ms)':>9}{'torch, CPU (ms)':>17}{'difference':>12}")
    outcomes = []
    for name, check in _CHECKS.items():
        passed, row = _compare(check, A)
        print(f"{name:20}{row}")
        outcomes.append(passed)
    return all(outcomes)


def _describe_cuda() -> tuple[bool, str]:
    """Whether the CUDA kernels can run, and a line that says so."""
    backend = native.load_cuda()
    if isinstance(backend, str):
        return False, f"not loaded: {backend}"
    if not torch.cuda.is_available():
        return False, "loaded, but torch sees no GPU"
    if isinstance(verdict := native.gpus.verdict(torch.cuda.current_device()), str):
        return False, f"loaded, but not used: {verdict}"
    return (
        True,
        f"loaded ({torch.cuda.get_device_name()}; each is compiled by {nvrtc.find().name} on first use)",
    )


def _main() -> int:
    has_cuda, cuda = _describe_cuda()
    print(f"torch_linalg_ext  {__version__}")
    print(f"torch             {torch.__version__}")
    print(f"CPU kernels       {cpu_instruction_set()} (threads: {torch.get_num_threads()})")
    print(f"CUDA kernels      {cuda}")
    outcomes = [_self_check(device) for device in (("cpu", "cuda") if has_cuda else ("cpu",))]
    print("\nThe self-check passed." if all(outcomes) else "\nThe self-check FAILED.")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        runner.run(sys.argv[2:])
    elif sys.argv[1:]:
        print(f"usage: python -m torch_linalg_ext\n       {runner.USAGE}", file=sys.stderr)
        sys.exit(0 if sys.argv[1] in ("-h", "--help") else 2)
    else:
        sys.exit(_main())
