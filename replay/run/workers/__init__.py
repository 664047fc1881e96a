"""Runs shards in this process, in others or on Ray, under one coordinator."""

from replay.run.workers.cluster import connected, ray_pool
from replay.run.workers.coordinator import Coordinator, Progress, Watcher
from replay.run.workers.pool import WorkerPool, drive, local_pool

__all__ = ["Coordinator", "Progress", "Watcher", "WorkerPool", "connected", "drive", "local_pool", "ray_pool"]
