"""Draws a view as GitHub-flavoured Markdown, for a pull request."""

import re
from collections.abc import Iterator, Sequence

from replay.printable import printable
from replay.render.blocks import Block, Facts, Section, Table, View, in_text

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!#]")
_LINKED = re.compile(r"(?<=@)|(?<=#)|(?<=://)|(?<=www)(?=\.)")  # mentions, references and bare addresses


def as_markdown(view: View) -> str:
    warnings = [f"> [!WARNING]\n> `{each.code}` {plain(each.text)}" for each in view.doubts if each.code]
    notes = [plain(each.text) for each in view.doubts if not each.code]
    return "\n\n".join([f"**{plain(view.answer)}**", *warnings, *_paragraphs(view.blocks), *notes])


def _paragraphs(blocks: Sequence[Block]) -> Iterator[str]:
    for block in in_text(blocks):
        match block:
            case Facts():
                yield "\n".join(f"- **{plain(label)}:** {plain(text)}" for label, text in block.lines.items())
            case Table():
                if block.title:
                    yield f"**{plain(block.title)}**"
                yield _table(block)
            case Section():
                yield f"<details><summary>{plain(block.heading)}</summary>"
                yield from _paragraphs(block.blocks)
                yield "</details>"
            case _:
                yield plain(block.text)


def _table(table: Table) -> str:
    rules = [":--" if index in table.text_columns else "--:" for index in range(len(table.header))]
    cells = [[f"**{cell}**" if cell in ("worse", "better") else plain(cell) for cell in row] for row in table.rows]
    lines = [f"| {' | '.join(row)} |" for row in (map(plain, table.header), rules, *cells)]
    return "\n".join([*lines, "", plain(table.caption)]).rstrip()


def plain(text: str) -> str:
    """On one line, with nothing that Markdown or GitHub would act on."""
    return _LINKED.sub("\u200b", _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split())))
