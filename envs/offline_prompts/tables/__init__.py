"""A team's own logs, from tables to `LoggedDataset`."""

from offline_prompts.tables.conversions import (
    from_logged_feedback,
    from_open_bandit,
    to_logged_feedback,
    to_open_bandit,
    to_table,
)
from offline_prompts.tables.featuriser import Featuriser
from offline_prompts.tables.layout import Layout, open_logs
from offline_prompts.tables.reading import read_table
from offline_prompts.tables.writing import write_table

__all__ = [
    "Featuriser",
    "Layout",
    "from_logged_feedback",
    "from_open_bandit",
    "open_logs",
    "read_table",
    "to_logged_feedback",
    "to_open_bandit",
    "to_table",
    "write_table",
]
