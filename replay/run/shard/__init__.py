"""The send loop."""
