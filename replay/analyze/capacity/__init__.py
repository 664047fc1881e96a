"""What runs at several loads say of a server's capacity. Others use only these names."""

from replay.analyze.capacity.level import Axis as Axis
from replay.analyze.capacity.level import Goal as Goal
from replay.analyze.capacity.level import Level as Level
from replay.analyze.capacity.level import QueueGrew as QueueGrew
from replay.analyze.capacity.level import Step as Step
from replay.analyze.capacity.level import assess_rate as assess_rate
from replay.analyze.capacity.level import assess_users as assess_users
from replay.analyze.capacity.level import judge_level as judge_level
from replay.analyze.capacity.sweep import CLOSE as CLOSE
from replay.analyze.capacity.sweep import PROMISED as PROMISED
from replay.analyze.capacity.sweep import Bracket as Bracket
from replay.analyze.capacity.sweep import ClientHiccup as ClientHiccup
from replay.analyze.capacity.sweep import ClientLimit as ClientLimit
from replay.analyze.capacity.sweep import FewerRequestsThanUsers as FewerRequestsThanUsers
from replay.analyze.capacity.sweep import HeldBack as HeldBack
from replay.analyze.capacity.sweep import NeverOverloaded as NeverOverloaded
from replay.analyze.capacity.sweep import NeverSettled as NeverSettled
from replay.analyze.capacity.sweep import NotDrained as NotDrained
from replay.analyze.capacity.sweep import ServerDied as ServerDied
from replay.analyze.capacity.sweep import Sweep as Sweep
from replay.analyze.capacity.sweep import TooFewUsers as TooFewUsers
from replay.analyze.capacity.sweep import Unsteady as Unsteady
from replay.analyze.capacity.sweep import WideBracket as WideBracket
from replay.analyze.capacity.sweep import main_rate as main_rate
from replay.analyze.capacity.sweep import search_findings as search_findings
from replay.analyze.capacity.sweep import sweep_of as sweep_of
