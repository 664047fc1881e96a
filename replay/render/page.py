"""The parts of a self-contained HTML page. Each takes plain text and escapes it."""

import html
import json
import re
from collections.abc import Iterable, Mapping
from importlib import resources
from string import Template

from replay.analyze.caveats import Caveat
from replay.printable import printable
from replay.render.plots import Plot
from replay.render.table import Table

_COLOURED = ("worse", "better", "unclear", "met", "missed", "unknown")


def document(title: str, parts: Iterable[str]) -> str:
    from plotly.offline import get_plotlyjs

    template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(title=_escape(title), body="\n".join(parts), plotly=get_plotlyjs())


def opening(kind: str, conclusion: str, caveats: Iterable[Caveat]) -> str:
    return _text("p", f"replay {kind}", "kind") + _text("h1", conclusion) + warnings(caveats)


def warnings(caveats: Iterable[Caveat]) -> str:
    return "".join(_tag("p", f"{_text('b', each.code)} {_prose(each.message)}", "warning") for each in caveats)


def facts(lines: Mapping[str, str]) -> str:
    return _tag("dl", "".join(_text("dt", label) + _text("dd", text) for label, text in lines.items()))


def lead(text: str) -> str:
    return _tag("p", _prose(text))


def notes(lines: Iterable[str]) -> str:
    return "".join(_tag("p", _prose(line), "note") for line in lines)


def tiles(figures: Mapping[str, str]) -> str:
    cards = (_tag("div", _text("span", label) + _text("b", value), "card tile") for label, value in figures.items())
    return _tag("div", "".join(cards), "row")


def row(*cards: Plot | Table) -> str:
    """Side by side where there is room. A card with nothing to show is left out."""
    shown = [card for card in cards if (card.data if isinstance(card, Plot) else card.rows)]
    return _tag("div", "".join(map(_card, shown)), "row") if shown else ""


def section(heading: str, *rows: str, note: str = "") -> str:
    return _text("h2", heading) + notes([note] if note else []) + "".join(rows) if any(rows) else ""


def _card(card: Plot | Table) -> str:
    content = _plot(card) if isinstance(card, Plot) else _table(card)
    caption = _text("p", card.caption, "caption") if card.caption else ""
    return _tag("div", _text("h3", card.title) + content + caption, "card")


def _plot(plot: Plot) -> str:
    # With no `<` in it, no text can end the script early.
    source = json.dumps({"data": plot.data, "layout": plot.layout}, allow_nan=False).replace("<", "\\u003c")
    return f'<div class="plot" style="height: {plot.height}px"></div><script type="application/json">{source}</script>'


def _table(table: Table) -> str:
    def line(name: str, cells: list[str]) -> str:
        styles = [
            f"{'text' * (index in table.text_columns)} {cell * (cell in _COLOURED)}".strip()
            for index, cell in enumerate(cells)
        ]
        return _tag("tr", "".join(map(_text, [name] * len(cells), cells, styles)))

    return _tag("table", line("th", table.header) + "".join(line("td", cells) for cells in table.rows))


def _tag(name: str, markup: str, style: str = "") -> str:
    return f'<{name} class="{style}">{markup}</{name}>' if style else f"<{name}>{markup}</{name}>"


def _text(name: str, text: str, style: str = "") -> str:
    return _tag(name, _escape(text), style)


def _prose(text: str) -> str:
    return re.sub(r"`([^`]{1,60})`", r"<code>\1</code>", _escape(text))


def _escape(text: str) -> str:
    return html.escape(printable(text))
