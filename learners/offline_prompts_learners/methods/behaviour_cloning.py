"""The logging policy's imitation, as a learner."""

from dataclasses import dataclass

from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.data import Data
from offline_prompts_learners.models.cloning import fit_clone
from offline_prompts_learners.nn.sampling import seeded
from offline_prompts_learners.params import Params
from offline_prompts_learners.policies import TorchPolicy


@dataclass
class BehaviourCloning(Params):
    """Imitates the logging policy by maximum likelihood. Prompts that were never logged get no probability.

    Where the context does not predict the choice, or there are more than 4,096 prompts, it is ignored.
    """

    seed: int = 0
    device: str = "cpu"

    def fit(self, logs: LoggedDataset, generator: object = None) -> TorchPolicy:
        """The clone. Rewards and `generator` play no part."""
        return fit_clone(Data.of(logs, self.device), seeded(self.seed))
