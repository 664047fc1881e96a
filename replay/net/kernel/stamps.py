"""The kernel's arrival stamps, moved from the wall clock to the monotonic one."""

import contextlib
import socket
import struct
import time
from collections.abc import Callable
from time import monotonic_ns
from typing import Final

_SO_TIMESTAMPNS: Final = 35  # Linux; the socket module does not name it
_TIMESPEC: Final = struct.Struct("@ll")
ANCILLARY_BYTES: Final = socket.CMSG_SPACE(_TIMESPEC.size)
_STEP_NS: Final = 20_000  # a smaller change of the offset is noise in measuring it
_SHOWN_WITHIN_NS: Final = 1_000_000  # a packet may be stamped this long before its socket shows it
NO_STAMP: Final = bytes(_TIMESPEC.size)

# The bytes, the kernel's stamp, when the socket was last known to be empty before them, and when they were read.
Read = tuple[bytes, bytes, int, int]


def ask_for_stamps(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):  # a sandbox without stamps: its reads are then counted as missing one
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


class Stamps:
    """The two clocks are slewed together, so their offset changes only when the wall clock is stepped."""

    def __init__(self, wall_ns: Callable[[], int] = time.time_ns) -> None:
        self.missing = 0
        self._wall_ns = wall_ns
        self._offset_ns = self._earlier_offset_ns = self._measure()

    def watch_for_step(self) -> None:
        if abs(self._wall_ns() - monotonic_ns() - self._offset_ns) > _STEP_NS:
            offset_ns = self._measure()
            if abs(offset_ns - self._offset_ns) > _STEP_NS:
                self._offset_ns, self._earlier_offset_ns = offset_ns, self._offset_ns

    def arrival_ns(self, read: Read) -> int:
        """When its last packet arrived, or 0 if that is not known."""
        _, stamp, empty_ns, read_ns = read
        seconds, nanoseconds = _TIMESPEC.unpack(stamp)
        wall_ns: int = seconds * 1_000_000_000 + nanoseconds
        if empty_ns <= (at_ns := wall_ns - self._offset_ns) <= read_ns:
            return at_ns
        # It was stamped across a step; or a little before the socket showed it, as a packet out of order is.
        self.watch_for_step()
        candidates = (wall_ns - self._offset_ns, wall_ns - self._earlier_offset_ns)
        at_ns = max((each for each in candidates if empty_ns - _SHOWN_WITHIN_NS < each <= read_ns), default=0)
        self.missing += not at_ns
        return at_ns

    def _measure(self) -> int:
        readings = [(monotonic_ns(), self._wall_ns(), monotonic_ns()) for _ in range(5)]
        before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
        return wall - (before + after) // 2
