"""Says why a run's slow tail was slow, and what size of prefix cache the server behaved like.

All of it is inferred from the client's times and the server's counts of cached tokens. Others use only these names.
"""

from replay.analyze.explain.causes import Cause as Cause
from replay.analyze.explain.explanation import Explanation as Explanation
from replay.analyze.explain.explanation import explain as explain
from replay.analyze.explain.explanation import explain_run as explain_run
from replay.analyze.explain.tail import Tail as Tail
from replay.analyze.explain.words import MEANINGS as MEANINGS
from replay.analyze.explain.words import reason as reason
