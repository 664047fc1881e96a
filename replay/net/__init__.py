"""Bytes out, stamped bytes in."""
