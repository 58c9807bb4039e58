"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_linalg_ext

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
@pytest.mark.costly(1)
def test_code_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    package_parent = Path(torch_linalg_ext.__file__).parents[1]
    script.write_text(f"import sys; sys.path.insert(0, {str(package_parent)!r})\n{code_of(page)}")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_every_function():
    reference = (ROOT / "docs/reference.md").read_text() + (ROOT / "docs/guide.md").read_text()
    names = {*torch_linalg_ext.__all__, *torch_linalg_ext.linalg.__all__} - {"linalg", "testing"}
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", reference)] == []
