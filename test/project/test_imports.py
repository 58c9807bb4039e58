"""Imports run one way, and torch's private names stand in one file."""

import ast
import graphlib
import re
from pathlib import Path

import torch_linalg_ext

PACKAGE = Path(torch_linalg_ext.__file__).parent
# Each may import only those before it, as in docs/architecture.md.
FOLDERS = "_dispatch _cuda _fallbacks _formulas _ops _routing _fuse _optimize _backend"
ORDER = [*FOLDERS.split(), "linalg", "optimize", "distributed", "", "testing", "__main__"]


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__").rstrip(".")


TREES = {name_of(path): (path, ast.parse(path.read_text())) for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Of the package's own modules, also inside functions and for type checkers."""
    path, tree = TREES[module]
    folders = path.relative_to(PACKAGE).parts[:-1]
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = [*folders[: len(folders) + 1 - node.level], *filter(None, [node.module])]
            names = [".".join([*source, alias.name]) for alias in node.names]
            found |= {name if name in TREES else ".".join(source) for name in names}
    return found - {module} - ({"testing"} if module == "" else set())  # which loads on first use


def test_each_folder_imports_only_earlier_ones():
    def rank(module):
        return ORDER.index(module.partition(".")[0])

    assert [(user, used) for user in TREES for used in imports_of(user) if rank(used) > rank(user)] == []


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter({module: imports_of(module) for module in TREES}).static_order())
    assert order.index("_dispatch.autograd") < order.index("_dispatch.primitive")


def private_names_in(tree):
    def is_private(word):
        return word.startswith("_") and not word.endswith("__")

    for node in ast.walk(tree):
        text = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom) else ""
        words = [word for word in re.split(r"[ .,]+", text) if word not in ("from", "import")]
        is_torchs = words[0] == "torch" and words[1:2] != ["ops"] and all(map(str.isidentifier, words))
        if is_torchs and any(map(is_private, words)):
            yield text


def test_private_names_of_torch_stand_in_one_place():
    found = {module: sorted(private_names_in(tree)) for module, (_, tree) in TREES.items()}
    assert found.pop("_dispatch.private")
    # The testing kit is built on torch's own OpInfo.
    assert {module: names for module, names in found.items() if names and "_op_db" not in module} == {}
