"""Files that list what each turn adds: rollouts of reinforcement learning, and SGLang's agentic set."""

import itertools
from collections.abc import Iterator

from replay.compile.conversation import Note, Part, Passage
from replay.compile.sources.blocks import message_of_length
from replay.compile.sources.call import IN_TURN, Boundary, Call, Found
from replay.compile.sources.logs.fields import name, objects
from replay.compile.sources.logs.reader import LogReader
from replay.compile.sources.values import BadRow, SourceRecord, count, nested, shown, tokens


class Rollouts(LogReader):
    """A prompt's length, and for each step the lengths of the reply and of the observation that follows it."""

    name = "rollouts"
    keys = "group prompt_len out_lens obs_lens"

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return record.keys() >= {"prompt_len", "out_lens", "obs_lens"}

    def read(self, record: SourceRecord) -> Iterator[Found]:
        replies, observations = _lengths(record, "out_lens"), _lengths(record, "obs_lens")
        if len(observations) < len(replies) - 1:
            raise BadRow(f"has {len(replies)} replies, but only {len(observations)} observations between them")
        prompt = message_of_length(max(1, count(record.get("prompt_len"), "prompt_len")))
        if group := name(record, "group"):
            yield Note("The rollouts of one group are taken to have the same prompt.")
            prompt = Part("user", passages=[Passage(f"group/{group}", prompt.tokens, [0])])
        said = itertools.chain([prompt], (message_of_length(max(1, each)) for each in observations))
        for turn, (reply, message) in enumerate(zip(replies, said, strict=False)):
            call = Call(is_timed=False, wait=IN_TURN, session=self.place, turn=turn, output_tokens=reply)
            call.messages, call.adds, call.is_exact = [message], True, True
            yield call
        yield Boundary()


class SglangAgentic(LogReader):
    """For each turn, its new messages and the length of its whole prompt. It has no replies."""

    name = "sglang-agentic"

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        match record.get("conversations"):
            case [[{"messages": list()}, *_], *_]:
                return True
        return False

    def pieces(self, record: SourceRecord) -> Iterator[tuple[str, SourceRecord]]:
        if not isinstance(conversations := record.get("conversations"), list):
            raise BadRow("has no list of conversations")
        return ((f", conversation {number}", {"turns": turns}) for number, turns in enumerate(conversations, 1))

    def read(self, record: SourceRecord) -> Iterator[Found]:
        for number, turn in enumerate(objects(record["turns"], "turns")):
            call = Call(is_timed=False, wait=IN_TURN, session=self.place, turn=number)
            call.input_tokens, call.output_tokens = tokens(turn, "prompt_tokens") or 0, tokens(turn, "output_tokens")
            self.take_request(call, {"messages": turn.get("messages"), "tools": turn.get("tools")}, "messages")
            call.adds = number > 0
            yield call
        yield Boundary()


def _lengths(record: SourceRecord, key: str) -> list[int]:
    if not isinstance(listed := nested(record.get(key), key), list):
        raise BadRow(f"has {shown(listed)} as its {key}, which is not a list")
    return [count(each, key) for each in listed]
