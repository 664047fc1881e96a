"""Draws a view as one self-contained HTML page. Every text is escaped."""

import html
import json
import re
from collections.abc import Sequence
from importlib import resources
from string import Template

from replay.printable import printable
from replay.render.blocks import Block, Facts, Plot, Row, Section, Table, Text, Tiles, View, sentences_of

_COLOURED = ("worse", "better", "unclear", "met", "missed", "unknown")


def as_page(view: View) -> str:
    """The answer and the warnings come first. The notes follow the main figures."""
    from plotly.offline import get_plotlyjs

    warnings = [
        _tag("p", f"{_text('b', each.code)} {_prose(each.text)}", "warning") for each in view.doubts if each.code
    ]
    notes = [_note(each.text) for each in view.doubts if not each.code]
    main = [block for block in view.blocks if not isinstance(block, Section)]
    sections = [block for block in view.blocks if isinstance(block, Section)]
    headline, *rest = sentences_of(view.answer)
    opening = _text("p", f"replay {view.command}", "kind") + _text("h1", headline)
    if rest:
        opening += _text("p", " ".join(rest), "lead")
    body = "\n".join([opening, *warnings, _blocks(main), *notes, _blocks(sections)])
    title = ": ".join(filter(None, [f"replay {view.command}", view.subject]))
    template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(title=_escape(title), body=body, plotly=get_plotlyjs())


def _blocks(blocks: Sequence[Block]) -> str:
    return "\n".join(filter(None, map(_block, blocks)))


def _block(block: Block) -> str:
    match block:
        case Text():
            return block.text and _tag("p", _prose(block.text))
        case Facts():
            lines = "".join(_text("dt", label) + _text("dd", text) for label, text in block.lines.items())
            return lines and _tag("dl", lines)
        case Tiles():
            tiles = (_text("span", label) + _text("b", value) for label, value in block.figures.items())
            return _tag("div", "".join(_tag("div", tile, "card tile") for tile in tiles), "row")
        case Row():
            shown = [card for card in block.cards if (card.data if isinstance(card, Plot) else card.rows)]
            return _tag("div", "".join(map(_card, shown)), "row") if shown else ""
        case Section():
            content = _blocks(block.blocks)
            return content and _text("h2", block.heading) + _note(block.note) + content
        case _:
            return _block(Row([block]))


def _note(text: str) -> str:
    return text and _tag("p", _prose(text), "note")


def _card(card: Plot | Table) -> str:
    content = _plot(card) if isinstance(card, Plot) else _table(card)
    caption = _text("p", card.caption, "caption") if card.caption else ""
    return _tag("div", _text("h3", card.title) + content + caption, "card")


def _plot(plot: Plot) -> str:
    # With no `<` in it, no text can end the script early.
    source = json.dumps({"data": plot.data, "layout": plot.layout}, allow_nan=False).replace("<", "\\u003c")
    return f'<div class="plot" style="height: {plot.height}px"></div><script type="application/json">{source}</script>'


def _table(table: Table) -> str:
    def style_of(index: int, cell: str) -> str:
        styles = ["text"] if index in table.text_columns else []
        verdict = cell.partition(" (")[0]  # which a reason may follow
        if verdict in _COLOURED:
            styles.append(verdict)
        return " ".join(styles)

    def line(name: str, cells: list[str]) -> str:
        return _tag("tr", "".join(_text(name, cell, style_of(index, cell)) for index, cell in enumerate(cells)))

    return _tag("table", line("th", table.header) + "".join(line("td", cells) for cells in table.rows))


def _tag(name: str, markup: str, style: str = "") -> str:
    return f'<{name} class="{style}">{markup}</{name}>' if style else f"<{name}>{markup}</{name}>"


def _text(name: str, text: str, style: str = "") -> str:
    return _tag(name, _escape(text), style)


def _prose(text: str) -> str:
    return re.sub(r"`([^`]{1,60})`", r"<code>\1</code>", _escape(text))


def _escape(text: str) -> str:
    return html.escape(printable(text))
