"""Code in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re

import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.support import BACKEND, ROOT, only_on, slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The code of the other pages runs in `.ci/release`.
QUICK_PAGES = {"README", "own-routing", "custom-loop", "dynamic-routing"}
LEAST_ACCURACY = {"README": 0.9, "tutorial": 0.95, "class-head": 0.85, "own-routing": 0.85}
MODULES = [each.name for each in pkgutil.walk_packages(kc.__path__, "keras_capsules.")]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def can_run(block):
    """Code for another backend is left to the run on that backend."""
    imported = set(re.findall(r"^import (\w+)", block, re.MULTILINE))
    needed = {"tensorflow" if each == "onnxruntime" else each for each in imported}
    return needed & {"tensorflow", "jax", "torch"} <= {BACKEND}


@pytest.mark.parametrize(
    "page",
    [each if each.stem in QUICK_PAGES else slow(each) for each in filter(python_blocks, PAGES)],
    ids=lambda page: page.stem,
)
def test_page(page):
    """A page's blocks run in order, in one namespace."""
    namespace = {"__name__": "page"}
    for block in filter(can_run, python_blocks(page)):
        exec(compile(block, str(page), "exec"), namespace)
    if page.stem in LEAST_ACCURACY:
        is_right = namespace["scores"].argmax(-1) == namespace["data"].y_test
        assert is_right.mean() > LEAST_ACCURACY[page.stem]
    if page.stem == "README":
        assert namespace["report"].agreement >= 0.98
    if page.stem == "custom-loop":
        assert len(namespace["losses"]) == 20
        assert namespace["losses"][-1] < namespace["losses"][0] / 2
    if page.stem == "own-routing":
        routings = [each.routing for each in namespace["loaded"].layers[1:3]]
        assert [each.iterations for each in routings] == [3, 3]
        assert len({1.0, *(float(each.sharpness.numpy()) for each in routings)}) == 3


@pytest.mark.release
@only_on("tensorflow")
def test_docstrings():
    names = {"kc": kc, "keras": keras, "np": np}
    # That module needs JAX, which this environment need not have.
    modules = [importlib.import_module(name) for name in MODULES if not name.endswith(".on_jax")]
    results = [doctest.testmod(module, globs=names) for module in modules]
    assert sum(each.failed for each in results) == 0
    assert sum(each.attempted for each in results) > 20


@pytest.mark.parametrize("page", [*PAGES, ROOT / "export/README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [each for each in targets if not (page.parent / each).exists()] == []
