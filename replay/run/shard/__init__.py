"""The send loop, and all else that a worker process loads. `messages` and `pipe` are its link to the coordinator."""

from replay.run.shard.loop import replay_shard
from replay.run.shard.messages import Parcel, Plan, Replica, Route, Row, Trade, Turn, Update
from replay.run.shard.refusals import advice_for
from replay.trace.outcome import Stop

__all__ = ["Parcel", "Plan", "Replica", "Route", "Row", "Stop", "Trade", "Turn", "Update", "advice_for", "replay_shard"]
