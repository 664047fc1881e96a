"""The Linux transport: its own sockets in epoll, and arrival times from the kernel."""

from replay.net.kernel.transport import KernelTransport

__all__ = ["KernelTransport"]
