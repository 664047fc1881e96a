"""Request bodies, event streams and engine differences. No sockets, no clock."""
