"""Which execution of a notebook's cell is running."""

import sys
from typing import NamedTuple


class Cell(NamedTuple):
    execution: int
    source: str

    def repeats(self, other: "Cell | None") -> bool:
        return other is not None and self.source == other.source and self.execution != other.execution


def current_cell() -> Cell | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    inputs = shell and shell.user_ns.get("_ih")
    return Cell(len(inputs), inputs[-1]) if inputs else None
