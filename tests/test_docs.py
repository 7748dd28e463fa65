"""Every notebook, every snippet in the manual and the self-contained examples run."""

import os
import re
import runpy
import sys
import types
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from learnkit.precision import precision_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"(<!-- needs: [^\n]*-->\n)?```python\n(.*?)```", re.DOTALL)


def name_of(path):
    return path.name


@pytest.mark.parametrize("page", [page for page in PAGES if SNIPPET.search(page.read_text("utf-8"))], ids=name_of)
def test_the_snippets_of_a_page_run_in_order(page, monkeypatch):
    module = types.ModuleType("snippets")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for needs, code in SNIPPET.findall(page.read_text("utf-8")):
        compiled = compile(code, page.name, "exec")
        if not needs:  # The others need the user's own files or hardware.
            exec(compiled, vars(module))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel for all notebooks, since each would spend seconds on the same imports."""
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=400)
    with client.setup_kernel(cwd=tmp_path_factory.mktemp("kernel"), env=os.environ | {"PYTHONPATH": str(ROOT)}):
        yield client


# These two notebooks assert nothing about what they learn, and train for long only to draw good pictures.
SHORTER = {
    "05_segmentation.ipynb": {'(("train", 96), ("val", 16))': '(("train", 16), ("val", 4))'},
    "06_generative.ipynb": {"steps=3000": "steps=45", "valid_every=1000": "valid_every=15"},
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("nbs/*.ipynb")), ids=name_of)
def test_a_notebook_runs_cleanly_and_shows_no_figure_twice(path, client):
    client.nb = notebook = nbformat.read(path, 4)
    client.reset_execution_trackers()
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"import os; os.chdir({os.getcwd()!r})\n%reset -f"))
    for long, short in SHORTER.get(path.name, {}).items():
        assert any(long in cell.source for cell in notebook.cells)
        for cell in notebook.cells:
            cell.source = cell.source.replace(long, short)
    for i, cell in enumerate(notebook.cells):
        client.execute_cell(cell, i)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pictures = [output.data["image/png"] for output in outputs if "image/png" in output.get("data", {})]
    assert len(set(pictures)) == len(pictures)
    assert not any("<progress" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert not any("Traceback" in output.get("text", "") for output in outputs)


def test_the_demo_learns_and_writes_its_picture():
    learn = runpy.run_path(str(ROOT / "examples/digits.py"))["learn"]
    assert learn.precision == "fp16"
    assert learn.recorder.history[-1]["accuracy"] > 0.97
    assert Path("out/digits.png").read_bytes().startswith(b"\x89PNG")


def test_the_plain_loop_learns_in_half():
    script = runpy.run_path(str(ROOT / "examples/plain_loop.py"))
    assert script["accuracy"] > 0.9
    assert precision_of(script["model"]) == "fp16"
