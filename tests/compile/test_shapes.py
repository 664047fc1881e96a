import itertools
import random
import statistics
from collections import Counter

import numpy as np
import pytest

from replay.compile import draws
from replay.compile.trace import compile_trace
from replay.errors import InputError
from replay.trace.read import TraceFile
from tests.compile.samples import encoded, pairs, shared_starts
from tests.support import ROOT

SMALL = {"input_tokens": 2, "output_tokens": 1}


def drawn(spec, count=20_000):
    return list(itertools.islice(draws.lengths(spec).draws(draws.Stream("test")), count))


@pytest.mark.parametrize("spec", ["normal:2048,256", "lognormal:2048,256", "uniform:1605,2491"])
def test_lengths_have_the_mean_and_spread_asked_for(spec):
    values = drawn(spec)
    assert statistics.mean(values) == pytest.approx(2048, rel=0.005)
    assert statistics.stdev(values) == pytest.approx(256, rel=0.02)


def test_uniform_includes_both_ends_as_often_as_the_rest():
    counts = Counter(drawn("uniform:1,4"))
    assert sorted(counts) == [1, 2, 3, 4]
    assert min(counts.values()) > 4800


def test_values_out_of_range_are_drawn_again_not_clamped():
    from scipy import stats

    values = drawn("normal:1000,1000,min=500,max=3000")
    assert stats.kstest(values, stats.truncnorm(-0.5, 2, 1000, 1000).cdf).pvalue > 0.01
    assert values.count(500) < 40
    assert min(drawn("normal:2,10")) == 1


def test_any_spelling_of_a_distribution_draws_within_range_or_is_refused():
    rng = random.Random(1)
    pieces = ["0", "1", "7", "1e9", "1e-300", "-3", "0.5", "nan", "inf", "", "x", "min=5", "max=2", "max=90", "min="]
    accepted = 0
    for _ in range(5000):
        shape = rng.choice(["", "uniform:", "normal:", "lognormal:", "zipf:"])
        try:
            values = drawn(shape + ",".join(rng.choices(pieces, k=rng.randint(1, 3))), 5)
        except ValueError:
            continue
        accepted += 1
        assert all(1 <= value <= draws.MOST_TOKENS for value in values)
    assert accepted > 50


@pytest.mark.parametrize(("arrival", "cv"), [("poisson", 1), ("gamma:0.5", 0.5), ("gamma:3", 3)])
def test_gaps_follow_their_process(make, arrival, cv):
    from scipy import stats

    gaps = np.diff(make(n=3000, rate=0.01, arrival=arrival, **SMALL)["arrival_ns"]) / 1e11
    reference = stats.gamma(cv**-2, scale=cv**2)
    for share in (0.3, 0.5, 0.9):
        assert np.mean(gaps < reference.ppf(share)) == pytest.approx(share, abs=0.03)


def test_constant_arrivals_are_evenly_spaced_from_zero(make):
    assert make(n=4, rate=4, arrival="constant", **SMALL)["arrival_ns"] == [0, 250_000_000, 500_000_000, 750_000_000]
    assert make(n=3, **SMALL)["arrival_ns"] == [0, 0, 0]


def test_stages_hold_the_area_under_their_rates(make):
    stages = [{"seconds": 10, "rate": 5}, {"seconds": 5, "rate": 0}, {"seconds": 10, "rate": [0, 40]}]
    seconds = np.array(make(stages=stages, arrival="constant", **SMALL)["arrival_ns"]) / 1e9
    assert np.histogram(seconds, [0, 10, 15, 20, 25])[0].tolist() == [50, 0, 50, 150]


def test_classes_get_their_exact_shares_mixed_through_the_trace(make, save):
    traffic = [SMALL | {"tag": "a", "share": 3, "model": "lora"}, {"source": save(pairs(60)), "tag": "b", "share": 1}]
    made = make(n=200, rate=10, traffic=traffic)
    assert Counter(zip(made["tag"], made["model"], strict=True)) == {("a", "lora"): 150, ("b", None): 50}
    assert 12 < made["tag"][:100].count("b") < 38
    assert make(n=200, traffic=traffic).hashes[0] == made.hashes[0]


def test_generated_conversations_carry_their_history(make):
    made = make(n=2, rate=1, turns=3, think_time="1.5", input_tokens=4, output_tokens=6)
    assert (made["session_id"], made["turn"]) == ([0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2])
    assert made["think_ns"] == [0, 1_500_000_000, 1_500_000_000] * 2
    assert len(set(made["arrival_ns"])) == 2
    assert made["input_tokens"] == [4, 14, 24] * 2
    assert made["prefix_tokens"] == [0, 4, 14] * 2
    assert [role for role, _ in made.said(2)] == ["user", "assistant"] * 2 + ["user"]
    assert made.said(2)[:3] == made.said(1)


