"""The view of a verification."""

from collections.abc import Iterator

from replay.analyze.verify import Agreement, Condition, Damage, Evidence, Soundness, Unchecked, Verification, Where
from replay.render.blocks import Block, Doubt, Facts, Section, Table, View, listed, number
from replay.render.junit import CaseOutcome, Check
from replay.units import counted

_CONDITIONS = {
    Condition.ALONE_COLD: "alone, cold",
    Condition.ALONE_WARM: "alone, warm",
    Condition.LOAD_COLD: "under load, cold",
    Condition.LOAD_WARM: "under load, warm",
    Condition.AFTER_PRESSURE: "under load, after pressure on the cache",
    Condition.FILLER: "under load, asked once",
}
_DAMAGE = {
    Damage.LEAK: "held another conversation's code",
    Damage.BROKE_OFF: "broke off with an error",
    Damage.LOOP: "looped",
    Damage.EMPTY: "came back empty",
    Damage.MISSING_CODE: "lacked a code that the idle server gave back",
    Damage.CUT: "stopped in mid-sentence",
    Damage.DIVERGED: "diverged by more than rounding explains",
}
_UNCHECKED = {
    Unchecked.NO_LOGPROBS: (
        "Too few replies had logprobs, so rounding could not be told from damage: only leaks, lost codes, loops and "
        "cut replies would show. They are asked for on chat and completions, for prompts without tools."
    ),
    Unchecked.NO_CODES: "The model gave back too few codes even when idle, so the canaries could show little.",
    Unchecked.NO_CACHE_HITS: "The server reported no cache hit, so its prefix cache was not checked.",
    Unchecked.NO_PRESSURE: "Nothing was pushed out of the cache, so eviction was not checked. Raise --pressure.",
    Unchecked.MANY_FAILED: "Over a tenth of the requests failed, and went unchecked. Lower --concurrency.",
}
_METHOD = {
    "Canaries": "Some conversations carry a code, and ask for it. Another's code in a reply proves a leak.",
    "With itself": "Each prompt is asked alone and under load, with a cold cache and a warm one.",
    "Gap": "Where two replies part, how far the log of the odds between their tokens moved. Rounding moves it little.",
}
_SHOWN_CHARACTERS = 400  # of a reply: enough to see damage, with two side by side on a screen


def verify_view(found: Verification, subject: str, with_text: bool = True) -> View:
    """What gets posted is made without the text of prompts and replies."""
    blocks: list[Block] = [Facts(_facts(found))]
    if with_text:
        against = found.reference
        pairs = against.pairs if against and found.verdict is Soundness.DIFFERS else found.pairs
        tables = [_pair_table(each, "the reference" if pairs is not found.pairs else "") for each in pairs]
        blocks += [Section("The pairs that are furthest apart", tables)] if found.verdict is Soundness.SOUND else tables
        blocks.append(Section("How it was checked", [Facts(_METHOD)]))
    return View("verify", subject, conclusion(found), [*map(Doubt, notes(found))], blocks)


def conclusion(found: Verification) -> str:
    if found.verdict is Soundness.CORRUPT:
        return " ".join(["The server is corrupt:", _damage(found), *_where(found.where)])
    if found.verdict is Soundness.DIFFERS:
        return "The server differs from the reference, by more than load makes the reference differ from itself."
    if found.verdict is Soundness.UNCLEAR:
        return f"It is unclear whether the server is sound: {_why_unclear(found)}"
    checked = f"{found.replies - found.failed:,} replies, with up to {found.concurrency} users"
    agrees = ", and it agrees with the reference" if found.reference else ""
    return f"The server is sound: no damage in {checked}{agrees}."


def notes(found: Verification) -> list[str]:
    """Canaries that caught a leak have shown enough."""
    return [_UNCHECKED[each] for each in found.not_checked if not (each is Unchecked.NO_CODES and found.leaks)]


def checks_of(found: Verification) -> list[Check]:
    outcomes = {Soundness.SOUND: CaseOutcome.PASSED, Soundness.UNCLEAR: CaseOutcome.UNDECIDED}
    verdict = Check("replies", outcomes.get(found.verdict, CaseOutcome.FAILED), conclusion(found))
    return [verdict, *(Check(each, CaseOutcome.SKIPPED, _UNCHECKED[each]) for each in found.not_checked)]


def _damage(found: Verification) -> str:
    if not found.damaged:
        return "even when idle, it loops or says nothing."
    kinds = [f"{found.damaged[kind]:,} {words}" for kind, words in _DAMAGE.items() if kind in found.damaged]
    return f"of {found.replies:,} replies, {listed(kinds, most=len(_DAMAGE))}."


def _where(where: Where) -> Iterator[str]:
    load = "under load"
    if where.damaged_from_users:
        load += f" (seen with {where.damaged_from_users} users, and not with {where.clean_up_to_users})"
    places = {
        "on cache hits": where.on_cache_hits,
        "after pressure on the cache": where.after_pressure,
        load: where.under_load,
        f"on {where.replica}": where.replica,
    }
    if named := [place for place, holds in places.items() if holds]:
        yield f"It happens only {', '.join(named)}."


def _why_unclear(found: Verification) -> str:
    if found.damaged:
        return f"{_damage(found)} One prompt may be an accident: verify again with a larger --sample."
    if Unchecked.MANY_FAILED in found.not_checked:
        return f"{found.failed:,} of {found.replies:,} requests failed."
    if {Unchecked.NO_LOGPROBS, Unchecked.NO_CODES} <= set(found.not_checked):
        return "it gives neither logprobs nor the canaries' codes, so the checks could hardly have failed."
    if found.reference and found.reference.verdict is Soundness.CORRUPT:
        return "it showed no damage, but the reference is corrupt itself, and so is no yardstick."
    return "it showed no damage, but without logprobs it cannot be compared with the reference."


def _facts(found: Verification) -> dict[str, str]:
    canaries = found.canaries
    lines = {
        "Canaries": (
            f"{canaries.usable} of {canaries.conversations} gave their code back when idle; asked "
            f"{canaries.asked} more times: {canaries.missing} missing, {counted(len(found.leaks), 'leak')}"
        ),
        "With itself": _agreement(found.divergence),
    }
    if found.reference:
        lines["With the reference"] = _agreement(found.reference.agreement)
        lines["The reference with itself"] = _agreement(found.reference.noise)
    return lines


def _agreement(found: Agreement) -> str:
    parts = [f"{found.identical:,} of {found.pairs:,} replies identical"]
    if found.max_gap is not None:
        parts.append(
            f"logprob gap where they part {number(found.median_gap)} (median), {number(found.max_gap)} at most"
        )
    if found.drift is not None:
        parts.append(f"drift {found.drift:.3f}")
    return "; ".join(parts)


def _pair_table(pair: Evidence, twins_server: str) -> Table:
    sides = [(pair.twin, twins_server), (pair.reply, "")]
    header = [", ".join(filter(None, [server, _CONDITIONS[each.condition]])) for each, server in sides if each]
    texts = [each.text[:_SHOWN_CHARACTERS].strip() or "(nothing)" for each, _ in sides if each]
    title = (
        f"Request {pair.reply.request_id} of {pair.reply.result} {_DAMAGE[pair.damage] if pair.damage else 'differs'}"
    )
    gap = "" if pair.gap is None else f" (gap {number(pair.gap)})"
    return Table(title + gap, header, [texts], (0, 1), f"The prompt ends: {' '.join(pair.prompt.split())}")
