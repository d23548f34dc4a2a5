"""Frozen LLMs, their sentence cache, and text encoders."""
