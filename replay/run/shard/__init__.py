"""The send loop, and all else that a worker process loads. `messages` and `pipe` are its link to the coordinator."""

from replay.run.shard.loop import replay_shard
from replay.run.shard.messages import Plan, Route, Row, Update
from replay.run.shard.refusals import cure_for
from replay.trace.outcome import Stop

__all__ = ["Plan", "Route", "Row", "Stop", "Update", "cure_for", "replay_shard"]
