"""Serving over HTTP. Only `running`, `deciding` and `watching` can be imported without the `serve` extra."""
