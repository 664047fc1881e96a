"""Records an application's own calls: a proxy that passes all traffic on, and appends a line for each call to a file.

Its face is `record`. `proxy` only moves bytes; `line` makes sense of them later, in the thread of `recording`.
"""

from replay.record.server import record

__all__ = ["record"]