@pytest.mark.slow
def test_prefixes_are_picked_evenly_or_by_zipf(make):
    def counts(pick):
        made = make(n=2000, prefix_tokens=3, prefixes=4, prefix_pick=pick, **SMALL)
        return sorted(Counter(tuple(prompt.split()[:3]) for prompt in made.prompts).values(), reverse=True)

    assert counts("even") == [500] * 4
    assert counts("zipf") == pytest.approx([960, 480, 320, 240], rel=0.15)


def test_a_prefix_on_a_dataset_is_its_system_prompt(make, save):
    rows = [{"prompt": "one two", "response": "x"}, {"system": "Be brief", "prompt": "three", "response": "x"}]
    made = make(save(rows), prefix_tokens=5)
    assert made.prompts == ["one two", "three"]
    assert made.said(1)[0] == ("system", made.said(0)[0][1] + "\n\nBe brief")
    assert (made["input_tokens"], made["prefix_tokens"]) == ([7, 8], [0, 5])


def test_prefix_tokens_is_the_longest_start_shared_with_any_earlier_prompt(make, save):
    rng = random.Random(2)
    rows = [{"prompt": " ".join(rng.choices("ab", k=rng.randint(1, 12)))} for _ in range(400)]
    made = make(save(rows), output_tokens=1)
    assert made["prefix_tokens"] == shared_starts(encoded(made, "words"))


def test_a_seed_gives_the_hashes_that_it_always_has(make):
    made = make(
        seed=7, n=50, rate=3, arrival="gamma:2", turns="uniform:1,3", think_time="lognormal:2,1", prefix_tokens=9,
        prefixes=5, prefix_pick="zipf", input_tokens="lognormal:60,40", output_tokens="normal:20,10",
    )  # fmt: skip
    assert made.hashes == ("014ab94de22790b43bbe0c2be76c3fc0", "3a9132114a9f796d1c3307a2736e56d7")


def test_the_stored_recipe_makes_the_same_trace_again(make, tmp_path):
    made = make(seed=3, stages=[{"seconds": 4, "rate": [1, 9]}], input_tokens="uniform:1,9", output_tokens=2)
    again = compile_trace(TraceFile(made.path).metadata["recipe"], tmp_path / "again.parquet")
    assert (again.requests_hash, again.schedule_hash) == made.hashes


@pytest.mark.parametrize("name", ["chat", "rag", "code", "agent", "bursty"])
def test_the_ready_recipes_compile(name, tmp_path):
    done = compile_trace(ROOT / f"traces/{name}.toml", tmp_path / "t.parquet", overrides={"tokenizer": "words"})
    assert done.requests > 100
    assert done.notes == []


HEAD = 'tokenizer = "words"\nn = 5\n'
CLASS = "[[traffic]]\ninput_tokens = 4\noutput_tokens = 4\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + CLASS + "prefix_token = 3", "Did you mean `prefix_tokens`"),
        (HEAD + CLASS + "rate = 3", "Move it to the top"),
        (HEAD + "input_tokens = 3\n" + CLASS, r"Move it under \[\[traffic"),
        (HEAD, r"one or more \[\[traffic"),
        (HEAD + "rate = -1\n" + CLASS, "`rate` is not valid"),
        (HEAD + "rate = nan\n" + CLASS, "`rate` is not valid"),
        (HEAD + "rate = 1e-12\n" + CLASS, "over ten years"),
        (HEAD + "stages = [{seconds = 1, rate = -2}]\n" + CLASS, "rate must be from 0"),
        (HEAD + "stages = [{seconds = 1, rate = 0}]\n" + CLASS, "hold 0 arrivals"),
        (HEAD + CLASS + "share = 1\n" + CLASS, "Only some classes"),
        (HEAD + CLASS + 'endpoint = "embed"', "one of chat, completions"),
        (HEAD + CLASS + 'prefix_tokens = "normal:5"', "`prefix_tokens` normal:5 is not valid: normal takes two"),
        (HEAD + CLASS + "max_total_tokens = 2", "Next to no lengths pass"),
        (HEAD + "trust_remote_code = true\n" + CLASS, "cannot allow code to run"),
        (HEAD + CLASS + "subagents = 2", "`subagents` means nothing without `tool_steps`"),
        (HEAD + CLASS + 'with_template = true\nendpoint = "completions"', "no chat template"),
        (HEAD + "n = ", "line 3|end of document"),
    ],
)
def test_a_wrong_recipe_is_refused_with_its_cause(save, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        compile_trace(save(text, "r.toml"), tmp_path / "t.parquet")
    assert [path.name for path in tmp_path.iterdir()] == ["r.toml"]


def test_paths_in_a_recipe_start_from_its_folder(save, tmp_path):
    save(pairs(3), "sub/chats.jsonl")
    recipe = save('tokenizer = "words"\r\n[[traffic]]\r\nsource = "chats.jsonl"'.encode("utf-16"), "sub/r.toml")
    assert compile_trace(recipe, tmp_path / "t.parquet").requests == 3
