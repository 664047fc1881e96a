"""What a server's chat template is taken to do to a prompt's length. A trace counts only the messages' own text.

These are generous bounds, since nobody knows a server's template. Lower ones would take a wordy template for a fault,
and higher ones would hide a prompt that really grew.
"""

TEMPLATE_TOKENS = 96  # role marks and a default system prompt
TOKENS_A_TURN = 24  # the marks around each earlier question and reply
TOOLS_PREAMBLE_TOKENS = 400  # what it may say about how to call tools
TOOLS_GROWTH = 3  # times their own tokens: it may indent their JSON
SLACK_SHARE, SLACK_TOKENS = 0.03, 4  # either way: it trims white space, and tokens merge at its seams

_PROMPTED_FIELDS = ("tools", "functions", "documents", "json_schema")


def most_tokens_of(body_fields: str | None) -> int:
    """The most that further body fields, as JSON, can add to a prompt."""
    if body_fields and any(f'"{name}"' in body_fields for name in _PROMPTED_FIELDS):
        return TOOLS_PREAMBLE_TOKENS + len(body_fields.encode())
    return 0
