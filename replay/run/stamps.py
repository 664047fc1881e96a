"""The kernel's arrival stamps, moved from the wall clock to the monotonic one."""

import contextlib
import socket
import struct
import time
from collections.abc import Callable
from time import monotonic_ns

_SO_TIMESTAMPNS = 35  # Linux; the socket module does not name it
_TIMESPEC = struct.Struct("@ll")
ANCILLARY_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_STEP_NS = 20_000  # a smaller change of the offset is noise in measuring it

Ancillary = list[tuple[int, int, bytes]]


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

    def arrival_ns(self, ancillary: Ancillary, empty_ns: int, now_ns: int) -> int:
        """When a read's last packet arrived, or 0 if that is not known. The socket was empty at `empty_ns`."""
        if ancillary:
            seconds, nanoseconds = _TIMESPEC.unpack(ancillary[0][2])
            wall_ns: int = seconds * 1_000_000_000 + nanoseconds
            if empty_ns <= (at_ns := wall_ns - self._offset_ns) <= now_ns:
                return at_ns
            # Stamped on the other side of a step; or just before the socket showed it, as a packet out of order is.
            self.watch_for_step()
            candidates = [wall_ns - self._offset_ns, wall_ns - self._earlier_offset_ns]
            at_ns = max((each for each in candidates if each <= now_ns), default=0)
            if at_ns > empty_ns - 1_000_000:
                return at_ns
        self.missing += 1
        return 0

    def _measure(self) -> int:
        readings = [(monotonic_ns(), self._wall_ns(), monotonic_ns()) for _ in range(5)]
        before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
        return wall - (before + after) // 2
