"""The seam between a shard and the network, and the rules that both transports keep."""

import contextlib
import errno
import os
import resource
import ssl
from collections import deque
from typing import Protocol

from replay.run.shard.call import Call
from replay.run.shard.messages import Route

# A POST on a dead connection can be neither retried nor blamed on the server, and some servers advertise keep-alive
# but close after every stream. So connections are reused only while the server is seen to leave them open this long.
PROOF_OF_KEEP_ALIVE_NS = 100_000_000
MOST_IDLE_NS = 2_000_000_000  # well under the 5 s after which common servers close an idle connection

# A transport looks at its sockets at least this often, which bounds `stamp_error_ns` in a calm run.
LONGEST_SLEEP_NS = 1_000_000

_CLIENT_LIMITS = {
    errno.EMFILE: "raise `ulimit -n`, add --workers or cap the load with --max-in-flight",
    errno.ENFILE: "raise fs.file-max or cap the load with --max-in-flight",
    errno.EADDRNOTAVAIL: "widen net.ipv4.ip_local_port_range or cap the load with --max-in-flight",
    errno.ENOBUFS: "cap the load with --max-in-flight",
    errno.ENOMEM: "cap the load with --max-in-flight",
}


class Transport(Protocol):
    ended: deque[Call]  # calls that have a status now; the shard empties it
    lead_ns: int  # how long before a request `prepare` should hear of it

    @property
    def unstamped_reads(self) -> int: ...

    def encode(self, call: Call) -> None:
        """Does to its body, long before it is due, whatever would otherwise delay the send."""

    def prepare(self, upcoming: int) -> bool:
        """Takes one step of upkeep, such as connecting ahead for so many requests. True while there is more to do."""

    def connecting(self) -> bool:
        """Whether connections that `prepare` began are still on their way."""

    def send(self, call: Call) -> None:
        """Sends it, once, as soon as it has a connection."""

    def poll(self, send_ns: int, wake_ns: int) -> bool:
        """Passes what has arrived to its calls. Returns by `send_ns` sharp, and sleeps no longer than to `wake_ns`.

        True if it only spun: nothing had arrived, and there was no time to sleep.
        """

    def catch_up(self) -> None:
        """Passes on all that has arrived, however long that takes."""

    def abort(self, call: Call) -> None:
        """Drops a call that the shard has given a status, and adds it to `ended`."""

    def close(self) -> None: ...


def raise_file_limit() -> int:
    """Raises this process's limit on open files as far as it goes, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, 1 << 20, 10_240):  # macOS names no hard limit, but has one
        with contextlib.suppress(ValueError, OSError):
            if limit > soft >= 0:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                return limit
    return soft if soft >= 0 else 1 << 20


def tls_context(route: Route) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=route.ca_pem)
    context.set_alpn_protocols(["http/1.1"])
    if route.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def describe(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); pass --ca-cert FILE, or --insecure"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error}); check that the server speaks https"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or type(error).__name__


def fail_to_connect(call: Call, error: BaseException, at_ns: int) -> None:
    cure = _CLIENT_LIMITS.get(getattr(error, "errno", None) or 0)
    if cure:
        call.fail("client_error", f"the client, not the server, hit a limit ({describe(error)}): {cure}", at_ns)
    else:
        call.fail("connect_error", f"cannot connect: {describe(error)}", at_ns)
