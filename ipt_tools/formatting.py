"""Escapes a user's text for a terminal, CSV, Markdown or LaTeX, and formats terminal tables."""

import re
from collections.abc import Sequence

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
MARKDOWN_ESCAPES = {character: "\\" + character for character in "\\`*_[]<>|$&~#"}
LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # Right after LaTeX's line break command, these two would be parsed as its options.
    "[": "{[}",
    "*": "{*}",
}


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, such as a newline, by its backslash escape."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)


def escape_csv(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would read it as a formula."""
    return f"'{text}" if FORMULA_START.match(text) else text


def escape_markdown(text: str) -> str:
    return escape_control_characters(text).translate(str.maketrans(MARKDOWN_ESCAPES))


def escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(str.maketrans(LATEX_ESCAPES))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows` for a terminal: escape each cell, and pad it to its column's widest."""
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    lines = []
    for row in escaped_rows:
        padded_cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded_cells).rstrip())
    return "\n".join(lines)
