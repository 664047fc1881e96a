"""Notices a server that refuses everything, and guesses the cure from what it says."""

import re
from collections.abc import Callable

from replay.errors import as_flag, setting, spell
from replay.run.shard.call import Call
from replay.trace.outcome import Stop, StopReason
from replay.wire import message_in

_FIRST = 10

_UNFORCED, _ENGINE, _BODY = setting("force_length", False), setting("engine"), setting("extra_body")

_ADVICE = (  # the status, the server's words, and the cure; most specific first
    ("40[13]", "", f"Set OPENAI_API_KEY, or pass the key with {setting('headers')}."),
    ("3..", "", f"Redirects are not followed: give that address as {setting('url')}."),
    ("", "ignore_eos|min_tokens", f"Pass {_UNFORCED}, or name the server's kind with {_ENGINE}."),
    ("", "context|too long|max.model.len", "Filter the trace: replay convert TRACE -o NEW --max-total-tokens N."),
    ("", "max_completion_tokens", f"Pass {setting('engine', 'openai')}, which sends max_completion_tokens."),
    ("", "temperature", f"""Leave it out with {_BODY} '{{"temperature": null}}'."""),
    ("", "stream_options", f"""Leave it out with {_BODY} '{{"stream_options": null}}'."""),
    ("", "chat.template", f"The model has no chat template: pass {setting('endpoint', 'completions')}."),
    ("", "(?i)model", f"Check {setting('model')}."),
    ("40[45]", "", f"Check {setting('url')} and {setting('endpoint')}."),
    ("400|422", "", f"If it refuses a field, pass {_ENGINE} or {_UNFORCED}, or null it in {_BODY}."),
    ("", "", f"See the server's log; {setting('wait_s', 'S')} waits for one that is starting."),
)


def advice_for(http_status: int | None, said: str) -> str:
    return next(
        cure for status, words, cure in _ADVICE if re.match(status, str(http_status)) and re.search(words, said)
    )


def cure_for(error: str) -> str:
    """For callers that hold only a request's stored error."""
    status = re.match(r"HTTP (\d+)", error)
    return advice_for(int(status[1]) if status else None, error)


class Refusals:
    def __init__(self, scrub: Callable[[str], str]) -> None:
        self._scrub = scrub
        self._first: list[Call] = []

    def watch(self, call: Call) -> None:
        if len(self._first) < _FIRST:
            self._first.append(call)

    def verdict(self) -> Stop | None:
        """A reason to stop, if the first requests were all refused. Too much load (429) is a finding, not a refusal."""
        refused = sum(
            call.status in ("http_error", "connect_error") and call.http_status != 429 for call in self._first
        )
        if refused < _FIRST:
            return None
        first = self._first[0]
        error, advice = first.error(self._scrub).rstrip("."), advice_for(first.http_status, message_in(first.said))
        return Stop(
            StopReason.REFUSED, f"The first {_FIRST} requests were all refused: {error}. {spell(advice, as_flag)}"
        )
