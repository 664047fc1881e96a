import pytest

from replay.errors import InputError
from replay.wire.target import Target


@pytest.mark.parametrize(
    ("url", "models"),
    [
        *((f"http://h:1{path}", "http://h:1/v1/models") for path in ("", "/", "/v1", "/v1/", "/v1/chat/completions")),
        ("h:1", "http://h:1/v1/models"),
        ("https://h/gateway/v1?x=1", "https://h/gateway/v1/models?x=1"),
        ("https://h/gateway", "https://h/gateway/v1/models"),
        ("https://h/api/v4/chat/completions", "https://h/api/v4/models"),
        ("http://me:pw@[::1]:8/a b", "http://[::1]:8/a%20b/v1/models"),
    ],
)
def test_a_url_has_one_v1_and_keeps_its_prefix_and_query(url, models):
    target = Target.parse(url, {})
    assert target.origin + target.path("/models") == models


@pytest.mark.parametrize("url", ["http://", "http://h:port", "http://me:se/cret@h", "http://me:12/cret@h", "ws://h"])
def test_a_bad_url_is_refused_without_repeating_it(url):
    with pytest.raises(InputError) as raised:
        Target.parse(url, {})
    assert "cret" not in str(raised.value)


def test_a_password_becomes_a_header_and_is_hidden_in_every_spelling():
    target = Target.parse("http://me:p%40ss%2Fword@h?api_key=abcdef&v=1", {})
    assert target.headers["Authorization"] == "Basic bWU6cEBzcy93b3Jk"
    assert target.shown == "http://h/v1?api_key=[hidden]&v=1"
    assert set(target.scrub(r"p@ss/word p@ss\/word p%40ss%2Fword bWU6cEBzcy93b3Jk abcdef").split()) == {"[hidden]"}
    assert "abcdef" not in repr(target)
