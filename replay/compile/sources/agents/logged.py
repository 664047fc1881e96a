"""The record of one model call, which every reader of a log yields."""

from collections.abc import Sequence

import msgspec

from replay.compile.sources.bodies import Body

COUNTED_ONCE = "Records of a call that was already counted: {}."


class Wait(msgspec.Struct, frozen=True):
    """When a call is due, in a file that states its graph and has no clock."""

    after: Sequence["LoggedCall"]  # none: it counts from its conversation's start
    think_ns: int = 0
    floor_ns: int = 0  # from its conversation's start


class LoggedCall(msgspec.Struct, kw_only=True, eq=False):
    """Whatever a log says of a call. A reader leaves out what it does not know."""

    id: str | None = None  # a second record with the same one is the same call
    start_ns: int
    end_ns: int | None = None
    wait: Wait | None = None  # None: it follows from the times
    model: str | None = None

    thread: str | None = None  # the recorded id of its conversation, or of its sub-agent
    parent: str | None = None  # of a sub-agent: the thread that started it
    agent: str | None = None  # a sub-agent's name, where that is not its thread's id
    background: bool = False  # a sub-agent that nothing waits for
    loose: bool = False  # the thread may be only a piece of a conversation, as a trace of spans is

    # The prompt, by the best account that the log has: all of it, the ids of its blocks, or its length alone.
    body: Body | None = None
    blocks: Sequence[int] = ()
    block_tokens: int = 0
    input_tokens: int = 0  # cached ones included
    cached_tokens: int | None = None
    resends_history: bool = False  # it continues its thread's last prompt, whatever the provider still had cached
    opening: tuple[str, int] = ("", 0)  # the name and length of a start that it shares with other conversations

    extra: str | None = None  # fields of the request, as JSON, where there is no `body`

    output_tokens: int | None = None
    reply: str | None = None  # counted where there is no `output_tokens`

    @property
    def until_ns(self) -> int:
        return max(self.start_ns, self.end_ns or self.start_ns)
