"""Draws a view in the terminal. No text is ever read as markup, and none can hold a control code."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from replay.printable import printable
from replay.render.blocks import Block, Doubt, Facts, Section, Table, View, in_text

_STYLES = {"worse": "bold red", "better": "bold green", "unclear": "dim"}
_LONGEST_WORD = 16  # a longer one may be folded


def print_view(view: View, details: bool = False) -> None:
    """The answer and the figures to stdout, and then what is in doubt to stderr."""
    print_line(view.answer, "bold")
    _print_blocks(view.blocks, details)
    print_doubts(view.doubts)


def _print_blocks(blocks: Sequence[Block], details: bool) -> None:
    for block in in_text(blocks):
        match block:
            case Facts():
                print_line()
                width = max(map(len, block.lines))
                for label, text in block.lines.items():
                    print_line(f"{label:<{width}}  {text}")
            case Table():
                print_table(block)
            case Section():
                if details:
                    _print_blocks(block.blocks, details)
            case _:
                print_line()
                print_line(block.text)


def print_line(text: str = "", style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def print_table(table: Table) -> None:
    columns = list(zip(table.header, *table.rows, strict=True))
    gap = 1 if _fits_only_closer(columns, table.text_columns) else 2
    view = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    least_width = 0
    for index, cells in enumerate(columns):
        is_text = index in table.text_columns
        pieces = (piece for cell in cells for piece in cell.split(None if is_text else "\n"))
        width = min(max(map(cell_len, pieces), default=0), _LONGEST_WORD if is_text else sys.maxsize)
        justify: JustifyMethod = "left" if is_text else "right"
        view.add_column(Text(cells[0]), justify=justify, no_wrap=not is_text, overflow="fold", min_width=width)
        least_width += gap + width
    for row in table.rows:
        view.add_row(*(Text(printable(cell), _STYLES.get(cell, "")) for cell in row))
    print_line()
    if table.title:
        print_line(table.title, "bold")
    # On a narrow terminal, long lines are better than figures that lose digits.
    Console(width=max(Console().width, least_width)).print(view, crop=False)
    if table.caption:
        print_line(table.caption, "dim")


def _fits_only_closer(columns: list[tuple[str, ...]], text_columns: tuple[int, ...]) -> bool:
    """Whether one space between the columns, and not two, saves a row from being broken over two lines."""
    can_break = any(" " in cell for index, cells in enumerate(columns) if index in text_columns for cell in cells)
    width = sum(max(cell_len(line) for cell in cells for line in cell.split("\n")) for cells in columns)
    gaps = len(columns) - 1
    return can_break and width + gaps <= Console().width < width + 2 * gaps


def print_doubts(doubts: Iterable[Doubt]) -> None:
    """To stderr."""
    sys.stdout.flush()
    console = Console(stderr=True)
    for doubt in doubts:
        label = (f"warning [{doubt.code}]:", "bold yellow") if doubt.code else ("note:", "bold")
        console.print(Text.assemble(label, " ", printable(doubt.text)), soft_wrap=True)
