import itertools
import json

import pytest

import replay
from replay.compile import compile_trace
from replay.errors import as_flag, spell

TOP_KEYS = ("tokenizer", "seed", "n", "rate", "arrival", "stages", "compact")


class Made:
    """A compiled trace, read back with whole prompts."""

    def __init__(self, compiled):
        self.path, self.notes = compiled.path, spell("\n".join(compiled.notes), as_flag)
        self.hashes = compiled.requests_hash, compiled.schedule_hash
        self.rows = replay.load(compiled.path).to_pylist()

    def __getitem__(self, column):
        return [row[column] for row in self.rows]

    @property
    def prompts(self):
        return [messages[-1]["content"] for messages in self["messages"]]

    def said(self, index):
        return [(message["role"], message["content"]) for message in self.rows[index]["messages"]]


@pytest.fixture
def make(tmp_path):
    """Compiles a recipe. Keys that are not top-level ones describe its only class of traffic."""
    names = itertools.count()

    def make(source=None, traffic=None, **keys):
        top = {"tokenizer": "words"} | {key: keys.pop(key) for key in TOP_KEYS if key in keys}
        recipe = top | {"traffic": traffic or [keys | {"source": source}]}
        return Made(compile_trace(recipe, tmp_path / f"made{next(names)}.parquet"))

    return make


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text, or a list as JSON Lines."""

    def save(content, name="data.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
