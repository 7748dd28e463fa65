"""The rows of a JSON or a JSON Lines file, as a DataFrame."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

_VALUE = re.compile(r"\S")


def frame_from_json(text: str, path: Path) -> Any:
    """Its index has each row's line, or its number in the one list that the file holds."""
    decoder, rows, lines, end = json.JSONDecoder(), [], [], 0
    line, counted = 1, 0
    while found := _VALUE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            row, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not JSON in the row that starts on line {line}: {error}.") from None
        rows.append(row)
        lines.append(line)
    if len(rows) == 1 and isinstance(rows[0], list) and not _is_conversation(rows[0]):
        rows, lines = rows[0], list(range(1, len(rows[0]) + 1))
    if not rows:
        raise ValueError(f"{path} is empty.")
    rows = [{"messages": row} if _is_conversation(row) else row for row in rows]
    for number, row in zip(lines, rows, strict=True):
        if not isinstance(row, dict):
            raise ValueError(f'{path}, row {number} should be like {{"text": "..."}}; got {row!r:.60}.')
    return pd.DataFrame(rows, index=lines, dtype=object)


def _is_conversation(row: Any) -> bool:
    return isinstance(row, list) and any(isinstance(message, dict) and "role" in message for message in row)
