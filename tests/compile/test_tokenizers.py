"""Tokenizers that do not come as a tokenizer.json."""

import json
import shutil
import sys
from importlib import resources

import gguf
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers

from replay.compile.text.tokenizer import load_tokenizer
from replay.errors import InputError
from tests.compile.samples import GPT2
from tests.support import cli

TEXT = "In 2024 the baker's bell rang\n\n  twice: 日本語 é!"
TEMPLATE = "{% for m in messages %}<|end|>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|end|>{% endif %}"


def write_gguf(path, kind, tokens, **fields):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(kind)
    writer.add_token_list([*tokens, "<|end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL])
    for name, value in fields.items():
        getattr(writer, f"add_{name}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return str(path)


@pytest.fixture(scope="module")
def small_gpt2():
    with open(hf_hub_download(GPT2, "tokenizer.json")) as file:
        model = json.load(file)["model"]
    return sorted(model["vocab"], key=model["vocab"].get)[:1256], model["merges"][:1000]


@pytest.mark.slow
def test_a_gguf_model_counts_as_its_tokenizer_json_does(tmp_path, small_gpt2):
    tokens, merges = small_gpt2
    path = write_gguf(
        tmp_path / "m", "gpt2", tokens, token_merges=merges, tokenizer_pre="smollm", chat_template=TEMPLATE
    )
    judge = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [tuple(m.split()) for m in merges]))
    judge.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    loaded = load_tokenizer(path)
    assert loaded.encode([TEXT])[0].tolist() == judge.encode(TEXT).ids
    assert loaded.count_chat([{"role": "user", "content": TEXT}]) == len(judge.encode(TEXT)) + 2


def test_a_gguf_of_sentencepiece_joins_the_best_scored_pieces_first(tmp_path):
    tokens = ["▁", "a", "b", "c", "ab", "bc", "<0x21>"]
    path = write_gguf(tmp_path / "m.gguf", "llama", tokens, token_scores=[0.0, 0.0, 0.0, 0.0, -2.0, -1.0, 0.0, 0.0])
    assert [tokens[i] for i in load_tokenizer(path).encode(["abc!"])[0]] == ["▁", "a", "bc", "<0x21>"]


def test_a_gguf_with_an_unknown_rule_is_refused_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r"split novel.*Hugging Face name"):
        load_tokenizer(write_gguf(tmp_path / "m.gguf", "gpt2", ["a"], tokenizer_pre="novel"))


@pytest.mark.slow
def test_a_folder_with_only_a_tekken_file_gives_exact_lengths(make, tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    (folder := tmp_path / "model").mkdir()
    shutil.copy(resources.files("mistral_common") / "data/tekken_240718.json", folder / "tekken.json")
    made = make(n=3, input_tokens=40, output_tokens=1, tokenizer=str(folder))
    judge = Tekkenizer.from_file(folder / "tekken.json")
    assert [len(judge.encode(prompt, bos=False, eos=False)) for prompt in made.prompts] == [40] * 3


def test_a_missing_library_is_named(save, monkeypatch):
    for name in [*(name for name in sys.modules if name.startswith("mistral_common.")), "mistral_common"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match="pip install mistral-common"):
        load_tokenizer(str(save("{}", "model/tekken.json").parent))


CODE = """
import pathlib
from transformers import PreTrainedTokenizer

pathlib.Path(%r).touch()

class Letters(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(code): code for code in range(128)}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, index): return chr(index)
"""


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_trusted(save, tmp_path):
    save(CODE % str(tmp_path / "ran"), "model/tokenization_letters.py")
    config = {"tokenizer_class": "Letters", "auto_map": {"AutoTokenizer": ["tokenization_letters.Letters", None]}}
    folder = save(json.dumps(config), "model/tokenizer_config.json").parent
    command = ["convert", save([{"prompt": "a bird", "response": "wren"}]), "-o", tmp_path / "t", "--tokenizer", folder]
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert "--trust-remote-code" in cli(*command, expect=2, env=env, process=True).stderr
    assert not (tmp_path / "ran").exists()
    assert "6 input and 4 output" in cli(*command, "--trust-remote-code", env=env, process=True).stdout
