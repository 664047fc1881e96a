"""Metrics, warnings, statistics and diffs, as plain data."""
