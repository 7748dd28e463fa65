"""Which of a table's columns hold the texts."""

from collections.abc import Sequence

from learnkit._utils.notices import say
from learnkit.data.tables.table import Column, Table, listed
from learnkit.data.targets.kinds import brief
from learnkit.text.tokens.conversation import is_messages, read_messages

TEXT_HEADINGS = ("text", "sentence", "review", "content", "body", "message", "answer", "completion", "response")
MESSAGES_HEADINGS = ("messages", "conversation", "conversations")
PROMPT_HEADINGS = ("prompt", "question", "instruction")
_ALSO_OF_PROMPTS = ("system", "system_prompt", "input", "context", "tools")


def mention_unused(table: Table, columns: list[Column]) -> None:
    """For conversations and prompts: other columns that the model was probably meant to see."""
    used = list(map(table.title, columns))
    if unused := [title for title in table.header if title.casefold() in _ALSO_OF_PROMPTS and title not in used]:
        say(f"The model will not see {brief(unused)}. If it should, put that into the prompt or the messages.")


def text_columns_in(
    table: Table,
    text_col: Column | Sequence[Column] | None,
    prompt_col: Column | None,
    messages_col: Column | None,
    label_cols: list[Column],
    split_cols: Sequence[Column | None],
    is_lm: bool,
) -> tuple[list[Column], bool]:
    """The columns, and whether they are for a language model. The two usual layouts of chat data need no option."""
    if messages_col is not None:
        if text_col is not None or prompt_col is not None or label_cols:
            raise ValueError("messages_col= takes whole conversations, with no text_col, prompt_col or label_col.")
        return [messages_col], True
    headed = {title.casefold(): title for title in table.header}
    is_unlabelled = is_lm or not (label_cols or headed.keys() & {"label", "labels"})
    if text_col is None and prompt_col is None:
        for at in (headed[name] for name in MESSAGES_HEADINGS if name in headed and not label_cols):
            if _holds_messages(table, at):
                return [at], True
        if is_unlabelled and {"prompt", "completion"} <= headed.keys():
            return [headed["prompt"], headed["completion"]], True
    if len(listed(prompt_col)) > 1:
        raise ValueError("prompt_col is one column. Join the others to it, as in df.instruction + '\\n' + df.input.")
    others = (prompt_col, *split_cols, *label_cols)
    columns = listed(prompt_col) + (listed(text_col) or [table.pick("text_col", TEXT_HEADINGS, others)])
    if len(columns) > (1 if is_lm and prompt_col is None else 2):
        raise ValueError("text_col is one column, or two for a classifier of pairs. Join the others to those.")
    if prompt_col is not None or (len(columns) == 1 and not label_cols and _holds_messages(table, columns[0])):
        return columns, True
    prompts = [at for name, at in headed.items() if name in PROMPT_HEADINGS and at != table.title(columns[0])]
    if is_lm and prompts:
        say(
            f"Training on the column {table.title(columns[0])!r} alone. "
            f"For answers to prompts, pass prompt_col={table.title(prompts[0])!r}."
        )
    return columns, is_lm


def _holds_messages(table: Table, column: Column) -> bool:
    filled = ((i, cell) for i, cell in enumerate(table.texts(column)) if not isinstance(cell, str) or cell)
    i, cell = next(filled, (0, ""))
    return is_messages(read_messages(cell, table.place(i)))
