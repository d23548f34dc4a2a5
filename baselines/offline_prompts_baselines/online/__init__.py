"""Agents that learn as they act."""
