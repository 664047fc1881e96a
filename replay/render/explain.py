"""An explanation as tables, and in the terminal."""

from replay.analyze.explain import MEANINGS, Explanation, Tail, reason
from replay.render.report import heading
from replay.render.table import Table, number
from replay.render.terminal import print_line, print_table

_LISTED = 10


def print_explanation(found: Explanation) -> None:
    print_line(heading(found.report), "bold")
    print_line()
    for sentence in filter(None, (found.conclusion, found.culprits_conclusion)):
        print_line(sentence)
    for table in tail_tables(found.tail) if found.tail else []:
        if table.rows:
            print_table(table)
    print_line()
    print_line(found.cache_conclusion)


def tail_tables(tail: Tail) -> tuple[Table, Table, Table]:
    """The causes, the culprits and the slowest."""
    causes = [[cause.value, f"{share:.0%}", MEANINGS[cause]] for cause, share in tail.shares.items()]
    culprits = [
        [
            *(str(each.request_id), number(each.sent_s), f"{each.uncached_tokens:,}", f"{each.prefill_ms:,.0f}"),
            *(f"{each.delayed:,}", f"{each.stalled:,}"),
        ]
        for each in tail.blame.culprits[:_LISTED]
    ]
    slowest = [
        [str(each.request_id), f"{each.ttft_ms:,.0f}", f"{each.input_tokens:,}", reason(each)] for each in tail.slowest
    ]
    more = len(tail.blame.culprits) - _LISTED
    return (
        Table(
            "Where the tail's extra TTFT went",
            ["cause", "share", ""],
            causes,
            (0, 2),
            f"The tail is the slowest {tail.requests:,}, with a TTFT of {tail.from_ms:,.0f} ms or more.",
        ),
        Table(
            "Culprits, worst first",
            ["request", "sent at, s", "uncached tokens", "prefill, ms", "others delayed", "streams stalled"],
            culprits,
            caption=f"And {more:,} more." if more > 0 else "",
        ),
        Table("The slowest requests", ["request", "TTFT, ms", "prompt tokens", "main reason"], slowest, (0, 3)),
    )
