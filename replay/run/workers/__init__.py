"""Processes, and Ray."""
