"""A copy keeps what different users share, and nothing else."""

import json
import random
import tomllib

import pytest

import replay
from replay.trace.copies import Copier, SamplePrompt, copier_for, find_openings
from replay.trace.read import TraceFile
from replay.trace.rows import Message, Request
from replay.trace.salt_words import SALT_TOKENS, TextKind
from tests.run.record import reuse
from tests.support import ROOT, public_data
from tests.trace.graphs import random_sessions

BANK = "You are the assistant of a bank."


def chat(*texts, system=None, tools=None):
    messages = [Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    extra = tools and json.dumps({"tools": [{"type": "function", "function": {"name": tools}}]})
    return Request([Message("system", system)] * bool(system) + messages, 2, extra=extra)


def words_in(request):
    return " ".join(message.content or "" for message in request.messages).split()


def kept(*requests):
    """For each conversation of one request, the text that its copy begins with too."""
    copier = Copier(find_openings(map(SamplePrompt, range(len(requests)), requests)), TextKind.UNKNOWN)
    pairs = [(words_in(each), words_in(copier.copy(each, 1))) for each in requests]
    assert all(len(copy) == len(original) + SALT_TOKENS for original, copy in pairs)
    return [" ".join(original[: reuse([original, copy])[1]]) for original, copy in pairs]


def test_a_system_prompt_is_kept_as_far_as_two_conversations_share_it():
    others = [chat(f"Question {n}?", system=f"{n:03} is my number.") for n in range(40)]
    mine = chat("Hello.", system=f"{BANK} Serve Ann."), chat("Help!", system=f"{BANK} Serve Abe.")
    assert kept(*mine, *others) == [f"{BANK} Serve"] * 2 + [""] * 40


def test_a_lone_conversation_keeps_its_system_prompt_and_so_do_identical_ones():
    assert kept(chat("Hello.", system=BANK)) == [BANK]
    assert kept(*[chat("Hello.", system=BANK)] * 3) == [BANK] * 3


def test_examples_that_many_open_with_are_kept_but_a_continued_prompt_is_not():
    assert kept(*(chat("1+1?", "2", f"{n}+{n}?") for n in range(3))) == ["1+1? 2"] * 3
    assert kept(chat("Read this long text."), chat("Read this long", "Done.", "Thanks."), chat("Other.")) == [""] * 3


def test_tools_are_kept_only_where_they_are_shared():
    requests = chat("a", tools="find"), chat("b", tools="find"), chat("c", tools="own")
    copier = Copier(find_openings(map(SamplePrompt, range(3), requests)), TextKind.UNKNOWN)
    assert [copier.copy(each, 1).extra == each.extra for each in requests] == [True, True, False]


@pytest.mark.parametrize("seed", range(20))
def test_copies_share_the_whole_messages_that_their_originals_do(seed):
    sessions = random_sessions(random.Random(seed))
    prompts = [SamplePrompt(number, turn["request"]) for number, turns in enumerate(sessions) for turn in turns]
    copier = Copier(find_openings(prompts), TextKind.UNKNOWN)
    originals, copies = ([copier.copy(each.request, number).messages for each in prompts] for number in (0, 7))
    assert reuse([map(repr, each) for each in copies]) == reuse([map(repr, each) for each in originals])


def hit_rate(trace, copies):
    """Of the last of so many copies, for a cache with no limit."""
    file = TraceFile(trace)
    copier, requests = copier_for(file), list(file.requests())
    prompts = [words_in(copier.copy(each, number)) for number in range(copies) for each in requests]
    assert sum(map(len, prompts)) == copies * file.integers("input_tokens").sum()
    return sum(reuse(prompts)[-len(requests) :]) / sum(map(len, prompts[-len(requests) :]))


@pytest.mark.parametrize("name", ["chat", "agent", "rag"])
def test_a_copy_of_a_ready_recipe_hits_its_prefix_and_its_own_history(name, tmp_path):
    recipe = tomllib.loads((ROOT / f"traces/{name}.toml").read_text()) | {"tokenizer": "words", "n": 3}
    trace = replay.compile_trace(recipe, tmp_path / "t.parquet")
    rows = replay.load(trace).to_pylist()
    prefixes = [len(row["messages"][0]["content"][: row["opening_chars"]].split()) for row in rows]
    expected = sum(max(row["prefix_tokens"], prefix) for row, prefix in zip(rows, prefixes, strict=True))
    assert name == "rag" or set(prefixes) == {recipe["traffic"][0]["prefix_tokens"]}
    assert hit_rate(trace, 2) == pytest.approx(expected / sum(row["input_tokens"] for row in rows), abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [30, 1000])
def test_a_second_pass_of_mooncake_gains_nothing_on_the_first(tmp_path, rows):
    traffic = {"source": str(public_data("mooncake_synthetic.jsonl")), "max_input_tokens": 30_000}
    recipe = {"tokenizer": "words", "n": rows, "traffic": [traffic | {"fit_context": 4096}]}
    file = TraceFile(replay.compile_trace(recipe, tmp_path / "t.parquet"))
    copier, requests = copier_for(file), list(file.requests())
    prompts = [words_in(copier.copy(each, number)) for number in (0, 1) for each in requests]
    hits = reuse(prompts)
    assert sum(hits[rows:]) - sum(hits[:rows]) < 0.02 * file.integers("input_tokens").sum()
