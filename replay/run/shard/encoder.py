"""Turns rows into the bytes of requests, ahead of their time where that can be."""

from dataclasses import replace

import xxhash

from replay.run.shard.call import Call
from replay.run.shard.messages import Plan, Row
from replay.run.shard.prompt import Prompt
from replay.wire import APIS, BodyOptions, api_of, encode_body


class Encoder:
    def __init__(self, plan: Plan) -> None:
        self.held = self.held_bytes = 0  # built, and not yet sent
        self._plan = plan
        self._heads = [{name: replica.route.head(api) for name, api in APIS.items()} for replica in plan.replicas]
        self._options = {(index, 0): replica.body for index, replica in enumerate(plan.replicas) if not plan.pass_rows}
        self._arriving: dict[int, dict[int, Prompt]] = {}  # the turns of compact conversations that are not all here

    def call_for(self, row: Row, rank: int) -> Call:
        if not (row.turn and self._plan.compact):
            return Call(row, rank=rank)
        turns = self._arriving.setdefault(row.conversation, {})
        prompt = turns[row.position] = Prompt(row.request, turns.get(row.turn.base))
        if len(turns) == row.turn.of:
            del self._arriving[row.conversation]
        return Call(row, rank=rank, prompt=prompt)

    def build(self, call: Call) -> None:
        plan, row = self._plan, call.row
        request = call.prompt.whole() if call.prompt else row.request
        origin = call.origin = row.conversation % len(plan.replicas)
        lap = -1 if row.position < 0 else plan.pass_rows and row.position // plan.pass_rows
        options = self._options.get((origin, lap)) or self._options_for(origin, lap)
        api, body = api_of(request, options), encode_body(request, options)
        label = f"{plan.run_id}-{'warmup' if lap < 0 else f'pass{lap}'}" if lap else plan.run_id
        session = f"{plan.session_header}: {label}-{row.conversation}\r\n" if plan.session_header else ""
        rest = f"{label}-{row.request_id}\r\n{session}Content-Length: {len(body)}\r\n\r\n"
        call.request = b"".join((self._heads[origin][api.name], rest.encode(), body))
        call.reply, call.end_mark = api.reply(options, request.output_tokens), api.end_mark
        self.held += 1
        self.held_bytes += len(call.request)

    def let_go(self, call: Call) -> None:
        """It will never be sent."""
        if call.request:
            self.held -= 1
            self.held_bytes -= len(call.request)

    def _options_for(self, origin: int, lap: int) -> BodyOptions:
        """A warm-up shares no salt with the measured prompts, and each pass opens with a word of its own."""
        usual = self._plan.replicas[origin].body
        opening = xxhash.xxh32_hexdigest(b"%d" % lap)[:6]
        salt = None if lap < 0 else f"{opening} {usual.salt}" if usual.salt else opening
        if len(self._options) > 1000:
            self._options.clear()
        options = self._options[origin, lap] = replace(usual, salt=salt)
        return options
