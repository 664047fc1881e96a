"""Any command's JSON: the fields of its struct, and the words that are said of it."""

import csv
import io
import math
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cache
from typing import Any, get_args, get_type_hints

import msgspec

from replay.analyze.capacity import Sweep
from replay.analyze.checks import Audit
from replay.analyze.compare import Comparison, Point
from replay.analyze.diff import Diff, Gate, State
from replay.analyze.document import Placement
from replay.analyze.explain import Explanation, Slow
from replay.analyze.findings import Finding, notes_in, warnings_in
from replay.analyze.metrics import LatencyMetric
from replay.analyze.slo import Slo
from replay.analyze.tuning import Tuning
from replay.analyze.verify import Verification
from replay.analyze.workload import Workload
from replay.render import compare, diff, explain, sweep, tune, verify
from replay.render.blocks import Json
from replay.render.csv import BYTE_ORDER_MARK, as_text
from replay.render.findings import doubts_of, message_of


def as_json(document: msgspec.Struct) -> Json:
    found = _words(document)
    for attribute, key, placement in _fields(type(document)):
        value = getattr(document, attribute)
        if placement is Placement.INLINE:
            found |= _plain(value) or {}
        elif placement is None or (placement is Placement.IF_ANY and value not in (None, [])):
            found[key] = _plain(value)
    return found


def _plain(value: Any) -> Any:
    match value:
        case msgspec.Struct():
            return as_json(value)
        case dict():
            return {str(key): _plain(each) for key, each in value.items()}
        case list():
            return [_plain(each) for each in value]
        case Enum() | Slo() | LatencyMetric():
            return str(value)
        case float():
            return "inf" if value == math.inf else float(value)
    return value


@cache
def _fields(kind: type[msgspec.Struct]) -> list[tuple[str, str, Placement | None]]:
    """Each field's attribute, its key in JSON, and its mark if it has one."""
    hints = get_type_hints(kind, include_extras=True)
    fields = []
    for field in msgspec.structs.fields(kind):
        placement = next((mark for mark in get_args(hints[field.name]) if isinstance(mark, Placement)), None)
        fields.append((field.name, field.encode_name, placement))
    return fields


def _words(document: msgspec.Struct) -> Json:
    match document:
        case Audit():
            return _doubts(document.findings)
        case Workload():
            return {"notes": _doubts(document.findings)["notes"]}
        case Diff():
            warnings = [_warning(x) | {"side": x.owner and x.owner.lower()} for x in warnings_in(document.findings)]
            notes = [*diff.method_notes(document), *_doubts(document.findings)["notes"]]
            return {"conclusion": diff.conclusion(document), "warnings": warnings, "notes": notes}
        case Gate():
            states = {"tripped": State.FAILED, "unjudged": State.INCONCLUSIVE}
            return {key: diff.rulings_in(document, state) for key, state in states.items()}
        case Explanation():
            said = {"conclusion": explain.conclusion(document), "cache_conclusion": explain.cache_conclusion(document)}
            return said | _doubts(document.findings)
        case Slow():
            return {"reason": explain.reason(document)}
        case Sweep():
            return {"conclusion": sweep.conclusion(document), **_doubts(document.findings)}
        case Comparison():
            doubts = _doubts(document.findings)
            notes = [*doubts["notes"], *compare.advice(document)]
            return {"conclusion": compare.conclusion(document), "warnings": doubts["warnings"], "notes": notes}
        case Verification():
            return {"conclusion": verify.conclusion(document), "notes": verify.notes(document)}
        case Tuning():
            warnings = _doubts(tune.findings_of(document))["warnings"]
            return {"conclusion": tune.conclusion(document), "warnings": warnings, "notes": [*tune.notes(document)]}
        case Point():
            return {"warnings": _doubts(document.audit.findings)["warnings"]}
    return {}


def _doubts(findings: Iterable[Finding]) -> Json:
    findings = list(findings)
    notes = [doubt.text for doubt in doubts_of(notes_in(findings))]
    return {"warnings": [_warning(each) for each in warnings_in(findings)], "notes": notes}


def _warning(finding: Finding) -> Json:
    return {"code": str(finding.code), "message": message_of(finding)}


def ab_json(diffs: Mapping[str, Diff]) -> Json:
    """B's diff, with those of any further sides in `others`."""
    documents = {side: as_json(each) for side, each in diffs.items()}
    return documents.pop("b") | {"others": documents}


def comparison_csv(comparison: Comparison) -> str:
    """One line for each point."""
    lines = []
    for point in comparison.points:
        line = {"configuration": point.name, **as_json(point.hardware), **as_json(point), "runs": len(point.runs)}
        line["labels"] = " ".join(map("=".join, line.pop("labels", {}).items()))
        codes = {"warnings": [each["code"] for each in line.pop("warnings")], "spoiled": line.pop("spoiled")}
        lines.append(line | {name: " ".join(each) for name, each in codes.items()})
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(lines[0])
    writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in line.values()] for line in lines)
    return BYTE_ORDER_MARK + text.getvalue()
