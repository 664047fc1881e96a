"""Turns rows into the bytes of requests."""

from functools import lru_cache, partial
from typing import Final, NamedTuple

import msgspec

from replay.run.shard.attempt import Attempt
from replay.run.shard.call import HttpCall
from replay.run.shard.history import LiveTurn
from replay.run.shard.messages import Plan, PlannedRow
from replay.run.shard.prompt import Prompt
from replay.trace.request_ids import LOW_64_BITS, label_of, traceparent_format
from replay.trace.rows import Message, Request
from replay.trace.salt import Salt
from replay.trace.salt_words import salted_text
from replay.wire import Api, BodyOptions, Constraints, api_of, constraints_of, encode_body

_GAP: Final = "\ufdd0gap\ufdd1"
_NOTHING: Final = "%.0r"  # a format that takes its value, and shows none of it
_json = msgspec.json.Encoder().encode


class _Envelope(NamedTuple):
    """What the requests of one pass and tenant to one API of one replica have in common."""

    api: Api
    options: BodyOptions
    head: bytes  # a format, of the request's id, that again for its trace, its conversation, and the body's length
    constraints: Constraints  # of a row with no fields of its own
    salts: list[Salt] | None  # all that a lone text gets; None if its copy must first find its opening


class Encoder:
    def __init__(self, plan: Plan) -> None:
        self.held = self.held_bytes = 0  # built, and not yet sent
        self._plan = plan
        self._arriving: dict[int, dict[int, HttpCall]] = {}  # the turns of conversations that are not all here
        self._envelope, self._around = lru_cache(256)(self._new_envelope), lru_cache(4096)(self._body_around)

    def call_for(self, row: PlannedRow, rank: int) -> HttpCall:
        plan, turn = self._plan, row.turn
        habits = plan.habits
        if habits and (row.leave or habits.patience_ns or habits.retry) and not (turn and turn.phase):
            call: HttpCall = Attempt(row, rank, habits)
        else:
            call = HttpCall(row, rank)
        if not (turn and (plan.compact or plan.live_history)):
            return call
        turns = self._arriving.setdefault(row.conversation, {})
        if plan.compact:
            call.prompt = Prompt(row.request, turns[turn.base].prompt if turn.base >= 0 else None)
        if plan.live_history and not turn.phase:
            call.live = LiveTurn(turns[turn.continues].live if turn.continues >= 0 else None)
        turns[row.position] = call
        if len(turns) == turn.of + turn.past:
            del self._arriving[row.conversation]
        return call

    def build(self, call: HttpCall) -> None:
        plan, row = self._plan, call.row
        request = call.prompt.whole() if call.prompt else row.request
        origin = call.origin = row.replica
        if row.position < 0:
            pass_number = -1  # the warm-up
        elif plan.pass_rows:
            pass_number = row.position // plan.pass_rows
        else:
            pass_number = 0
        api, options, head, call.constraints, salts = self._envelope(origin, pass_number, request.endpoint, row.tenant)
        if call.live:
            request = call.live.request(request, has_template=api.name != "completions")
        first = request.messages[0]
        text = first.content
        # Most short requests are one text, which is several times quicker to put into a body that is kept ready.
        is_lone = len(request.messages) == 1 and not (first.extra or request.extra)
        if is_lone and text and salts is not None and not text.isspace():
            for salt in salts:
                text = salted_text(text, salt.words, salt.text)
            around = self._around(origin, request.endpoint, request.model, first.role, request.output_tokens)
            body = _json(text)[1:-1].join(around)
        else:
            body = encode_body(request if pass_number < 0 else self._salted(request, pass_number, api), options)
            call.constraints = constraints_of(request.extra, options.fields, options.engine)
        request_id = row.request_id
        call.request = head % (request_id, request_id & LOW_64_BITS, row.conversation, len(body)) + body
        call.replica_header = plan.replica_header
        call.reply, call.end_mark = api.reply(options, request.output_tokens), api.end_mark
        if plan.habits and isinstance(call, Attempt):
            call.equip(partial(api.reply, options, request.output_tokens))
        self.held += 1
        self.held_bytes += len(call.request)

    def hold(self, call: HttpCall) -> None:
        """Counts one that has its bytes from an earlier attempt."""
        self.held += 1
        self.held_bytes += len(call.request)

    def let_go(self, call: HttpCall) -> None:
        """It will never be sent."""
        if call.request:
            self.held -= 1
            self.held_bytes -= len(call.request)

    def _salted(self, request: Request, pass_number: int, api: Api) -> Request:
        """The pass's copy of it, with the run's salt."""
        salt, copier = self._plan.salt, self._plan.copier
        if copier:
            request = copier.copy(request, pass_number, api.generates)
        if salt is None:
            return request
        if not self._plan.salts_text:
            return salt.in_images(request)
        return salt.in_request(request) if api.generates else salt.in_each_text(request)

    def _new_envelope(self, origin: int, pass_number: int, endpoint: str | None, tenant: int) -> _Envelope:
        plan, options = self._plan, self._plan.replicas[origin].body
        api = api_of(Request([], 0, endpoint=endpoint), options)
        route, label = plan.replicas[origin].route, label_of(plan.run_id, pass_number)
        is_users = "traceparent" in map(str.lower, route.target.headers)
        trace = _NOTHING if is_users else f"traceparent: {traceparent_format(label)}\r\n"
        session = f"{plan.session_header.replace('%', '%%')}: {label}-%d\r\n" if plan.session_header else _NOTHING
        rest = f"{label}-%d\r\n{trace}{session}Content-Length: %d\r\n\r\n".encode()
        head = route.head(api, options.engine, plan.tenants[tenant]).replace(b"%", b"%%") + rest
        constraints = constraints_of(None, options.fields, options.engine)
        return _Envelope(api, options, head, constraints, self._salts_of_text(pass_number))

    def _salts_of_text(self, pass_number: int) -> list[Salt] | None:
        plan = self._plan
        salts: list[Salt] = []
        if pass_number > 0 and plan.copier:
            if not (salt := plan.copier.plain_salt(pass_number)):
                return None
            salts.append(salt)
        if pass_number >= 0 and plan.salt and plan.salts_text:
            salts.append(plan.salt)
        return salts

    def _body_around(
        self, origin: int, endpoint: str | None, model: str | None, role: str, output_tokens: int
    ) -> list[bytes]:
        request = Request([Message(role, _GAP)], output_tokens, model, endpoint)
        return encode_body(request, self._plan.replicas[origin].body).split(_GAP.encode())
