"""Notices a server that refuses everything, and guesses the cure from what it says."""

import json
import re
from collections.abc import Callable

from replay.errors import setting
from replay.run.shard.attempt import Attempt
from replay.run.shard.call import HttpCall
from replay.trace.outcome import Status, Stop, StopReason
from replay.wire import message_in

_FIRST = 10  # so many refusals in a row are a mistake in the set-up, and not chance

_ECHOED_BODY = re.compile(r"""["']input["']: *[{\[].*""", re.S)  # pydantic repeats the request, with all its fields
_TOO_LONG = r"(?i)context.(length|size|window)|a context of|too long|max.model.len|tokens.*must be <=|than \d+ tokens"


def _leave_out(field: str) -> str:
    return f"Leave it out with {setting('extra_body', json.dumps({field: None}))}."


ONLY_HTTP1 = "replay speaks HTTP/1.1: check the URL's scheme and port, or let the gateway take HTTP/1.1."
_ONLY_IGNORE_EOS = f"{_leave_out('min_tokens')} ignore_eos still forces the length."
_BY_STATUS = {
    "40[13]": f"Set OPENAI_API_KEY (for the Messages API, ANTHROPIC_API_KEY), or pass {setting('api_key_env')}.",
    "407": "The proxy wants a login: put it in the proxy's URL, or add the server to NO_PROXY.",
    "413": "The requests are larger than it, or a gateway before it, takes. In nginx, raise client_max_body_size.",
    "426|464|505": ONLY_HTTP1,
    "3..": f"Redirects are not followed: give that address as {setting('url')}.",
    "50[234]": "The server, or a gateway before it, is down or overloaded: see its log.",
}
_BY_WORDS = {  # the server's own; most specific first
    _TOO_LONG: "Filter the trace: replay convert TRACE -o NEW --max-total-tokens N.",
    "(?is)min_tokens.*speculative": _ONLY_IGNORE_EOS,
    "ignore_eos": f"Pass {setting('force_length', False)}, or name the server's kind with {setting('engine')}.",
    "min_(new_)?tokens|min_length": _ONLY_IGNORE_EOS,
    "max_tokens.*max_completion_tokens": f"Pass {setting('engine', 'openai')}, which sends max_completion_tokens.",
    "missing field .texts": f"Pass {setting('engine', 'tei')}, which sends the documents as `texts`.",
    "cache_salt": f"Pass a new {setting('salt', 'TEXT')} for each run, which is sent in its place.",
    **{field: _leave_out(field) for field in ("temperature", "stream_options")},
    "chat.template": f"If the model has no chat template, pass {setting('endpoint', 'completions')}.",
    "(?i)model.*(not found|not exist)|(unknown|invalid|no such) model": f"Check {setting('model')}.",
}


def advice_for(http_status: int | None, said: str) -> str:
    """It names a field only if the server did."""
    status, said = str(http_status), _ECHOED_BODY.sub("", said[:2000])
    cures = [cure for pattern, cure in _BY_STATUS.items() if re.fullmatch(pattern, status)]
    cures += [cure for pattern, cure in _BY_WORDS.items() if re.search(pattern, said)]
    if http_status in (404, 405):
        cures.append(f"The server may not have this API. Check {setting('url')} and {setting('endpoint')}.")
    return cures[0] if cures else "See the server's log."


class Refusals:
    def __init__(self, scrub: Callable[[str], str], replicas: int) -> None:
        self._scrub = scrub
        self._first: list[HttpCall] = []
        self._wanted = [-(-_FIRST // replicas)] * replicas  # some of each replica's, since one may refuse alone
        self._total = sum(self._wanted)

    def watch(self, calls: list[HttpCall]) -> None:
        for call in calls if len(self._first) < self._total else ():
            if self._wanted[call.origin]:
                self._wanted[call.origin] -= 1
                self._first.append(call)

    def follow(self, earlier: HttpCall, attempt: HttpCall) -> None:
        """A request is refused only if its last attempt is."""
        if earlier in self._first:
            self._first[self._first.index(earlier)] = attempt

    def verdict(self) -> Stop | None:
        """A reason to stop, if the first requests were all refused."""
        if len(self._first) < self._total or not all(map(_was_refused, self._first)):
            return None
        first = self._first[0]
        error, advice = first.error(self._scrub).rstrip("."), advice_for(first.http_status, message_in(first.said))
        return Stop(StopReason.REFUSED, f"The first {self._total} requests were all refused: {error}. {advice}")


def _was_refused(call: HttpCall) -> bool:
    """Too much load (429) is a finding, not a refusal. TGI refuses inside a 200, with an error before any token."""
    if isinstance(call, Attempt) and not call.is_last:
        return False
    if call.status is Status.STREAM_ERROR:
        return bool(call.said) and not call.reply.chunk_ns and b"overloaded" not in call.said
    return call.status in (Status.HTTP_ERROR, Status.CONNECT_ERROR) and call.http_status != 429
