"""What a view is made of. All of it is plain text, so the terminal, Markdown and HTML show the same figures."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

NONE = "-"
WEAK = "*"
WEAK_NOTE = f"{WEAK} weak: fewer than 5 samples lie beyond this percentile"

Json = dict[str, Any]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Facts:
    lines: dict[str, str]


@dataclass(frozen=True)
class Table:
    """One with no rows is not drawn."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)  # the others hold figures, which are set right and never cut
    caption: str = ""


@dataclass(frozen=True)
class Tiles:
    """Large figures, which only a page has room for."""

    figures: dict[str, str]


@dataclass(frozen=True)
class Plot:
    """As plotly.js draws it, so only in a page. One with no data is not drawn."""

    title: str
    data: list[Json]
    layout: Json
    caption: str = ""
    height: int = 280


@dataclass(frozen=True)
class Row:
    """Side by side, where there is room."""

    cards: Sequence[Table | Plot]


@dataclass(frozen=True)
class Section:
    """A detail: a page shows it, Markdown folds it, and the terminal shows it only when asked."""

    heading: str
    blocks: Sequence["Block"]
    note: str = ""  # on how to read its plots


Block = Text | Facts | Table | Tiles | Plot | Row | Section


@dataclass(frozen=True)
class Doubt:
    text: str
    code: str | None = None  # of a warning; a note has none


@dataclass(frozen=True)
class View:
    command: str
    subject: str
    answer: str
    doubts: Sequence[Doubt]
    blocks: Sequence[Block]


def in_text(blocks: Sequence[Block]) -> Iterator[Text | Facts | Table | Section]:
    """Those that have something to show without a page."""
    for block in blocks:
        match block:
            case Row():
                yield from in_text(block.cards)
            case Table(rows=[_, *_]):
                yield block
            case Text() if block.text:
                yield block
            case Facts() if block.lines:
                yield block
            case Section() if any(in_text(block.blocks)):
                yield block


def number(value: float | None) -> str:
    """Three significant digits or more, and no exponent."""
    if value is None:
        return NONE
    if abs(value) >= 999.95:
        return f"{value:,.0f}"
    if abs(value) >= 99.995:
        return f"{value:,.1f}"
    return f"{value:,.2f}"


def percent(share: float | None) -> str:
    """Never rounds to all or none, since 99.96% is not 100%."""
    if share is None:
        return NONE
    digits = next((d for d in range(1, 7) if round(share * 100, d) not in (0, 100)), 0)
    return f"{share:.{digits}%}"


def change(fraction: float | None) -> str:
    if fraction is None:
        return NONE
    return f"{fraction:+,.0%}" if abs(fraction) >= 0.9995 else f"{fraction:+z.1%}"


def listed(items: Sequence[str], most: int = 6) -> str:
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def sentences_of(text: str) -> list[str]:
    return re.split(r"(?<=\.) ", text)


def price(cost: float) -> str:
    """In no currency: it is that of the user's price."""
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:#.3g}"
