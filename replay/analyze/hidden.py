"""Why a run's replies have more tokens than events: each event holds several, or the server made some unseen.

One reply cannot tell, since a long wait in a queue looks just like hidden reasoning. So the run's replies decide it
together. Say that each counts 40 tokens, and has 21 events 20 ms apart. If the events held them all, TPOT is about
10 ms. If 19 were made before the first event, it is 20 ms. Where both can be, the replies have no TPOT, and an SLO is
held against the 20 ms.
"""

import numpy as np

from replay.analyze.metrics import Mask, total
from replay.analyze.requests import Requests
from replay.trace.metadata import RunMetadata

SHARED = 1.1  # tokens an event; characters of several tokens alone make some percent
_OFTEN = 0.1  # of the replies; fewer may merely have waited long


def mark_hidden_tokens(requests: Requests, metadata: RunMetadata) -> None:
    """Where only some of the replies had the time for it, their events hold several tokens like the others'."""
    speculates = metadata.counted.accepted_tokens or any(metadata.gauges.acceptance_length)
    if speculates or not requests.maybe_hidden.any():
        return
    replies = replies_of(requests)
    hidden = total(replies.maybe_hidden & replies.has_tpot)
    shared = total(replies.shown > SHARED * replies.events)
    if tokens_an_event(replies) < SHARED or hidden < max(_OFTEN * len(replies), shared / 2):
        return
    # A reply that had no time to hide all its extra tokens may still have hidden some.
    has_extra = requests.maybe_hidden | (requests.shown > SHARED * requests.events)
    hid = has_extra & requests.has_tpot & ~requests.held
    an_event_ms = (requests.last - requests.first) / np.maximum(requests.events - 1, 1)
    requests.hid_tokens[hid] = True
    requests.has_tpot[hid] = False
    requests.tpot_at_most[hid] = np.fmax(an_event_ms, requests.tpot_at_most)[hid]


def tokens_an_event(requests: Requests) -> float:
    """An uncounted reply that was cut off at the length asked has that many tokens."""
    replies = replies_of(requests)
    streamed = (replies.events > 0) & ~replies.held
    tokens = np.where(length_known(replies), replies.shown, replies.asked)
    return total(tokens, streamed) / total(replies.events, streamed) if streamed.any() else 1


def replies_of(requests: Requests) -> Requests:
    return requests[requests.ok & ~requests.outputless]


def length_known(replies: Requests) -> Mask:
    """An event holds one token or more, so too few events prove nothing unless the server also stopped by itself."""
    return replies.counted | (replies.stopped & ~replies.unstreamed)
