"""The package's public names and op schemas. Running this file adds the new ones to the lists beside it."""

import inspect
from operator import attrgetter
from pathlib import Path

import torch

import torch_linalg_ext

FOLDER = Path(__file__).parent


def _described(name):
    found = attrgetter(name)(torch_linalg_ext)
    if not inspect.isfunction(found):
        return name
    parameters = inspect.signature(found).parameters.values()
    return f"{name}{inspect.Signature([x.replace(annotation=x.empty) for x in parameters])}"


def functions():
    modules = {f"{name}.": getattr(torch_linalg_ext, name) for name in ("linalg", "optimize", "testing")}
    modules[""] = torch_linalg_ext
    return [_described(prefix + name) for prefix, module in modules.items() for name in module.__all__]


def schemas():
    return [str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("torch_linalg_ext::")]


def stored(kind):
    return (FOLDER / f"{kind.__name__}.txt").read_text().splitlines()


def missing(kind):
    known = {text.partition("(")[0] for text in stored(kind)}
    return [text for text in kind() if text.partition("(")[0] not in known]


if __name__ == "__main__":
    for kind in (functions, schemas):
        lines = sorted([*stored(kind), *missing(kind)])
        (FOLDER / f"{kind.__name__}.txt").write_text("".join(f"{line}\n" for line in lines))
