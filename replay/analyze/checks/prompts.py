"""`prompt_mismatch`: the server counted other prompts than the trace holds.

Bounds catch a prompt that was cut or grew much. A wrong tokenizer on short prompts stays within them, but shows as a
slope: what a template adds does not grow with the prompt.
"""

import json
from collections.abc import Iterator

import numpy as np

from replay.analyze.findings import Code, Finding
from replay.analyze.metrics import Floats, total
from replay.analyze.requests import Requests
from replay.analyze.run import Run
from replay.trace.template import SLACK_SHARE, SLACK_TOKENS, TEMPLATE_TOKENS, TOKENS_A_TURN, most_tokens_of

_PASS_TOKENS = 8  # the word that opens each pass of a loop

_SLOPES = -0.03, 0.08  # more is allowed upwards, since longer prompts tend to hold more messages
_LEAST_SPREAD_TOKENS = 3  # that a slope must explain: merges at the seams alone move a count by a token or two
_STANDARD_ERRORS = 4  # every run is tested, so chance must almost never pass
_FEWEST_FOR_A_SLOPE = 5  # fewer points lie on a line by chance
_CUT_TO = 0.5  # of a prompt's tokens: a better tokenizer than the trace's may save nearly as much, on code
_MANY_CUT = 0.01  # of the prompts: enough to decide a p99


class PromptMismatch(Finding, frozen=True):
    code = Code.PROMPT_MISMATCH
    shorter: int
    longer: int
    prompts: int
    slope: float  # the tokens that the server counts more, for each of the trace's
    server_tokens: int
    trace_tokens: int
    cut: int  # of the shorter ones, those that no tokenizer explains

    @property
    def eased(self) -> bool:
        return self.cut >= _MANY_CUT * self.prompts


def check_prompts(run: Run) -> Iterator[Finding]:
    prompts, settings = _counted(run.requests), run.metadata.settings
    if not len(prompts):
        return
    added, slack = prompts.tokens_in - prompts.input_tokens, prompts.input_tokens * SLACK_SHARE + SLACK_TOKENS
    endpoints = [settings.endpoint or name for name in run.names["endpoint"]]
    template = np.array([0 if name == "completions" else TEMPLATE_TOKENS for name in endpoints])[prompts.endpoint]
    most = template + TOKENS_A_TURN * prompts.turn + prompts.field_tokens + _added_by_the_run(run) + slack
    # Each text to embed has marks of its own, a query is read once a document, and an image costs what it costs.
    unbounded = prompts.outputless | (prompts.image_tokens > 0)
    shorter, longer = total(added < -slack), total((added > most) & ~unbounded)

    plain = prompts[(prompts.turn == 0) & (prompts.field_tokens == 0) & ~unbounded]
    templates = plain.model * len(endpoints) + plain.endpoint  # a number for each pair of model and API
    alike = (plain[templates == each] for each in np.flatnonzero(np.bincount(templates)))
    slope = max((_clear_slope(each.input_tokens, each.tokens_in) for each in alike), key=abs, default=0)
    if shorter or longer or slope:
        ours = total(prompts.input_tokens) + total(prompts.tool_tokens)
        cut = total((added < -slack) & (prompts.tokens_in <= _CUT_TO * prompts.input_tokens))
        yield PromptMismatch(shorter, longer, len(prompts), slope, total(prompts.tokens_in), ours, cut)


def length_ratio(requests: Requests) -> float:
    """The tokens that the server counted, for each that the trace does."""
    prompts = _counted(requests)
    ours = total(prompts.input_tokens) + total(prompts.tool_tokens)
    return total(prompts.tokens_in) / ours if ours else 1


def _counted(requests: Requests) -> Requests:
    return requests[requests.ok & requests.prompt_counted & (requests.input_tokens >= 0)]


def _added_by_the_run(run: Run) -> int:
    settings = run.metadata.settings
    body = json.dumps(settings.extra_body) if settings.extra_body else None
    salt_tokens = len((settings.salt or "").encode())  # at most one a byte
    return salt_tokens + most_tokens_of(body) + (_PASS_TOKENS if settings.load.loop else 0)


def _clear_slope(ours: Floats, theirs: Floats) -> float:
    """The least-squares slope of added tokens on prompt length, or 0 if a template or chance could explain it."""
    if len(ours) < _FEWEST_FOR_A_SLOPE:
        return 0
    (length_variance, covariance), (_, added_variance) = np.cov(ours, theirs - ours, bias=True)
    if length_variance < 1:
        return 0
    slope = covariance / length_variance
    explained = slope * covariance
    significant = explained * (len(ours) - 2) > _STANDARD_ERRORS**2 * (added_variance - explained)
    large = explained > _LEAST_SPREAD_TOKENS**2 and not _SLOPES[0] < slope < _SLOPES[1]
    return float(slope) if significant and large else 0
