"""From a team's table of logs to a report and a policy in production."""

from offline_prompts.tables.inspection import inspect_logs
from offline_prompts_learners.product.assessing import Assessment, evaluate_logs
from offline_prompts_learners.product.chooser import Chooser, Chosen
from offline_prompts_learners.product.drafts import score
from offline_prompts_learners.product.monitoring import Status, monitor
from offline_prompts_learners.product.server.running import serve
from offline_prompts_learners.product.versions import rollback, ship
from offline_prompts_learners.product.workflow import Learned, choose, learn

__all__ = [
    "Assessment",
    "Chooser",
    "Chosen",
    "Learned",
    "Status",
    "choose",
    "evaluate_logs",
    "inspect_logs",
    "learn",
    "monitor",
    "rollback",
    "score",
    "serve",
    "ship",
]
