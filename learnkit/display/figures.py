"""Figures that appear once in a notebook, and open no window and pile up nowhere in a script."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING, Any
from uuid import uuid4

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(**kwargs: Any) -> Figure:
    """A matplotlib Figure that pyplot knows nothing of, so it is freed like any other object."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    fig = Figure(**{"layout": ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.05), **kwargs})
    FigureCanvasAgg(fig)
    return fig


def finish(fig: Figure, figsize: tuple[float, float] | None = None) -> Figure:
    """Return `fig`, having shown it if this is a notebook. As that cell's last expression it is not shown again."""
    if figsize is not None:
        fig.set_size_inches(figsize)
    if notebook() is not None:
        show = vars(fig).setdefault("_ipython_display_", _ShowOncePerCell(fig))
        show()
    return fig


def in_notebook() -> bool:
    return notebook() is not None


def notebook() -> Any:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


class _ShowOncePerCell:
    def __init__(self, fig: Figure) -> None:
        self.fig = fig
        self.display_id: str | None = None

    def __call__(self) -> None:
        shell = notebook()
        shown = self.display_id is not None
        if shell is None or (shown and not self.fig.stale):
            return
        if not shown:
            self.display_id = uuid4().hex
            shell.events.register("post_run_cell", self._cell_ended)
        png = io.BytesIO()
        self.fig.savefig(png, format="png", dpi=2 * self.fig.dpi)
        self.fig.stale = False
        # Twice the pixels at the same size on the page, for sharp text. An edit in the same cell redraws in place.
        sys.modules["IPython.display"].display(
            {"image/png": png.getvalue(), "text/plain": repr(self.fig)},
            metadata={"image/png": {"width": round(self.fig.get_figwidth() * self.fig.dpi)}},
            raw=True,
            display_id=self.display_id,
            update=shown,
        )

    def _cell_ended(self, result: object) -> None:
        self.display_id = None
        notebook().events.unregister("post_run_cell", self._cell_ended)
