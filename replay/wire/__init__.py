"""What is said to a server and what it says back, as bytes. No sockets, no clock.

The face is the names below, and the modules `engines` (how servers differ), `metrics` (their Prometheus pages) and
`target` (URL and headers).
"""

from replay.wire.apis import APIS, Api, api_of, build_body, encode_body, refusal_of
from replay.wire.constraints import NO_CONSTRAINTS, Constraints, constraints_of
from replay.wire.failure import StreamError, message_in
from replay.wire.faults import OutputFault, text_fault
from replay.wire.logprobs import tokens_in
from replay.wire.reply import Reply
from replay.wire.request import BodyOptions
from replay.wire.schemas import SchemaChecker, Structured

__all__ = [
    "APIS",
    "NO_CONSTRAINTS",
    "Api",
    "BodyOptions",
    "Constraints",
    "OutputFault",
    "Reply",
    "SchemaChecker",
    "StreamError",
    "Structured",
    "api_of",
    "build_body",
    "constraints_of",
    "encode_body",
    "message_in",
    "refusal_of",
    "text_fault",
    "tokens_in",
]
