"""The experiments behind `offline-prompts bench`."""
