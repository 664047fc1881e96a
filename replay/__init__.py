"""Compile an LLM workload into one exact trace, replay it on any OpenAI-compatible server, diff the results."""

__version__ = "0.1.0"
