"""The words for how many replicas a target needs."""

from collections.abc import Iterator

from replay.analyze.capacity import Axis
from replay.analyze.compare import Comparison, Sizing, TargetLoad
from replay.render.blocks import Table, listed
from replay.units import counted


def answer(comparison: Comparison, target: TargetLoad) -> Iterator[str]:
    (name, best), *others = comparison.sizings.items()
    verb = "needs" if target.load == 1 else "need"
    yield f"{_load(target, target.load)} {verb} {_replicas(best, target)} of {name}{_bill(best, comparison)}."
    yield f"One replica held {_load(target, best.load_per_replica or 0)} within the SLO."
    for name, other in others[:1]:
        yield f"{name} needs {_replicas(other, target)}{_bill(other, comparison)}."


def assumptions(comparison: Comparison, target: TargetLoad) -> Iterator[str]:
    yield (
        "The count of replicas assumes traffic like the trace's, dealt evenly, with each conversation kept on one "
        "replica, and replicas that share no bottleneck. It has nothing to spare for peaks or for a replica that fails."
    )
    if closed := [name for name, each in comparison.sizings.items() if _is_a_closed_rate(each, target)]:
        yield (
            f"The rate of {listed(closed)} is that of a closed loop, whose users wait for a slow server. Arrivals do "
            "not, and queue at a lower rate: `replay sweep --slo` finds that one."
        )
    if fleets := [name for name, each in comparison.sizings.items() if _is_a_fleet(each)]:
        yield f"{listed(fleets)} ran on several URLs, which together count as one replica."


def replicas_table(comparison: Comparison) -> Table:
    priced = any(each.cost_per_hour for each in comparison.sizings.values())
    load = "users" if comparison.target_users else "requests/s"
    header = ["name", f"{load} each", "replicas", "GPUs"]
    if priced:
        header.append("cost an hour")
    rows = []
    for name, each in comparison.sizings.items():
        amounts = [each.load_per_replica, each.replicas_needed, each.gpus_needed]
        if priced:
            amounts.append(each.cost_per_hour)
        rows.append([name, *map(_amount, amounts)])
    return Table("", header, rows)


def _load(target: TargetLoad, load: float) -> str:
    return counted(round(load), "user") if target.axis is Axis.CONCURRENCY else f"{load:,.6g} requests/s"


def _replicas(sizing: Sizing, target: TargetLoad) -> str:
    replicas = counted(sizing.replicas_needed or 0, "replica")
    is_a_bound = _is_a_closed_rate(sizing, target) or (sizing.point and sizing.point.eased_by)
    return f"at least {replicas}" if is_a_bound else replicas


def _bill(sizing: Sizing, comparison: Comparison) -> str:
    if not (comparison.gpus_known or sizing.cost_per_hour):
        return ""
    gpus = ", 1 GPU" if sizing.gpus_needed == 1 else f", {_amount(sizing.gpus_needed)} GPUs"
    return f"{gpus}, at {_amount(sizing.cost_per_hour)} an hour" if sizing.cost_per_hour else gpus


def _amount(value: float | None) -> str:
    value = value or 0
    return f"{value:.3g}" if value < 1 else f"{value:,.2f}".removesuffix(".00")


def _is_a_closed_rate(sizing: Sizing, target: TargetLoad) -> bool:
    return target.axis is Axis.RATE and bool(sizing.point and not sizing.point.has_arrivals)


def _is_a_fleet(sizing: Sizing) -> bool:
    return sizing.point is not None and len(sizing.point.audit.metadata.settings.urls) > 1
