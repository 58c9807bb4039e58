"""What the primitives of eigh, svd and eig share, with and without their vectors."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.autograd import Call
from .._dispatch.failure import ANY_PHASE, MASKED, QUIET, Fallible, Policy
from .._dispatch.inspection import is_capturing
from .._dispatch.kernel import OMIT_CLEAN_INFO, Kernel, Tensors
from .._dispatch.operator import Run
from .spectrum import phase_error
from .ties import WARN_IF_TIED, is_worth_reading


def warns(call: Call) -> bool:
    """Whether this call's derivatives warn of ties."""
    return call.options[-2:] != QUIET


def fused_backward(
    kernel: Kernel, flags: int, checked_op: str, warning: str, outputs: Tensors, cotangents: Tensors
) -> Tensors | None:
    """The gradients from a kernel, if the plan has one. The phase is checked if `checked_op` has a name, and
    ties are warned of if there is a `warning`."""
    first = outputs[0]
    check = bool(checked_op) and first.is_complex() and not is_capturing(first)
    report = bool(warning) and is_worth_reading(first)
    flags |= kernel.bits["check_phase"] * check | kernel.bits["report_ties"] * report | OMIT_CLEAN_INFO
    results = kernel(flags, *outputs, *cotangents)
    if results is None:
        return None
    if check and results[-1] is not None and results[-1].any():
        raise phase_error(checked_op)
    if report and results[-2].any():
        WARN_IF_TIED.compute(results[-2], warning)
    return results[: -1 - report]


def first_info(policy: Policy, earlier: Tensor, later: Tensor) -> Tensor:
    """The `info` of a function of a decomposition. Only an _ex form returns it."""
    return torch.where(earlier != 0, earlier, later) if policy[1] == MASKED else later


class Decomposition(Fallible):
    position: ClassVar[int] = 0  # of the values among the outputs

    def values_jvp(self, call: Call, dA: Tensor) -> Tensor:
        """The values' part of `jvp`."""
        raise NotImplementedError


class ValuesOnly(Fallible):
    """The values of a decomposition. Its vectors are computed only when a derivative needs them."""

    saved_ranks = (2,)

    def __init__(self, whole: Decomposition) -> None:
        self.whole = whole
        super().__init__()

    def whole_options(self, *options: Any) -> tuple[Any, ...]:
        """The decomposition's arguments between A and the policy, given this primitive's."""
        return ()

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def _whole_call(self, call: Call) -> Call:
        # Only a second derivative differentiates this decomposition, and then it warns of ties.
        options = self.whole_options(*call.options[:-2])
        outputs = self.whole(*call.saved, *options, *(("", MASKED) if warns(call) else QUIET))
        return call._replace(saved=self.whole.save(call.saved, outputs), options=(*options, *QUIET))

    def _cotangents(self, g: Tensor) -> list[Tensor | None]:
        return [g if i == self.whole.position else None for i in range(len(self.whole.output_ranks))]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        return (self.whole.values_jvp(self._whole_call(call), dA),)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        whole, cotangents = self._whole_call(call), self._cotangents(g)
        fused = self.whole.fused_vjp(whole, *cotangents) if call.unwatched else None
        return fused or self.whole.vjp(whole, *cotangents)

    def values(self, run: Run, A: Tensor, policy: Policy) -> Any:
        return self.with_info(run, A, policy)[0]

    def with_info(self, run: Run, A: Tensor, policy: Policy, *options: Any) -> Tensors:
        """The values and `info`, from the whole decomposition at once if a backward pass is known to need it.
        Forward mode would differentiate its vectors too."""
        if policy[1] != MASKED:
            policy = policy[0], ANY_PHASE
        if A.requires_grad and torch.is_grad_enabled() and not private.in_dual_level():
            outputs = run(self.whole, A, *self.whole_options(*options), *policy)
            return outputs[self.whole.position], outputs[-1]
        return run(self, A, *options, *policy)
