import numpy as np
import pytest
import torch
from helpers import synthetic

import offline_prompts as op
from offline_prompts_learners import RewardModel
from offline_prompts_learners.data import Data
from offline_prompts_learners.models.reward.blend import Blend
from offline_prompts_learners.models.reward.fit import untrained
from offline_prompts_learners.models.reward.interpolated import Interpolated, interpolated
from offline_prompts_learners.nn.layers import randomise
from offline_prompts_learners.nn.sampling import seeded


def network(prompts):
    data = Data.of(op.collect(synthetic(n_prompts=prompts), 1200))
    model = untrained(data, RewardModel("mlp", "embedding"), None).requires_grad_(False)
    randomise(model, seeded(0))
    return data, Blend([model], [1.0], [1.0, 0.0], data.prompts[:, :3])


def test_a_few_anchors_pick_as_the_network_does_on_other_contexts():
    data, model = network(400)
    quick = interpolated(model, data.obs[:800], data.prompts[0])
    assert isinstance(quick, Interpolated) and quick.anchors.numel() <= 32
    obs = data.logs.obs[800:]
    exact, guessed = model.predict(obs), quick.predict(obs)
    regret = exact.max(1) - exact[np.arange(400), guessed.argmax(1)]
    assert regret.mean() < 0.004 * (exact.max(1) - exact.mean(1)).mean()
    assert guessed[:, quick.anchors[0]] == pytest.approx(exact[:, quick.anchors[0]], abs=1e-3)
    own = quick(data.obs[800:], data.action[800:, None])[:, 0] + quick.origin
    assert own.numpy() == pytest.approx(guessed[np.arange(400), data.logs.action[800:]], abs=1e-4)


def test_the_network_is_kept_for_few_prompts_and_for_scores_of_full_rank(monkeypatch):
    data, model = network(400)
    assert interpolated(model, data.obs, data.prompts[0, :40]) is model
    noise = torch.randn(1200, 400, generator=seeded(0))
    monkeypatch.setattr(model, "forward", lambda obs, prompts: noise)
    assert interpolated(model, data.obs, data.prompts[0]) is model
