"""`length_mismatch`, `no_usage` and `silent_tokens`: replies whose tokens are not those asked for, or not all seen."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from replay.analyze.batch import Batch
from replay.analyze.caveats import Caveat, Code
from replay.analyze.metrics import Mask
from replay.trace.metadata import RunMetadata

_SILENT_SHARE = 0.1  # of a reply's tokens, of its decode time, and of the replies
_LEAST_SILENCE_MS = 20
_PACKED = 1.5  # tokens an event


class Replies:
    columns = ("finish_reason",)

    def __init__(self, run: RunMetadata) -> None:
        self._forced = run.server.forces_length
        self._counts: Counter[str] = Counter()

    def add(self, rows: Batch) -> None:
        asked, got = rows["output_tokens"], rows.tokens_out
        # An event holds one token or more, so too few events prove nothing unless the server also stopped by itself.
        known_short = rows.has_usage | rows.among("finish_reason", "stop", "tool_calls", "content_filter")
        known_short |= (rows.events == 0) & ~rows.among("finish_reason", "length")
        found = {
            "ok": rows.ok,
            "shorter": (got < asked) & known_short,
            "longer": got > asked,
            "no_usage": ~rows.has_usage,
            "doubtful": (got < asked) & ~known_short,
            "silent": _ended_in_silence(rows),
            "events": rows.events,
            "asked": asked,
            "got": got,
        }
        self._counts.update({name: int(np.sum(values[rows.ok])) for name, values in found.items()})

    def notes(self) -> list[str]:
        counts = self._counts
        if not 0 < counts["events"] * _PACKED <= counts["got"] or self._often_silent():
            return []
        return [
            f"The server counted {counts['got'] / counts['events']:.1f} tokens an event, so ITL is not per token. If "
            "it never streamed some of them, such as hidden reasoning, TPOT is too low."
        ]

    def warnings(self) -> Iterator[Caveat]:
        counts = self._counts
        if wrong := counts["shorter"] + counts["longer"]:
            cure = (
                "Length was not forced: use an engine that can force it, and leave forcing on."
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
            doubt = f" {counts['doubtful']:,} had fewer events than tokens asked for, and may or may not be short."
            yield Caveat(
                Code.NO_USAGE,
                f"{counts['no_usage']:,} of {counts['ok']:,} replies came without token counts, so each event counts "
                "as one token. Where an event holds several, throughput is too low and TPOT too high."
                f"{doubt if counts['doubtful'] else ''} Make the server, or its proxy, obey "
                "`stream_options.include_usage`.",
            )
        if self._often_silent():
            yield Caveat(
                Code.SILENT_TOKENS,
                f"{counts['silent']:,} of {counts['ok']:,} replies went on well after their last text, and the server "
                "counted tokens that no event showed. Special tokens have no text, and a model may write them when "
                "forced past its end. TPOT and E2E stop at the last text, so they are too low; TTFT and throughput "
                """hold. On vLLM or SGLang, pass --extra-body '{"skip_special_tokens": false}'.""",
            )

    def _often_silent(self) -> bool:
        return self._counts["silent"] >= max(_SILENT_SHARE * self._counts["ok"], 1)


def _ended_in_silence(rows: Batch) -> Mask:
    """The time after the last event fits the tokens that had none. Several tokens an event leave no such time."""
    unseen, silence_ms = rows.tokens_out - rows.events, rows.ms("last_token_ns", "end_ns")
    decode_ms = rows.ms("first_token_ns", "last_token_ns")
    least_ms = np.maximum(unseen * decode_ms / np.maximum(rows.gaps, 1) / 2, _SILENT_SHARE * decode_ms)
    steady = rows.gaps > 0
    return steady & (unseen >= _SILENT_SHARE * rows.tokens_out) & (silence_ms > np.maximum(least_ms, _LEAST_SILENCE_MS))
