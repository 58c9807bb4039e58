"""The body of a loop, whose one graph must stand for every step."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._dispatch import private
from ..graph import Graph, Slot
from ..limits import Unsupported
from ..suspension import suspended
from .guard import GuardWriter
from .recorder import Recorder
from .surroundings import Surroundings
from .watch import watching


def repeated(
    recorder: Recorder,
    step: Callable[[list[Tensor]], Sequence[Tensor]],
    slots: Sequence[Slot],
    functions: Sequence[Any],
) -> tuple[Graph, list[Tensor]]:
    """As `Recorder.nested`. `functions` are the user's that the step calls. They must leave all that they can
    reach as it was, except in a first step that has the same graph as the second."""
    runs, backwards = [], len(recorder.session.backwards)
    for _ in range(2):
        del recorder.session.backwards[backwards:]
        with private.disable_torch_function():
            seen = Surroundings(functions, ["the body"] * len(functions), GuardWriter())
        with watching(seen):
            graph, closed = recorder.nested(step, slots)
        with suspended():
            change, constants = seen.changes.first(), recorder.session.constants
            held = [repr(x.tolist()) if id(x) in constants else id(x) for x in closed]
        runs.append(((graph.stored, held), closed))
        if seen.volatile or runs[-1][0] != runs[0][0]:
            break
        if change is None:
            return graph, closed
        cause = f"it changes {change.text}"
    raise recorder.refuse(
        Unsupported(
            f"the steps of a loop may differ, because {seen.volatile or cause}",
            "carry what changes, and do the rest before the loop",
        )
    )
