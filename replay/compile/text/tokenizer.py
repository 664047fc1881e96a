"""Tokenizers, reduced to the few things that the compiler asks of them."""

import contextlib
import functools
import itertools
import logging
import os
import re
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from replay.errors import InputError, setting

Ids = npt.NDArray[np.uint32]
Chat = list[dict[str, str]]
_WHOLE_FILES = ("tokenizer.json", "tekken.json")
_WHAT_TO_GIVE = (
    f"Give {setting('tokenizer')} a Hugging Face name such as openai-community/gpt2 (a gated one needs HF_TOKEN), "
    "a folder with a tokenizer.json, a GGUF model, or `words`."
)
_NO_TEMPLATE = f"Name the served chat model's tokenizer, or leave out {setting('with_template', True)}."
_BATCH_CHARACTERS = 1 << 19  # an encoding takes about 100 bytes a token until it is dropped

SYLLABLE_WORDS = ["".join(letters) for letters in itertools.product(*["bdfgklmnprstvz", "aeiou"] * 2)]


@dataclass(frozen=True)
class Tokenizer:
    name: str
    encode_batch: Callable[[list[str]], Iterable[Sequence[int]]]  # with no special tokens, padding or truncation
    token_starts: Callable[[str], Sequence[int]]  # the character at which each token of a text begins
    vocabulary: Callable[[], Iterable[str]]
    count_chat: Callable[[Chat], int]  # as a server does: in the chat template, up to where the reply begins

    def encode(self, texts: Iterable[str]) -> list[Ids]:
        return [np.array(ids, np.uint32) for batch in _batches(texts) for ids in self.encode_batch(batch)]

    def count(self, text: str) -> int:
        return len(self.encode([text])[0])


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


WORDS = Tokenizer(
    "words",
    lambda texts: ([zlib.crc32(word.encode()) for word in text.split()] for text in texts),
    lambda text: [word.start() for word in re.finditer(r"\S+", text)],
    lambda: SYLLABLE_WORDS,
    lambda messages: sum(len(message["content"].split()) for message in messages),
)


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Keeps Hugging Face's advice, such as that PyTorch is missing, off the terminal."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Tokenizer:
    """`words`, a Hugging Face name, a folder, a tokenizer.json, a tekken.json or a GGUF model."""
    if name == WORDS.name:
        return WORDS
    with _refusing(f"Cannot load the tokenizer {name!r}", _WHAT_TO_GIVE):
        return _load(name, trust_remote_code)


@contextlib.contextmanager
def _refusing(problem: str, cure: str) -> Iterator[None]:
    try:
        with quiet_libraries():
            yield
    except InputError:
        raise
    except Exception as error:  # the libraries raise every kind, Exception itself included
        cause = " ".join(str(error).strip().partition("\n")[0].split())[:200].rstrip(".")
        if isinstance(error, ImportError):
            library = error.name and error.name.partition(".")[0].replace("_", "-")
            cure = f"It needs a library: pip install {library}" if library else "Install the library named."
        raise InputError(f"{problem} ({cause}). {cure}") from None


def _definition(name: str) -> str | None:
    """The path of the one file that holds the tokenizer, if there is such a file."""
    if os.path.isdir(name):
        files = sorted(os.listdir(name))
        others = [file for file in files if re.search("token|vocab|piece", file)]
        models = [] if others else [file for file in files if file.endswith(".gguf")]
        whole = [file for file in _WHOLE_FILES if file in files] + models
        if not (whole or others):
            raise ValueError("the folder has no tokenizer files")
        return os.path.join(name, whole[0]) if whole else None
    if os.path.exists(name):
        return name
    if name.startswith((".", "/", "~")) or name.endswith((".gguf", ".json")):
        raise ValueError("there is no such file or folder")
    from huggingface_hub import errors, hf_hub_download

    for file in _WHOLE_FILES:
        try:
            return hf_hub_download(name, file)
        except errors.LocalEntryNotFoundError:
            if file == _WHOLE_FILES[0]:
                raise ValueError("the hub did not give it, and it is not in the cache") from None
        except errors.EntryNotFoundError:
            pass
    return None


