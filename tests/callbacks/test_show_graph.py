import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

import learnkit
from learnkit.callbacks import ShowGraphCallback
from tests.helpers import learner

CELLS = [
    """
from learnkit import accuracy
from learnkit.callbacks import ShowGraphCallback, show_graph
from tests.helpers import learner

show_graph.REDRAW = 0
learn = learner(metrics={"<b>": accuracy}, cbs=ShowGraphCallback).to_fp16()
learn.fit(1)
""",
    "learn.lr_find(num_it=20)",
    "learn.validate();",
]


def test_a_notebook_gets_one_plot_that_is_redrawn_in_place():
    updates = []

    class Client(NotebookClient):
        def process_message(self, message, *rest):
            updates.append(message["msg_type"] == "update_display_data" and "image/png" in message["content"]["data"])
            return super().process_message(message, *rest)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    Client(notebook).execute(env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])})
    shown = [[output.get("data", {}) for output in cell.outputs] for cell in notebook.cells]
    assert [sum("image/png" in data for data in cell) for cell in shown] == [1, 1, 0]
    assert sum(updates) >= 4
    (table,) = (data["text/html"] for data in shown[0] if "text/html" in data)
    assert "&lt;b&gt;" in table and "<b>" not in table


def test_a_script_draws_nothing(monkeypatch):
    monkeypatch.delattr(learnkit.display.plots, "draw_losses")
    learn = learner()
    learn.fit(1, cbs=ShowGraphCallback)
    assert len(learn.recorder.history) == 1
