"""What runs at several loads say of a server's capacity. Others use only these names."""

from replay.analyze.capacity.goal import Goal as Goal
from replay.analyze.capacity.level import Level as Level
from replay.analyze.capacity.level import assess as assess
from replay.analyze.capacity.level import lenient as lenient
from replay.analyze.capacity.level import read_course as read_course
from replay.analyze.capacity.level import verdict as verdict
from replay.analyze.capacity.sweep import Axis as Axis
from replay.analyze.capacity.sweep import Doubt as Doubt
from replay.analyze.capacity.sweep import Step as Step
from replay.analyze.capacity.sweep import Sweep as Sweep
from replay.analyze.capacity.sweep import main_rate as main_rate
from replay.analyze.capacity.sweep import queue_warning as queue_warning
