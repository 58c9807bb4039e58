"""What was written against a release, or stored with it, keeps working. released/ has the snapshots."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from released import fused_program, program, snapshot
from torch.testing import assert_close

import torch_linalg_ext

RELEASED = Path(__file__).parents[1] / "released"


def describe(arguments):
    return [(x.name, str(x.type), x.kwarg_only, x.has_default_value(), x.default_value) for x in arguments]


@pytest.mark.parametrize("kind", [snapshot.functions, snapshot.schemas])
def test_everything_public_is_in_a_snapshot(kind):
    assert snapshot.missing(kind) == [], "run `PYTHONPATH=. python test/released/snapshot.py`"


@pytest.mark.parametrize(
    "text", snapshot.stored(snapshot.schemas), ids=lambda text: text[18:].partition("(")[0]
)
def test_a_schema_gains_only_defaulted_arguments(text):
    old = torch._C.parse_schema(text)
    packet = getattr(torch.ops.torch_linalg_ext, old.name.partition("::")[2])
    new = getattr(packet, old.overload_name or "default")._schema
    assert describe(new.arguments[: len(old.arguments)]) == describe(old.arguments)
    assert all(x.has_default_value() for x in new.arguments[len(old.arguments) :])
    assert describe(new.returns) == describe(old.returns)


@pytest.mark.parametrize("text", snapshot.stored(snapshot.functions), ids=lambda text: text.partition("(")[0])
def test_a_function_gains_only_defaulted_arguments(text):
    name, _, parameters = text.partition("(")
    found = attrgetter(name)(torch_linalg_ext)
    if not parameters:  # a class, a module or a constant, which need only exist
        return
    old = inspect.signature(eval(f"lambda {parameters[:-1]}: None")).parameters
    new = inspect.signature(found).parameters
    assert [(x.name, x.kind, x.default) for x in new.values() if x.name in old] == [
        (x.name, x.kind, x.default) for x in old.values()
    ]
    positional = [key for key, x in old.items() if x.kind not in (x.KEYWORD_ONLY, x.VAR_KEYWORD)]
    assert list(new)[: len(positional)] == positional
    assert all(x.default is not x.empty for key, x in new.items() if key not in old)


def by_torch(A, P):
    def matrix_function(name):
        L, V = torch.linalg.eigh(P)
        return V * getattr(L, name)()[..., None, :] @ V.mT

    return program.calls(torch.linalg, A, P, matrix_function)


@pytest.mark.parametrize("name", ["exported", "decomposed"])
def test_a_program_exported_by_the_release_runs_and_differentiates(name):
    module = torch.export.load(RELEASED / f"{name}.pt2").module()
    A, P = (x.requires_grad_() for x in program.inputs())
    shared, own, polar, eigh = module(A, P)
    expected = by_torch(A, P)
    assert_close(shared, expected)
    identity = torch.eye(3).expand_as(P).double()
    assert_close(own[:3], [P @ P, torch.linalg.solve(P, A), identity])
    assert_close(own[3:], [torch.isclose(A, A.mT), torch.complex(A, P), torch.polar(A, P)])
    assert_close((polar.U, polar.H, eigh.eigenvalues), (identity, P, torch.linalg.eigvalsh(P)))
    assert not eigh.info.any()
    assert_close(*(torch.autograd.grad(sum(y.sin().sum() for y in ys), (A, P)) for ys in (shared, expected)))


def test_a_fused_program_of_version_1_runs_and_differentiates():
    exported = torch.export.load(RELEASED / "fused.pt2")
    (text,) = [node.args[1] for node in exported.graph.nodes if "_fused" in str(node.target)]
    assert json.loads(text)["version"] == 1
    module, (x, P, i) = exported.module(), fused_program.inputs(21)
    learned = x.requires_grad_(), P.requires_grad_(), module.weight
    actual = module(x, P, i)
    expected = torch.vmap(fused_program.item, (0, 0, 0, None))(x, P, i, module.weight)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad((y * z).sum(), learned) for y, z, _ in (actual, expected)))


# Prints a compiled gradient of inv. Its formula is replaced by one that needs no generated code.
COMPILED_GRADIENT = """
import torch
from torch_linalg_ext import linalg
A = torch.tensor([[2.0]], requires_grad=True)
torch.compile(linalg.inv, fullgraph=True)(A).backward(torch.tensor([[3.0]]))
print(A.grad.item())
"""
FORMULA = """
_Inv.spares_unused = False
_Inv.vjp = lambda self, call, g: (mm(g, {}),)
"""


@pytest.mark.costly(0)
def test_the_compilers_cache_does_not_serve_an_old_formula(tmp_path):
    package = shutil.copytree(Path(torch_linalg_ext.__file__).parent, tmp_path / "torch_linalg_ext")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}
    source = package / "_ops" / "solve.py"
    text = source.read_text()

    def gradient(factor):
        source.write_text(text + FORMULA.format(factor))
        command = [sys.executable, "-c", COMPILED_GRADIENT]
        return float(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert (gradient("g"), gradient("call.saved[0]")) == (9, 1.5)
