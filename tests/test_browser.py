import nbformat
import pytest

from tests.jupyter_lab import command, jupyter_lab

CELLS = [
    """
import time, torch
from learnkit import *
from tests.helpers import at
x, y = torch.rand(400, 1, 8, 8), torch.randint(2, (400,))
dls = DataLoaders.from_arrays(x, y, bs=8, vocab=["$5_$", "<b>"])
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
learn = Learner(dls, model, metrics={"<b>right</b> $5_$": accuracy}).to_fp16()
slowly = at(after_batch=lambda run: time.sleep(0.08))
learn.fit(2, cbs=slowly)
""",
    "learn.show_results(max_n=4)",
    "learn.recorder.plot_loss();",
    "learn.fit(1000, cbs=slowly)",
    """
learn.fit(1)
print("usable", learn.precision, torch.is_autocast_enabled("cpu"), learn.predict(x[0])[0] in dls.vocab)
""",
]


@pytest.mark.browser
def test_a_session_in_jupyterlab(tmp_path):
    cells = [nbformat.v4.new_code_cell(code.strip()) for code in CELLS]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "session.ipynb")
    with jupyter_lab(tmp_path) as open_notebook:
        page = open_notebook("session.ipynb")
        outputs = page.locator(".jp-Cell-outputArea")

        def run_cell(i):
            command(page, "notebook:run-cell-and-select-next")
            return outputs.nth(i)

        def finished(i):
            page.locator(".jp-InputPrompt").nth(i).filter(has_text=f"[{i + 1}]").wait_for()

        fit = run_cell(0)
        first = fit.locator("progress").get_attribute("value")
        fit.locator(f"progress:not([value='{first}'])").wait_for()
        finished(0)
        assert fit.locator("progress").count() == fit.locator("b").count() == 0
        assert fit.locator("th").all_inner_texts() == ["epoch", "train_loss", "valid_loss", "<b>right</b> $5_$", "time"]
        assert fit.locator("tbody tr").count() == 2

        for i in (1, 2):
            figure = run_cell(i)
            finished(i)
            figure.locator("img").wait_for()
            assert figure.locator("img").count() == 1

        endless = run_cell(3)
        endless.locator("progress").wait_for()
        command(page, "notebook:interrupt-kernel")
        endless.get_by_text("KeyboardInterrupt").first.wait_for()
        assert endless.locator("progress").count() == 0

        run_cell(4).get_by_text("usable fp16 False True").wait_for()
        page.screenshot(path=tmp_path / "session.png")
