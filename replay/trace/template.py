"""The most that a server's chat template is taken to add to a prompt. A trace counts only the messages' own text."""

TEMPLATE_TOKENS = 96  # role marks and a default system prompt
TOKENS_A_TURN = 24  # the marks around each earlier question and reply
