import gc
import io
import weakref
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from matplotlib.text import Text
from nbclient import NotebookClient

import learnkit
from learnkit.data import DataLoaders, Mask
from learnkit.display.results import results_figure

NAMES = ["$5_$", "<b>", "_c"]
IMAGES, LABELS = torch.rand(4, 3, 8, 10), torch.tensor([0, 1, 2, 0])


def draw(x, y, probs, rows=range(4), labelled=True, **options):
    dls = DataLoaders.from_arrays(x, y, valid_pct=0, normalize=True, **options)
    *xb, y = dls.train.take(list(rows))
    fig = results_figure(dls, dls.target_for(None), tuple(xb), y if labelled else None, probs)
    fig.savefig(io.BytesIO(), dpi=30)
    return fig


def texts(fig):
    return [text.get_text() for text in fig.findobj(Text)]


def test_images_are_denormalized_and_wrong_answers_marked():
    fig = draw(IMAGES, LABELS, torch.eye(3)[[0, 1, 1, 0]], vocab=NAMES)
    np.testing.assert_allclose(fig.axes[1].images[0].get_array(), IMAGES[1].permute(1, 2, 0), atol=1e-5)
    assert fig.axes[0].get_title() == "target: $5_$\npredicted: $5_$ (1.00)"
    assert ["✗" in ax.get_title() for ax in fig.axes] == [False, False, True, False]
    unlabelled = draw(IMAGES, LABELS, torch.eye(3)[LABELS], labelled=False, vocab=NAMES)
    assert unlabelled.axes[1].get_title() == "predicted: <b> (1.00)"


def test_a_class_has_its_legends_colour_in_every_figure():
    masks = torch.tensor([0, 2, 2, 2]).view(4, 1, 1).repeat(1, 8, 10)
    masks[:, :2] = 255
    probs = F.one_hot(torch.full_like(masks, 2)).movedim(-1, 1).float()
    full, part = (draw(IMAGES, masks, probs[rows], rows, target=Mask(NAMES, 255)) for rows in ([0, 1], [1]))
    colours, fewer = (
        {text.get_text(): patch.get_facecolor()[:3] for text, patch in zip(key.texts, key.legend_handles, strict=True)}
        for key in (full.legends[0], part.legends[0])
    )
    assert list(colours) == ["$5_$", "_c", "ignored"]
    assert fewer["_c"] == colours["_c"] != colours["$5_$"]
    np.testing.assert_allclose(part.axes[1].images[0].get_array()[-1, -1], colours["_c"], atol=1e-6)
    assert [full.axes[i].get_xlabel() for i in (3, 7)] == ["100.0% wrong", "0.0% wrong"]


def test_pictures_stand_side_by_side_on_one_scale():
    fig = draw(IMAGES, IMAGES, IMAGES / 2)
    assert [ax.get_title() for ax in fig.axes[:3]] == ["input", "target", "prediction"]
    np.testing.assert_allclose(fig.axes[2].images[0].get_array(), IMAGES[0].permute(1, 2, 0) / 2, atol=1e-6)


def test_a_table_shows_raw_values_under_their_names():
    table = pd.DataFrame({"$rooms_$": [0.0, 3, 4, 17], "year": [1999.0, 2049, 2001, 2002]})
    prices = torch.tensor([450_000.0, 70_000, 1000.3, 2049])
    fig = draw(table, prices, prices[:, None] + 1)
    assert {"$rooms_$", "0", "17", "1999", "450,000", "450,001", "1000.3"} <= set(texts(fig))
    assert torch.equal(torch.tensor(fig.axes[1].collections[0].get_offsets().data[:, 0]).float(), prices)


@pytest.mark.parametrize("x", [torch.rand(4, 5), torch.rand(4, 2, 50), torch.rand(4, 8, 8), torch.randint(9, (4, 20))])
def test_several_labels_with_any_input(x):
    probs = torch.tensor([[0.9, 0.8], [0.1, 0.1], [0.9, 0.1], [0.9, 0.1]])
    shown = "\n".join(texts(draw(x, [["a", "b"], [], ["b"], ["a"]], probs)))
    assert (shown.count("✗"), shown.count("a, b"), shown.count("(none)")) == (1, 2, 2)


def test_show_batch_piles_up_no_figures_and_needs_no_known_target():
    before = plt.get_fignums()
    fig = DataLoaders.from_arrays(IMAGES, torch.tensor([0.0, 1, 1, 0]), valid_pct=0).show_batch(max_n=3)
    assert len(fig.axes) == 3
    gone = weakref.ref(fig)
    del fig
    gc.collect()
    assert gone() is None and plt.get_fignums() == before


def test_a_figure_appears_once_in_a_notebook():
    cells = {
        f"import sys; sys.path.insert(0, {str(Path(learnkit.__file__).parents[1])!r})\n"
        "from learnkit.display.figures import new_figure, finish\n"
        "def plot():\n    fig = new_figure(figsize=(1, 1)); fig.subplots(); return finish(fig)": 0,
        "plot()": 1,
        "fig = plot()\nprint('after')": 1,
        "fig": 1,
        "plot()\nplot()": 2,
        "%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.close(plt.figure())\nplot()": 1,
        "fig = plot()\nfig.suptitle('edited')\nfig": 1,
    }
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=200).execute()
    shown = [[out for out in cell.outputs if out.output_type != "stream"] for cell in notebook.cells]
    assert [len(outputs) for outputs in shown] == list(cells.values())
    assert all("image/png" in out.data for outputs in shown for out in outputs)
