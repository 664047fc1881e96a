"""Gathers the numbered rows of conversations that may lie in any order, and in several files."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Generic, TypeVar

_Row = TypeVar("_Row")


class Gathered(Generic[_Row]):
    """A later file goes on with a conversation of the same name, unless its numbers begin again."""

    def __init__(self) -> None:
        self._all: list[list[tuple[int, _Row]]] = []
        self._latest: dict[str | None, list[tuple[int, _Row]]] = {}
        self._in_file: defaultdict[str | None, list[tuple[int, _Row]]] = defaultdict(list)

    def add(self, name: str | None, number: int, row: _Row) -> None:
        self._in_file[name].append((number, row))

    def end_file(self) -> None:
        for name, rows in self._in_file.items():
            earlier = self._latest.get(name)
            if earlier and {number for number, _ in earlier}.isdisjoint(number for number, _ in rows):
                earlier += rows
            else:
                self._latest[name] = rows
                self._all.append(rows)
        self._in_file.clear()

    def __iter__(self) -> Iterator[list[_Row]]:
        return ([row for _, row in sorted(rows, key=lambda pair: pair[0])] for rows in self._all)
