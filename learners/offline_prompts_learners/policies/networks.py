"""Policies that are a softmax over a network's logits."""

from torch import Tensor, nn

from offline_prompts_learners.nn.layers import Dense, buffer, mlp
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.policies.base import TorchPolicy
from offline_prompts_learners.saving import stored_as

_MATCH_DIM = 16  # The width at which an embedding policy's context meets a prompt. Stored policies depend on it.


class NetworkPolicy(TorchPolicy):
    """A softmax over a network's logits. It starts uniform; `body` is the part that needs a random start."""

    def __init__(self, inputs: Standardise, n_prompts: int, hidden: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.obs_dim = len(inputs.mean)
        self.n_prompts = n_prompts
        self.hidden = hidden
        self.body = nn.ModuleDict({"context": mlp(self.obs_dim, hidden).append(nn.ReLU())})

    def forward(self, obs: Tensor) -> Tensor:
        return self.logits(obs, self.every_prompt(obs)).softmax(1)

    def logits(self, obs: Tensor, prompts: Tensor) -> Tensor:
        """(b, k), for (1, k) distinct prompts in order."""
        raise NotImplementedError

    def scores(self, obs: Tensor, prompts: Tensor) -> Tensor:
        return self.logits(obs, self.every_prompt(obs)).gather(1, prompts.expand(len(obs), -1))

    def _context(self, obs: Tensor) -> Tensor:
        return self.body["context"](self.inputs(obs))


@stored_as("PerPromptPolicy")
class PerPromptPolicy(NetworkPolicy):
    """One hidden layer, and an output for each prompt."""

    def __init__(self, inputs: Standardise, n_prompts: int, hidden: int) -> None:
        super().__init__(inputs, n_prompts, hidden)
        self.head = Dense(hidden, n_prompts)

    def logits(self, obs: Tensor, prompts: Tensor) -> Tensor:
        if prompts.shape[1] == self.n_prompts:
            return self.head(self._context(obs))
        return nn.functional.linear(self._context(obs), self.head.weight[prompts[0]], self.head.bias[prompts[0]])


@stored_as("EmbeddingPolicy")
class EmbeddingPolicy(NetworkPolicy):
    """Scores a prompt by its row of `embedding`, so its weights do not grow with the number of prompts."""

    def __init__(self, inputs: Standardise, embedding: Tensor, hidden: int) -> None:
        super().__init__(inputs, len(embedding), hidden)
        self.embedding = buffer(embedding)
        self.body["prompt"] = mlp(embedding.shape[1], hidden, _MATCH_DIM)
        self.head = Dense(hidden, _MATCH_DIM)

    def logits(self, obs: Tensor, prompts: Tensor) -> Tensor:
        return self.head(self._context(obs)) @ self.body["prompt"](self.embedding[prompts[0]]).T
