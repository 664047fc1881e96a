"""How a server is reached, and what can go wrong on the way."""

import contextlib
import errno
import os
import resource
import ssl
from dataclasses import dataclass

_CLIENT_LIMITS = {
    errno.EMFILE: "raise `ulimit -n`, add --workers or cap the load with --max-in-flight",
    errno.ENFILE: "raise fs.file-max or cap the load with --max-in-flight",
    errno.EADDRNOTAVAIL: "widen net.ipv4.ip_local_port_range or cap the load with --max-in-flight",
    errno.ENOBUFS: "cap the load with --max-in-flight",
    errno.ENOMEM: "cap the load with --max-in-flight",
}


class Closed(OSError):
    """The connection is of no more use."""


class Ended(Closed):
    """The server closed it in good order."""


@dataclass(frozen=True)
class Origin:
    url: str  # the scheme, host and port
    proxy: str | None = None
    ca_pem: str | None = None  # the certificates themselves: another machine may not have the file
    insecure: bool = False

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.url.startswith("https:"):
            return None
        context = ssl.create_default_context(cadata=self.ca_pem)
        context.set_alpn_protocols(["http/1.1"])
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def raise_file_limit() -> int:
    """Raises this process's limit on open files as far as it goes, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, 1 << 20, 10_240):  # macOS names no hard limit, but has one
        with contextlib.suppress(ValueError, OSError):
            if limit > soft >= 0:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                return limit
    return soft if soft >= 0 else 1 << 20


def describe(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); pass --ca-cert FILE, or --insecure"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error}); check that the server speaks https"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or type(error).__name__


def why_unreachable(error: BaseException) -> tuple[str, bool]:
    """Why no connection could be made, and whether that is this machine's fault."""
    if cure := _CLIENT_LIMITS.get(getattr(error, "errno", None) or 0):
        return f"the client, not the server, hit a limit ({describe(error)}): {cure}", True
    return f"cannot connect: {describe(error)}", False
