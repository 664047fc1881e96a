import json
import random
import string

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from replay.errors import InputError
from tests.compile.samples import GPT2, encoded, shared_starts
from tests.support import ROOT

TOKENIZERS = [
    "words",
    GPT2,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
]


@pytest.fixture
def prose(save):
    chats = map(json.loads, (ROOT / "traces/example_chats.jsonl").read_text("utf-8").splitlines())
    text = "\n\n".join(message["content"] for chat in chats for message in chat["messages"])
    return save(text + "\n\n雨が降る前に帰りましょう。 🌧️🌱 naïve\tcafé", "prose.txt")


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.slow
def test_each_prompt_encodes_to_its_stored_length(make, prose, tokenizer):
    sizes = [1, 2, 128, 8192]
    words = [{"input_tokens": size, "output_tokens": 1, "tag": str(size)} for size in sizes]
    cuts = [each | {"text": prose} for each in words]
    joined = {"input_tokens": "uniform:1,40", "prefix_tokens": "uniform:1,40", "prefixes": 9, "output_tokens": 5}
    others = [joined | {"share": 10, "turns": 2}, joined | {"share": 30, "text": prose}]
    made = make(tokenizer=tokenizer, n=144, traffic=[each | {"share": 1} for each in words + cuts] + others)
    prompts = encoded(made, tokenizer)
    assert list(map(len, prompts)) == made["input_tokens"]
    assert all(row["input_tokens"] == int(row["tag"]) for row in made.rows if row["tag"])
    assert made["prefix_tokens"] == shared_starts(prompts)


def test_a_shared_prefix_adds_to_the_length_and_all_endings_differ(make):
    made = make(tokenizer=GPT2, n=200, prefix_tokens=32, input_tokens=32, output_tokens=1)
    prompts = list(map(tuple, encoded(made, GPT2)))
    assert {len(prompt) for prompt in prompts} == {64}
    assert len({prompt[:32] for prompt in prompts}) == 1
    assert len({prompt[32:] for prompt in prompts}) == 200
    assert made["prefix_tokens"] == [0] + [32] * 199


def test_with_no_prefix_asked_for_prompts_part_at_once(make):
    made = make(n=6000, input_tokens=16, output_tokens=1)
    assert len({tuple(prompt.split()[:2]) for prompt in made.prompts}) == 6000
    assert not any(made["prefix_tokens"][:4000])


@pytest.mark.parametrize("other", [{"seed": 1}, {"input_tokens": 64}])
def test_different_traces_do_not_warm_the_cache_for_each_other(make, other):
    base = {"n": 50, "input_tokens": 32, "output_tokens": 1}
    one, two = ({tuple(prompt.split()[:4]) for prompt in make(**keys).prompts} for keys in (base, base | other))
    assert not one & two


def test_prose_prompts_are_stretches_of_the_file(make, prose):
    made = make(tokenizer=GPT2, n=30, input_tokens=40, output_tokens=1, text=prose)
    ring = " ".join([prose.read_text("utf-8")] * 2)
    assert all(prompt[:-8] in ring for prompt in made.prompts)
    assert len(set(made.prompts)) == 30
    assert "too short" not in made.notes
    assert "too short" in make(n=2000, input_tokens=8, output_tokens=1, text=prose).notes


def test_a_prefix_cut_from_prose_has_its_exact_length(make, prose):
    made = make(tokenizer=GPT2, n=120, prefix_tokens=16, prefixes=60, input_tokens=16, output_tokens=1, text=prose)
    assert len({tuple(prompt[:16]) for prompt in encoded(made, GPT2)}) == 60
    assert sum(shared >= 16 for shared in made["prefix_tokens"]) == 60


def test_prose_without_spaces_is_cut_exactly(make, save):
    rng = random.Random(0)
    text = save("".join(chr(rng.randrange(0x4E00, 0x5200)) for _ in range(3000)), "dense.txt")
    made = make(tokenizer=GPT2, n=40, input_tokens="uniform:1,90", output_tokens=1, text=text)
    assert list(map(len, encoded(made, GPT2))) == made["input_tokens"]


def saved(tmp_path, tokenizer):
    tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    return path


def word_level():
    words = [a + b + "x" for a in string.ascii_lowercase for b in "aeiou"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", *words])}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def test_truncation_and_padding_saved_in_a_tokenizer_change_no_count(make, save, tmp_path):
    tokenizer = word_level()
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    saved(tmp_path, tokenizer)
    made = make(save([{"prompt": "bax " * 50, "response": "bex"}]), tokenizer=tmp_path)
    assert (made["input_tokens"], made["output_tokens"]) == ([50], [1])


def test_a_tokenizer_with_no_whole_words_still_gives_exact_lengths(make, tmp_path):
    path = saved(tmp_path, Tokenizer(models.BPE({c: i for i, c in enumerate(string.printable)}, [])))
    made = make(tokenizer=path, n=60, input_tokens="uniform:1,60", output_tokens=1)
    assert list(map(len, encoded(made, path))) == made["input_tokens"]
    assert "every generated prompt was encoded" in made.notes


def test_a_tokenizer_that_breaks_the_rule_late_has_all_prompts_checked(make, tmp_path):
    keys = {"n": 40, "input_tokens": 50, "output_tokens": 1}
    tokenizer = word_level()
    path = saved(tmp_path, tokenizer)
    neighbours = " ".join(make(tokenizer=path, **keys).prompts[30].split()[10:13])
    tokenizer.normalizer = normalizers.Replace(neighbours, "bax")
    saved(tmp_path, tokenizer)
    made = make(tokenizer=path, **keys)
    assert set(map(len, encoded(made, path))) == {50}
    assert "every generated prompt was encoded" in made.notes


def test_a_folder_with_no_tokenizer_is_refused(make, tmp_path):
    with pytest.raises(InputError, match="the folder has no tokenizer files"):
        make(tokenizer=tmp_path, n=1, input_tokens=1, output_tokens=1)


@pytest.mark.slow
def test_a_tokenizer_that_only_transformers_can_load_works(make, save, prose, tmp_path):
    save('{"tokenizer_class": "ByT5Tokenizer"}', "bytes/tokenizer_config.json")
    lengths = {"input_tokens": "uniform:1,50", "output_tokens": 1}
    made = make(tokenizer=tmp_path / "bytes", n=20, traffic=[lengths, lengths | {"text": prose}])
    assert [len(prompt.encode()) for prompt in made.prompts] == made["input_tokens"]
