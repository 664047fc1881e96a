"""The checks of a reply's content."""

import json
import random

import pytest

from replay.wire.faults import loops, text_fault
from replay.wire.schemas import SchemaChecker, Structured, ToolCall

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY}}}


@pytest.mark.parametrize(
    ("text", "answered", "cut_short", "fault"),
    [
        ("Paris is the capital of France.", True, False, None),
        ("", False, False, "empty"),
        (" \n", True, False, "empty"),
        (" ", True, True, None),
        ("Let me think about that", False, False, "empty"),
        ("Let me think about that", False, True, None),
        ("!!!!!!!!!!", True, True, "loop"),
        ("Well, " + "I am a model. " * 5 + "I am", True, True, "loop"),
        ("No, no, no, that is not what I meant when I said it, and you know that.", True, False, None),
        ("caf\ufffd au lait", True, False, "bad_text"),
        ("caf\ufffd", True, True, None),
        ("caf\ufffd", True, False, "bad_text"),
    ],
)
def test_text_faults(text, answered, cut_short, fault):
    assert text_fault(text, answered, tokens=2, cut_short=cut_short) == fault


def test_any_stretch_repeated_to_the_end_loops_and_random_text_never_does():
    chance = random.Random(0)

    def words(count):
        return "".join(f" {chance.randrange(1000):x}" for _ in range(count))

    for _ in range(300):
        stretch = words(chance.randint(1, 30))
        repeated = stretch * max(5, 60 // len(stretch) + 1)
        assert loops(words(chance.randint(0, 20)) + repeated[: len(repeated) - chance.randrange(len(stretch))])
        assert not loops(words(chance.randint(1, 200)))


@pytest.mark.parametrize(
    ("fields", "answer", "calls", "cut_short", "fault"),
    [
        (TOOLS, "", [("weather", '{"city": "Oslo"}')], False, None),
        (TOOLS, "", [("weather", '{"city": 3}')], False, "bad_tool_call"),
        (TOOLS, "", [("whether", '{"city": "Oslo"}')], False, "bad_tool_call"),
        (TOOLS, "", [("weather", '{"city": "Os')], False, "bad_tool_call"),
        (TOOLS, "", [("weather", '{"city": "Os')], True, None),
        (TOOLS, "", [("wea", "")], True, None),
        (TOOLS, "", [("weather", "!!!!!!!!!!")], True, "bad_tool_call"),
        (TOOLS, "", [("weather", "{}"), ("weather", "{")], True, "bad_tool_call"),
        (TOOLS, "It rains.", [], False, None),
        (TOOLS | {"tool_choice": "required"}, "", [], False, "bad_tool_call"),
        (TOOLS | {"tool_choice": "required"}, "", [], True, None),
        (FORMAT, '{"city": "Oslo"}', [], False, None),
        (FORMAT, '{"town": "Oslo"}', [], False, "bad_json"),
        (FORMAT, '{"city": "Os', [], True, None),
        (FORMAT, "Oslo, I think", [], True, "bad_json"),
        ({"response_format": {"type": "json_object"}}, "[1]", [], False, "bad_json"),
        ({"response_format": {"type": "text"}}, "Oslo", [], False, None),
    ],
)
def test_schema_faults(fields, answer, calls, cut_short, fault):
    reply = Structured(answer, [ToolCall(*call) for call in calls], cut_short)
    assert SchemaChecker({}).fault(reply, json.dumps(fields)) == fault
    assert SchemaChecker(fields).fault(reply, None) == fault


@pytest.mark.parametrize("schema", [{"type": "nonsense"}, {"$ref": "#"}, {"$ref": "URL/schema.json"}, 7])
def test_a_schema_that_cannot_be_used_blames_no_reply_and_fetches_nothing(schema, serve):
    server = serve()
    fields = json.dumps({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
    assert SchemaChecker({}).fault(Structured("{}", [], False), fields.replace("URL", server.url)) is None
    assert not server.gets
