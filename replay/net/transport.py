"""The seam between a shard and the network, and the rules that both transports keep. Times are monotonic."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol

from mypy_extensions import trait

# A POST on a dead connection can be neither retried nor blamed on the server, and some servers advertise keep-alive
# but close after every stream. So connections are reused only while the server is seen to leave them open this long.
PROOF_OF_KEEP_ALIVE_NS: Final = 100_000_000
MOST_IDLE_NS: Final = 2_000_000_000  # well under the 5 s after which common servers close an idle connection
LINGER_NS: Final = 500_000_000  # for the end of a response whose exchange has all that it wants

# A transport looks at its sockets at least this often, which bounds `stamp_error_ns` in a calm run.
LONGEST_SLEEP_NS: Final = 1_000_000


@trait  # mypyc's word for a second base class
class Exchange:
    """A request as bytes, and the sink of its response."""

    origin: int  # which of the transport's
    request: bytes  # the whole of it, in HTTP/1.1
    end_mark: bytes  # a read that holds this may be the last that it wants, and is passed on at once

    # Set by the transport.
    sent_ns: int
    connect_ns: int  # how long the server and the network, not this process, kept it waiting for a connection

    # Set by itself.
    http_status: int
    end_ns: int  # 0 until it wants no more
    hangs_up: bool  # set with that: its connection is to be closed at once, so that the server can tell

    @property
    @abstractmethod
    def streaming(self) -> bool:
        """Whether reads may now be kept a while, and passed on together."""

    @abstractmethod
    def answered(self, http_status: int, header: Callable[[str], str | None]) -> None:
        """The response has begun. During this call, `header` gives the value of any of its headers by name."""

    @abstractmethod
    def receive(self, body: bytes, at_ns: int, earliest_ns: int, exact: bool) -> None:
        """Takes a read. It came between the two times; if `exact`, its last byte came at `at_ns`."""

    @abstractmethod
    def receive_all(self, bodies: list[bytes], at_ns: list[int], earliest_ns: Sequence[int]) -> bool:
        """Takes exact reads from the middle of a stream; or returns False, and must be given them one by one."""

    @abstractmethod
    def finish(self, at_ns: int) -> None:
        """The response has ended."""

    @abstractmethod
    def lose(self, at_ns: int, cause: str, reused: bool) -> None:
        """The connection ended before the response did."""

    @abstractmethod
    def unreachable(self, at_ns: int, cause: str, ours: bool) -> None:
        """No connection could be made."""


class Transport(Protocol):
    ended: deque[Any]  # exchanges that are over; the shard empties it

    @property
    def lead_ns(self) -> int:
        """How long before a request `prepare` should hear of it."""

    @property
    def unstamped_reads(self) -> int: ...

    def prepare(self, upcoming: int) -> bool:
        """Takes one step of upkeep, such as connecting ahead for so many requests. True while there is more to do."""

    def connecting(self) -> int:
        """How many connections are on their way."""

    def send(self, exchange: Exchange) -> None:
        """Sends it, once, as soon as it has a connection."""

    def poll(self, send_ns: int, wake_ns: int) -> bool:
        """Passes on what has arrived. Returns by `send_ns` sharp, and sleeps no longer than to `wake_ns`.

        True if it only spun: nothing had arrived, and there was no time to sleep.
        """

    def read_some(self) -> None:
        """Passes on a little of what has arrived, though sends are due."""

    def catch_up(self) -> None:
        """Passes on all that has arrived, however long that takes."""

    def abort(self, exchange: Exchange) -> None:
        """Drops an exchange that the shard has ended, and adds it to `ended`."""

    def close(self) -> None: ...
