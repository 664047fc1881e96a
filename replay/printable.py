"""Makes text fit to show: other people's safe, and files under the names that the user knows."""

import re

# C0 and C1 controls but tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

URLS_OF_COPIES: dict[str, str] = {}  # of the local files that stand for ones in an object store


def printable(text: str) -> str:
    """The text with each character that a terminal would obey spelled out as an escape."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), with_urls(text))


def with_urls(text: str) -> str:
    for local, url in URLS_OF_COPIES.items():
        text = text.replace(local, url)
    return text