def _load(name: str, trust_remote_code: bool) -> Tokenizer:
    # The model's own file comes first: what transformers builds from it changes between releases, and so would counts.
    path = _definition(name)
    if path is None:
        loaded = _pretrained(name, trust_remote_code)
        if len(loaded) <= len(loaded.all_special_ids) + 1:  # what it makes of settings with no vocabulary file
            raise ValueError("it has no vocabulary")
        if getattr(loaded, "is_fast", False):
            return _compiled(name, loaded.backend_tokenizer, lambda: loaded)
        return _interpreted(
            name,
            lambda text: loaded.encode(text, add_special_tokens=False, verbose=False),
            loaded.get_vocab,
            _template_counter(name, lambda: loaded),
        )
    if "tekken" in os.path.basename(path) and path.endswith(".json"):
        return _tekken(name, path)
    with open(path, "rb") as file:
        if file.read(4) == b"GGUF":  # Ollama's have no suffix
            return _gguf(name, path)
    import tokenizers

    model = os.path.dirname(os.path.abspath(path)) if os.path.exists(name) else name
    return _compiled(name, tokenizers.Tokenizer.from_file(path), lambda: _pretrained(model, trust_remote_code))


def _pretrained(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer
    from transformers.models.auto import tokenization_auto as auto

    config = auto.get_tokenizer_config(name)
    kind = str(config.get("tokenizer_class"))
    if "auto_map" in config and not trust_remote_code and not hasattr(sys.modules["transformers"], kind):
        raise InputError(
            f"The tokenizer {name!r} is Python code that comes with the model. If you trust its authors, "
            f"pass {setting('trust_remote_code', True)} to run it."
        )
    return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)


def _gguf(name: str, path: str) -> Tokenizer:
    from replay.compile.text.gguf_file import read_gguf

    backend, settings = read_gguf(path)

    def with_template() -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)

    return _compiled(name, backend, with_template)


def _tekken(name: str, path: str) -> Tokenizer:
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    mistral: Any = MistralTokenizer.from_file(path)
    plain = mistral.instruct_tokenizer.tokenizer

    def count_chat(messages: Any) -> int:
        with _refusing(f"Cannot apply the chat template of {name!r}", _NO_TEMPLATE):
            return len(mistral.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens)

    return _interpreted(name, lambda text: plain.encode(text, bos=False, eos=False), plain.vocab, count_chat)


def _template_counter(name: str, load: Callable[[], Any]) -> Callable[[Chat], int]:
    load = functools.cache(load)

    def count_chat(messages: Chat) -> int:
        with _refusing(f"Cannot apply the chat template of {name!r}", _NO_TEMPLATE):
            if not load().chat_template:
                raise ValueError("it has none")
            return len(load().apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    return count_chat


def _compiled(name: str, backend: Any, with_template: Callable[[], Any]) -> Tokenizer:
    backend.no_truncation()  # either may be saved in tokenizer.json, and would change counts silently
    backend.no_padding()
    return Tokenizer(
        name,
        lambda texts: (each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)),
        lambda text: [start for start, _ in backend.encode(text, add_special_tokens=False).offsets],
        backend.get_vocab,
        _template_counter(name, with_template),
    )


def _interpreted(
    name: str,
    encode: Callable[[str], list[int]],
    vocabulary: Callable[[], Iterable[str]],
    count_chat: Callable[[Chat], int],
) -> Tokenizer:
    def even_starts(text: str) -> list[int]:  # it reports no offsets; a cut made from these is measured and mended
        count = len(encode(text))
        return [index * len(text) // count for index in range(count)]

    return Tokenizer(name, lambda texts: map(encode, texts), even_starts, vocabulary, count_chat)
