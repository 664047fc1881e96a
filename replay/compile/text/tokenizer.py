"""Tokenizers, reduced to the three things that the compiler asks of them."""

import contextlib
import itertools
import logging
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from replay.errors import InputError, setting

Ids = npt.NDArray[np.uint32]
_BATCH_CHARACTERS = 1 << 19  # an encoding takes about 100 bytes a token until it is dropped

SYLLABLE_WORDS = ["".join(letters) for letters in itertools.product(*["bdfgklmnprstvz", "aeiou"] * 2)]


@dataclass(frozen=True)
class Tokenizer:
    name: str
    encode_batch: Callable[[list[str]], Iterable[Sequence[int]]]  # with no special tokens, padding or truncation
    token_starts: Callable[[str], Sequence[int]]  # the character at which each token of a text begins
    vocabulary: Callable[[], Iterable[str]]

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


def load_tokenizer(name: str) -> Tokenizer:
    """`words`, a Hugging Face name, a folder, or a tokenizer.json."""
    if name == WORDS.name:
        return WORDS
    try:
        with quiet_libraries():
            return _load(name)
    except Exception as error:  # the libraries raise every kind, Exception itself included
        cause = " ".join(str(error).strip().partition("\n")[0].split())[:200].rstrip(".")
        raise InputError(
            f"Cannot load the tokenizer {name!r} ({cause}). Give {setting('tokenizer')} a Hugging Face name such as "
            "openai-community/gpt2 (a gated one needs HF_TOKEN), a folder with a tokenizer.json, or `words`."
        ) from None


def _definition(name: str) -> str | None:
    """The path of its tokenizer.json, if it has one."""
    if os.path.isdir(name):
        files = os.listdir(name)
        if not any(re.search("token|vocab|piece", file) for file in files):
            raise ValueError("the folder has no tokenizer files")
        return os.path.join(name, "tokenizer.json") if "tokenizer.json" in files else None
    if os.path.exists(name):
        return name
    if name.startswith((".", "/", "~")):
        raise ValueError("there is no such file or folder")
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(name, "tokenizer.json")
    except errors.LocalEntryNotFoundError:
        raise ValueError("the hub did not give it, and it is not in the cache") from None
    except errors.EntryNotFoundError:
        return None


def _load(name: str) -> Tokenizer:
    # The model's own file comes first: what transformers builds from it changes between releases, and so would counts.
    if path := _definition(name):
        import tokenizers

        return _compiled(name, tokenizers.Tokenizer.from_file(path))
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(loaded) <= len(loaded.all_special_ids) + 1:  # what it makes of settings with no vocabulary file
        raise ValueError("it has no vocabulary")
    return _compiled(name, loaded.backend_tokenizer) if loaded.is_fast else _interpreted(name, loaded)


def _compiled(name: str, backend: Any) -> Tokenizer:
    backend.no_truncation()  # either may be saved in tokenizer.json, and would change counts silently
    backend.no_padding()
    return Tokenizer(
        name,
        lambda texts: (each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)),
        lambda text: [start for start, _ in backend.encode(text, add_special_tokens=False).offsets],
        backend.get_vocab,
    )


def _interpreted(name: str, loaded: Any) -> Tokenizer:
    def encode(texts: list[str]) -> Any:
        return loaded(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def even_starts(text: str) -> list[int]:  # it reports no offsets; a cut made from these is measured and mended
        count = len(encode([text])[0])
        return [index * len(text) // count for index in range(count)]

    return Tokenizer(name, encode, even_starts, loaded.get_vocab)
