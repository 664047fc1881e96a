"""Compiles a recipe into a trace: sources/ reads conversations, which are shaped, measured, timed and written."""

from replay.compile.conversation import OnStep
from replay.compile.trace import Compiled, compile_trace

__all__ = ["Compiled", "OnStep", "compile_trace"]
