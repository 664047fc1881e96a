"""Replies whose tokens are not those asked for, or for which the token balance does not come out."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from replay.analyze.batch import Batch
from replay.analyze.caveats import Caveat, Code
from replay.trace.metadata import RunMetadata

_OFTEN = 0.1  # of the replies
_PACKED = 1.1  # tokens an event


class Replies:
    columns = ()

    def __init__(self, run: RunMetadata) -> None:
        self._forced = run.server.forces_length
        self._counts: Counter[str] = Counter()

    def add(self, rows: Batch) -> None:
        tokens, asked = rows.tokens, rows["output_tokens"]
        # An event holds one token or more, so too few events prove nothing unless the server also stopped by itself.
        stopped = rows.among("finish_reason", "stop", "tool_calls", "content_filter")
        stopped |= (rows.events == 0) & ~rows.among("finish_reason", "length")
        known_short = tokens.counted | (stopped & ~rows.unstreamed)
        found = {
            "ok": rows.ok,
            "shorter": (tokens.output < asked) & known_short,
            "longer": tokens.output > asked,
            "no_usage": ~tokens.counted,
            "doubtful": (tokens.output < asked) & ~known_short,
            "silent": tokens.silent,
            "undercounted": tokens.undercounted,
            "first_unknown": tokens.first_unknown,
            "unstreamed": rows.unstreamed,
            "events": rows.events,
            "shown": tokens.shown * (rows.events > 0),
            "asked": asked,
            "got": tokens.output,
        }
        generated = rows.ok & ~rows.outputless
        self._counts.update({name: int(np.sum(values[generated])) for name, values in found.items()})

    def notes(self) -> list[str]:
        counts = self._counts
        notes = [caveat.message for name, caveat in self._imbalances() if not self._often(name)]
        if 0 < counts["events"] * _PACKED <= counts["shown"]:
            notes.append(
                f"The server counted {counts['shown'] / counts['events']:.1f} tokens an event, so ITL is not per "
                "token. If some are hidden reasoning that its `usage` does not declare, TPOT is too low."
            )
        return notes

    def warnings(self) -> Iterator[Caveat]:
        counts = self._counts
        if wrong := counts["shorter"] + counts["longer"]:
            cure = (
                "Length was not forced: use an engine and an API that can force it, and leave forcing on."
                if self._forced is False
                else "Check that the server obeys `ignore_eos` and `max_tokens`, and that replies fit its context."
            )
            yield Caveat(
                Code.LENGTH_MISMATCH,
                f"{wrong:,} of {counts['ok']:,} replies were not of the length asked ({counts['shorter']:,} shorter, "
                f"{counts['longer']:,} longer): {'at least ' if counts['no_usage'] else ''}{counts['got']:,} tokens "
                f"came for {counts['asked']:,} asked. The server did other work than the trace's, so E2E and "
                f"throughput do not compare with other runs. {cure}",
            )
        if counts["no_usage"]:
            yield Caveat(Code.NO_USAGE, f"{self._some('no_usage')} came without token counts, so {self._uncounted()}")
        yield from (caveat for name, caveat in self._imbalances() if self._often(name))

    def _uncounted(self) -> str:
        if self._counts["unstreamed"]:
            return "their output counts for nothing and throughput is too low. Stream them, so that events are counted."
        doubt = f" {self._counts['doubtful']:,} had fewer events than tokens asked for, and may or may not be short."
        return (
            "each event counts as one token. Where an event holds several, throughput is too low and TPOT too high."
            f"{doubt if self._counts['doubtful'] else ''} Make the server, or its proxy, obey "
            "`stream_options.include_usage`."
        )

    def _imbalances(self) -> Iterator[tuple[str, Caveat]]:
        """Each is a warning if it is often so, and else a note."""
        for name, code, what in (
            (
                "silent",
                Code.SILENT_TOKENS,
                "went on well after their last event, and the server counted tokens that no event showed. Special "
                "tokens have no text, and a model may write them when forced past its end. Their E2E, and their TPOT "
                "if they had two events, run to the end of the response, and may be a little high; ITL leaves those "
                """tokens out. On vLLM or SGLang, pass --extra-body '{"skip_special_tokens": false}'.""",
            ),
            (
                "undercounted",
                Code.UNKNOWN_TPOT,
                "had more events than the server counted tokens, so they have no TPOT. It may leave reasoning out of "
                "its count, and throughput is then too low; or a gateway splits tokens. TTFT and E2E hold.",
            ),
            (
                "first_unknown",
                Code.UNKNOWN_TPOT,
                "had fewer events than tokens, and the result does not say how many the first event held, so they "
                "have no TPOT. E2E and throughput hold. Run the trace again, or have each token sent by itself.",
            ),
        ):
            if self._counts[name]:
                yield name, Caveat(code, f"{self._some(name)} {what}")

    def _often(self, name: str) -> bool:
        return self._counts[name] >= _OFTEN * self._counts["ok"]

    def _some(self, name: str) -> str:
        return f"{self._counts[name]:,} of {self._counts['ok']:,} replies"
