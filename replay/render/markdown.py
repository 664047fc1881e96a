"""A diff as GitHub-flavoured Markdown, for a pull request."""

import re

from replay.analyze.diff import Diff
from replay.printable import printable
from replay.render.diff import detail_tables, facts, gate_sentence, metrics_table
from replay.render.table import Table

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!#]")
_LINKED = re.compile(r"(?<=@)|(?<=#)|(?<=://)|(?<=www)(?=\.)")  # mentions, references and bare addresses


def diff_markdown(diff: Diff) -> str:
    blocks = [f"**{_plain(diff.conclusion)}**"]
    if diff.gate:
        blocks.append(_plain(gate_sentence(diff.gate)))
    blocks += [f"> [!WARNING]\n> `{each.code}` {_plain(each.message)}" for each in diff.warnings]
    blocks.append("\n".join(f"- **{label}:** {_plain(text)}" for label, text in facts(diff).items()))
    blocks.append(_table(metrics_table(diff)))
    blocks += [
        f"<details><summary>{table.title}</summary>\n\n{_table(table)}\n\n</details>" for table in detail_tables(diff)
    ]
    return "\n\n".join([*blocks, *map(_plain, diff.notes)])


def _table(table: Table) -> str:
    rules = [":--" if index in table.text_columns else "--:" for index in range(len(table.header))]
    cells = [[f"**{cell}**" if cell in ("worse", "better") else _plain(cell) for cell in row] for row in table.rows]
    lines = [f"| {' | '.join(row)} |" for row in (table.header, rules, *cells)]
    return "\n".join([*lines, "", _plain(table.caption)]).rstrip()


def _plain(text: str) -> str:
    """On one line, with nothing that Markdown or GitHub would act on."""
    return _LINKED.sub("\u200b", _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split())))
