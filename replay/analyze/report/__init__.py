"""The figures of a run, and what the checks found in it. Others use only these names."""

from replay.analyze.checks.cache import CacheState as CacheState
from replay.analyze.checks.outcomes import Failure as Failure
from replay.analyze.report.figures import Figures as Figures
from replay.analyze.report.findings import Findings as Findings
from replay.analyze.report.findings import pooled as pooled
from replay.analyze.report.groups import MAIN_AGENT as MAIN_AGENT
from replay.analyze.report.groups import Grouping as Grouping
from replay.analyze.report.measure import Steady as Steady
from replay.analyze.report.measure import latencies_of as latencies_of
from replay.analyze.report.summary import Report as Report
from replay.analyze.report.summary import report_on as report_on
from replay.analyze.report.summary import run_report as run_report
