import random

import pytest

from replay.wire import StreamError
from replay.wire.sse import EventParser


def parse(*chunks):
    parser = EventParser()
    return [data for chunk in chunks for data in parser.feed(chunk)]


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (b"data: a\n\ndata: b\n\n", [b"a", b"b"]),
        (b"data: a\r\n\r\ndata: b\r\r", [b"a", b"b"]),
        (b"data:a\n\ndata:  b\n\n", [b"a", b" b"]),
        (b"data: a\ndata\ndata: b\n\n", [b"a\n\nb"]),
        (b": ping\n\nid: 7\nretry: 10\nevent: message\ndata: a\n: more\n\n", [b"a"]),
        ("\ufeffdata: é😀\u2028\x0c\n\n".encode(), ["é😀\u2028\x0c".encode()]),
        (b"data: a\n\n" * 50, [b"a"] * 50),
        (b"data: a\n\ndata: cut\n", [b"a"]),
        (b"data: a\n\nevent: error\ndata: no\n\ndata: b\n\n", [b"a", b'{"error":"no"}', b"b"]),
    ],
)
def test_a_stream_gives_the_same_events_wherever_it_is_split(stream, events):
    for at in range(len(stream) + 1):
        assert parse(stream[:at], stream[at:]) == events
    assert parse(*(bytes([byte]) for byte in stream)) == events


@pytest.mark.parametrize("seed", range(200))
def test_events_survive_any_spelling_and_any_splits(seed):
    rng = random.Random(seed)
    end = rng.choice([b"\n", b"\r\n", b"\r"])
    pieces = [b"a", b":", b" ", b"data: ", "😀".encode()]
    events = [[b"x" + b"".join(rng.choices(pieces, k=3)) for _ in range(rng.randint(1, 3))] for _ in range(10)]
    lines = []
    for event in events:
        for line in event:
            lines += rng.choices([b": ping", b"id: 1", b"retry: 5"], k=rng.choice([0, 0, 0, 1]))
            lines.append(rng.choice([b"data:", b"data: "]) + line)
        lines += [b""] * rng.randint(1, 2)
    stream = end.join(lines) + end
    cuts = sorted(rng.choices(range(len(stream)), k=rng.randint(0, 60)))
    chunks = [stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(*chunks) == [b"\n".join(event) for event in events]


@pytest.mark.parametrize("piece", [b"x" * 65536, b"data: " + b"x" * 65536 + b"\n"])
def test_an_event_that_never_ends_is_refused(piece):
    with pytest.raises(StreamError, match="16 MiB"):
        parse(*[piece] * 300)
