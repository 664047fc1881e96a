"""How two results differ, and how sure that is. Others use only these names."""

from replay.analyze.diff.charts import diff_charts as diff_charts
from replay.analyze.diff.comparison import diff as diff
from replay.analyze.diff.comparison import work_differences as work_differences
from replay.analyze.diff.document import Diff as Diff
from replay.analyze.diff.document import Difference as Difference
from replay.analyze.diff.document import SideCaveat as SideCaveat
from replay.analyze.diff.gate import MOST_RUNS_NEEDED as MOST_RUNS_NEEDED
from replay.analyze.diff.gate import Gate as Gate
from replay.analyze.diff.gate import State as State
from replay.analyze.diff.gate import parse_limits as parse_limits
from replay.analyze.diff.verdicts import Change as Change
from replay.analyze.diff.verdicts import Reason as Reason
from replay.analyze.diff.verdicts import Verdict as Verdict
