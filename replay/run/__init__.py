"""Replays a trace on schedule and stores the times."""
