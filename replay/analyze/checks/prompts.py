"""`prompt_mismatch`: the server counted other prompts than the trace holds."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from replay.analyze.batch import Batch
from replay.analyze.caveats import Caveat, Code
from replay.analyze.metrics import Floats
from replay.trace.metadata import RunMetadata
from replay.trace.read import TraceFile
from replay.trace.rows import requests_in
from replay.trace.template import TEMPLATE_TOKENS, TOKENS_A_TURN

_TOOLS_PREAMBLE_TOKENS = 400
_TOOLS_GROWTH = 3  # a template may indent their JSON
_PASS_TOKENS = 8  # the word that opens each pass of a loop
_MEDIA = re.compile(r'"type":\s*"(image_url|video_url|audio_url|input_audio|file)"')
_SLACK, _SLACK_TOKENS = 0.03, 4  # a template trims white space, and tokens merge at its seams
_SLOPES = -0.03, 0.08  # more is allowed upwards, since longer prompts tend to hold more messages
_LEAST_SPREAD_TOKENS = 3


class PromptCounts:
    """Bounds catch a prompt that was cut or grew much. A wrong tokenizer on short prompts stays within them, but
    shows as a slope: what a template adds does not grow with the prompt."""

    columns = ("extra", "model", "endpoint")

    def __init__(self, run: RunMetadata, file: TraceFile) -> None:
        self._file, self._endpoint = file, run.settings.endpoint
        salt, body = run.settings.salt, run.settings.extra_body
        self._run_tokens = len((salt or "").encode()) + _most_tokens(json.dumps(body) if body else None)
        self._run_tokens += _PASS_TOKENS * bool(run.settings.load.loop)
        self._counts: Counter[str] = Counter()
        # For each template, the sums of products of 1, the prompt's length and what the server added to it.
        self._moments: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros((3, 3)))

    def add(self, rows: Batch) -> None:
        ours, theirs = rows["input_tokens"], rows["server_input_tokens"]
        counted = rows.ok & (theirs > 0) & (ours >= 0)
        extras, extra = rows.labels("extra")
        tools = np.nan_to_num(rows["tool_tokens"])  # a template may also drop them
        fields = np.array([_most_tokens(text) for text in extras])[extra]
        fields = np.maximum(fields, _TOOLS_PREAMBLE_TOKENS * (tools > 0) + _TOOLS_GROWTH * tools)
        fields[rows.outputless] = np.inf  # each text has marks of its own, and a query is read once a document
        added, slack = theirs - ours, ours * _SLACK + _SLACK_TOKENS
        bare = self._endpoint == "completions" if self._endpoint else rows.among("endpoint", "completions")
        most = np.where(bare, 0, TEMPLATE_TOKENS) + TOKENS_A_TURN * rows["turn"] + fields + self._run_tokens + slack
        found = {"counted": counted, "fewer": added < -slack, "more": added > most}
        found |= {"ours": ours + tools, "theirs": theirs}
        self._counts.update({name: int(values[counted].sum()) for name, values in found.items()})

        (models, model), (endpoints, endpoint) = rows.labels("model"), rows.labels("endpoint")
        template = np.where(counted & (rows["turn"] == 0) & (fields == 0), model * len(endpoints) + endpoint, -1)
        terms = np.stack([np.ones(len(rows)), ours, added])
        for code in np.unique(template[template >= 0]):
            own = terms[:, template == code]
            self._moments[models[code // len(endpoints)], endpoints[code % len(endpoints)]] += own @ own.T

    def warnings(self) -> Iterator[Caveat]:
        counts = self._counts
        more = 0 if counts["more"] and self._has_media else counts["more"]
        slope = max(map(_clear_slope, self._moments.values()), key=abs, default=0)
        if differing := counts["fewer"] + more:
            what = (
                f"counts differ from the trace's for {differing:,} of {counts['counted']:,} prompts "
                f"({counts['fewer']:,} shorter, {more:,} longer than a chat template explains)"
            )
        elif slope and not self._has_media:
            what = f"tokenizer seems to differ: it counts {100 + 100 * slope:.0f} tokens for 100 of the trace's"
        else:
            return
        cut = (
            "If it cuts long prompts to fit its context, raise that. Otherwise compile"
            if counts["fewer"]
            else "Compile"
        )
        yield Caveat(
            Code.PROMPT_MISMATCH,
            f"The server's {what}. With its template, it counted {counts['theirs']:,} prompt tokens where the trace "
            f"has {counts['ours']:,}. So it did other prefill work than the trace states, which moves TTFT. {cut} "
            "the trace with the model's `--tokenizer`.",
        )

    @cached_property
    def _has_media(self) -> bool:
        """Only the server can count an image. This reads the prompts, so it is asked only before a warning."""
        batches = self._file.batches(self._file.request_columns)
        messages = (message for batch in batches for request in requests_in(batch) for message in request.messages)
        return any(message.extra and _MEDIA.search(message.extra) for message in messages)


def _most_tokens(body_fields: str | None) -> int:
    """The most that further body fields can add to a prompt."""
    if body_fields and any(f'"{name}"' in body_fields for name in ("tools", "functions", "documents", "json_schema")):
        return _TOOLS_PREAMBLE_TOKENS + len(body_fields.encode())
    return 0


def _clear_slope(moments: Floats) -> float:
    """The least-squares slope of added tokens on prompt length, or 0 if a template or chance could explain it."""
    count, means = moments[0, 0], moments[0, 1:] / moments[0, 0]
    (length_variance, covariance), (_, added_variance) = moments[1:, 1:] / count - np.outer(means, means)
    if count < 5 or length_variance < 1:
        return 0
    slope = covariance / length_variance
    explained = slope * covariance
    significant = explained * (count - 2) > 16 * (added_variance - explained)  # four standard errors
    large = explained > _LEAST_SPREAD_TOKENS**2 and not _SLOPES[0] < slope < _SLOPES[1]
    return float(slope) if significant and large else 0
