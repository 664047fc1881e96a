"""The words for an SLO that has percentiles or tags, of which one share does not say all."""

from collections.abc import Sequence

from replay.analyze.standing import Standing
from replay.render.blocks import NONE, listed, number, percent


def standing_words(standings: Sequence[Standing], attainment: float | None = None) -> str:
    """Such as "97.0% met ttft=1s and p50_tpot=30ms was missed (34.10 ms)". A gate gives its `attainment`."""
    said = []
    for each in standings:
        if attainment is not None and each.is_known and not each.clause.percentile:
            said.append(f"{_words(each)} ({attainment * 100:.10g}% must)")
        elif each.limits.limits:
            said.append(_words(each))
    return listed(said, most=len(said))


def standing_columns(rows: Sequence[Sequence[Standing]]) -> dict[str, list[str]]:
    """A column for each clause, with a cell for each set of standings. A set may be empty."""
    columns = {}
    fullest = max(rows, key=len)
    for index, first in enumerate(fullest):
        if first.limits.limits:
            columns[_heading(first)] = [_cell(row[index]) if row else NONE for row in rows]
    return columns


def _words(standing: Standing) -> str:
    if not standing.is_known:
        return f"{standing.limits} cannot be judged"
    if not standing.limits.limits:
        return f"{percent(standing.attainment)} succeeded"
    if not standing.clause.percentile:
        of_tag = f" of {standing.tag}" if standing.tag else ""
        return f"{percent(standing.attainment)}{of_tag} met {standing.limits}"
    value = "too many failed" if standing.value_ms is None else f"{number(standing.value_ms)} ms"
    return f"{standing.limits} was {'met' if standing.met else 'missed'} ({value})"


def _heading(standing: Standing) -> str:
    tag = f"{standing.tag} " if standing.tag else ""
    if limit := standing.clause.percentile:
        return f"{tag}p{limit.percentile:g}\n{limit.latency.label}"
    return f"{tag}met\nlimits"


def _cell(standing: Standing) -> str:
    return number(standing.value_ms) if standing.clause.percentile else percent(standing.attainment)
