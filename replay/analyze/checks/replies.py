"""`length_mismatch` and `no_usage`: replies that are not of the length asked for, or not known to be."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from replay.analyze.rows import Rows
from replay.analyze.runs import recorded
from replay.trace.read import TraceFile


class Replies:
    columns = ("finish_reason",)

    def __init__(self, file: TraceFile) -> None:
        self._forced = recorded(file, "server", "forces_length")
        self._counts: Counter[str] = Counter()

    def add(self, rows: Rows) -> None:
        asked, got = rows["output_tokens"], rows.tokens_out
        # An event holds one token or more, so too few events prove nothing unless the server also stopped by itself.
        known_short = rows.has_usage | rows.among("finish_reason", "stop", "tool_calls", "content_filter")
        found = {
            "ok": rows.ok,
            "shorter": (got < asked) & known_short,
            "longer": got > asked,
            "no_usage": ~rows.has_usage,
            "doubtful": (got < asked) & ~known_short,
            "asked": asked,
            "got": got,
        }
        self._counts.update({name: int(np.sum(values[rows.ok])) for name, values in found.items()})

    def warnings(self) -> Iterator[tuple[str, str]]:
        counts = self._counts
        if wrong := counts["shorter"] + counts["longer"]:
            cure = (
                "Length was not forced: use an engine that can force it, and leave forcing on."
                if self._forced is False
                else "Check that the server obeys `ignore_eos` and `max_tokens`, and that replies fit its context."
            )
            yield (
                "length_mismatch",
                f"{wrong:,} of {counts['ok']:,} replies were not of the length asked ({counts['shorter']:,} shorter, "
                f"{counts['longer']:,} longer): {'at least ' if counts['no_usage'] else ''}{counts['got']:,} tokens "
                f"came for {counts['asked']:,} asked. The server did other work than the trace's, so E2E and "
                f"throughput do not compare with other runs. {cure}",
            )
        if counts["no_usage"]:
            doubt = f" {counts['doubtful']:,} had fewer events than tokens asked for, and may or may not be short."
            yield (
                "no_usage",
                f"{counts['no_usage']:,} of {counts['ok']:,} replies came without token counts, so each event counts "
                "as one token. Where an event holds several, throughput is too low and TPOT too high."
                f"{doubt if counts['doubtful'] else ''} Make the server, or its proxy, obey "
                "`stream_options.include_usage`.",
            )
