"""What a run will send: the trace scanned, the server checked, and the rows dealt to the shards."""

from replay.run.plan.feed import Feed, trace_batches
from replay.run.plan.launch import Launch, local_cores, prepare_launch
from replay.run.plan.preflight import check_files
from replay.run.plan.warmup import warmup_batches

__all__ = ["Feed", "Launch", "check_files", "local_cores", "prepare_launch", "trace_batches", "warmup_batches"]
