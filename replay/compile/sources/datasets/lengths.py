"""Reads rows of production logs: lengths and block ids, for which text will be generated."""

from replay.compile.conversation import WITHOUT_OUTPUT, Skip
from replay.compile.sources.advice import SUPPLY_LENGTHS, Cure, column
from replay.compile.sources.blocks import UNSHARED, block_ids, message_of_length
from replay.compile.sources.call import IN_TURN, Call
from replay.compile.sources.reading import Reading
from replay.compile.sources.values import BadRow, SourceRow, count, is_blank, label
from replay.errors import setting

_WHOLE = f"Each row's length is taken as its whole prompt; {setting('lengths', 'added')} adds it to the history."


def read_lengths(row: SourceRow, reading: Reading) -> Call:
    tokens = count(row.get("input_tokens"), "input length")
    traffic, output_tokens = reading.traffic, None
    if "output_tokens" in row and not (traffic.default_output_tokens and is_blank(row["output_tokens"])):
        output_tokens = count(row["output_tokens"], "output length")
    elif not (traffic.supplies_lengths or traffic.endpoint in WITHOUT_OUTPUT):
        raise BadRow("has no output length", SUPPLY_LENGTHS, Cure(f"name its column with {column('output_tokens')}"))
    if not tokens or (output_tokens == 0 and traffic.endpoint not in WITHOUT_OUTPUT):
        raise Skip("failed requests, with 0 input or output tokens")
    if not is_blank(images := row.get("images")) and count(images, "number of images"):
        reading.tally.remarks["Requests with images, whose prompts became text of the same length: {}."] += 1
    ids = block_ids(row.get("blocks"), tokens, reading.block_tokens)
    call = Call(
        wait=IN_TURN,
        messages=[message_of_length(tokens, ids, reading.block_tokens or 0)],
        is_exact=True,
        adds=traffic.lengths == "added",
        output_tokens=output_tokens or None,
    )
    if "chat" in row:  # which names the row, and not a session
        call.id, call.continues = label(row["chat"]), label(row.get("parent"))
    elif not is_blank(row.get("session")) and not call.adds:
        if traffic.lengths is None:
            reading.tally.say(_WHOLE)
        if not ids:
            reading.tally.say(UNSHARED)
    return call
