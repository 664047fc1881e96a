"""`other_traffic`: the server counted more work than ours. And what else its own account must be read with."""

from collections.abc import Iterator

from replay.analyze.account import ServerAccount, surplus_of
from replay.analyze.findings import Code, Finding
from replay.analyze.metrics import total
from replay.analyze.run import Run
from replay.trace.salt_words import TextKind


class OtherTraffic(Finding, frozen=True):
    code = Code.OTHER_TRAFFIC
    output_tokens: int  # that were not ours
    prompt_tokens: int
    our_output_tokens: int
    our_prompt_tokens: int


class UnreadPages(Finding, frozen=True):
    urls: list[str]


class AcceptanceOnGeneratedText(Finding, frozen=True):
    pass


def check_account(run: Run) -> Iterator[Finding]:
    surplus, requests = surplus_of(run), run.requests
    if surplus.other_output or surplus.other_prompt:
        ours = total(requests.tokens_out), total(requests.tokens_in, requests.connected)
        yield OtherTraffic(surplus.other_output, surplus.other_prompt, *ours)
    if unread := run.metadata.unread_pages:
        yield UnreadPages(unread)
    is_generated = TextKind.of(run.metadata.stored) in (TextKind.WORDS, TextKind.PROSE)
    if is_generated and ServerAccount.of([run]).acceptance_length:
        yield AcceptanceOnGeneratedText()
