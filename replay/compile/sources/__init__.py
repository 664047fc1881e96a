"""Reads what users have: files to records, and records to conversations."""
