"""Tokenizers, and text of exact lengths."""
