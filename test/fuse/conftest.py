import types

import pytest
from conftest import PATHS, CodePath

from torch_linalg_ext._dispatch import plan
from torch_linalg_ext._fuse import program
from torch_linalg_ext._fuse.tracing import history


@pytest.fixture(
    params=[CodePath("simulator") if path.emulated else path for path in PATHS], ids=lambda path: path.name
)
def backend(request):
    """An instruction set's tape; the generated code, on the host; and that code on a GPU."""
    path = request.param
    with plan.forced(path.name if path.device == "cpu" else None):
        yield path


@pytest.fixture(autouse=True)
def no_earlier_traces(monkeypatch):
    monkeypatch.setattr(history, "_histories", {})
    monkeypatch.setattr(program.PROGRAMS, "_kept", {})


@pytest.fixture
def counts(monkeypatch):
    """How many functions have been traced, and how many programs lowered."""
    found = types.SimpleNamespace(traces=0, lowerings=0)

    def count(module, name, field):
        original = getattr(module, name)

        def counted(*args, **kwargs):
            setattr(found, field, getattr(found, field) + 1)
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    count(history, "trace", "traces")
    count(program, "lower", "lowerings")
    return found
