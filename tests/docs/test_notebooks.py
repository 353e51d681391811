"""Every notebook runs, at a reduced size, and draws a figure."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
LONG_RUNNING_NOTEBOOKS = {"hierarchical", "networks"}


def has_figure(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(
            path,
            id=path.stem,
            marks=[pytest.mark.optimised] * (path.stem in LONG_RUNNING_NOTEBOOKS),
        )
        for path in NOTEBOOKS
    ],
)
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXEL_QUICK", "1")
    notebook = nbformat.read(path, as_version=4)
    assert has_figure(notebook), "the notebook must be stored with its outputs"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert has_figure(notebook)
