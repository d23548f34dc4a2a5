"""Batched decoding that computes every shared prefix once, pads no layer but attention, and drops finished rows.

The model sees one flat sequence of distinct tokens. A custom attention function gives each row its own history:
the batch's common prefix, stored once, followed by the row's own keys and values.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PretrainedConfig

ATTENTION = "offline_prompts_shared_prefix"
# Families whose attention is plain causal softmax. Each is tested against `generate`.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def supports(config: PretrainedConfig) -> bool:
    return config.model_type in FAMILIES and getattr(config, "sliding_window", None) is None


class _History:
    """Keys and values by layer, and the layout of the tokens in the current forward pass."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.shared: dict[int, Tensor] = {}  # (2, heads, prefix, dim)
        self.own: dict[int, Tensor] = {}  # (2, rows, heads, room, dim)
        self.token_of = torch.empty(0)  # (rows, new): each row's new tokens, as places in the flat sequence
        self.owner = torch.empty(0)  # (tokens,): for each flat token, one place in `token_of.flatten()`
        self.visible = torch.empty(0)  # (rows, new, used)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        pairs = torch.cat([key, value])
        if layer not in self.shared:
            self.shared[layer] = pairs
            return _causal(query, key, value, scale)
        rows, new, used = self.visible.shape
        heads = key.shape[1]
        dim = key.shape[3]
        if layer not in self.own:
            self.own[layer] = key.new_zeros(2, rows, heads, self.room, dim)
        own = self.own[layer][:, :rows, :, :used]
        own[:, :, :, used - new :] = pairs.transpose(1, 2)[:, self.token_of].transpose(2, 3)
        shared = self.shared[layer]
        queries = (query[0].transpose(0, 1) * scale)[self.token_of].transpose(1, 2).reshape(rows, heads, -1, dim)
        on_shared = torch.einsum("bhqd,hpd->bhqp", queries, shared[0])
        on_own = (queries @ own[0].mT).view(rows, heads, -1, new, used)
        on_own = on_own.masked_fill_(~self.visible[:, None, None], -torch.inf).flatten(2, 3)
        weights = torch.cat([on_shared, on_own], -1).softmax(-1)
        mixed = torch.einsum("bhqp,hpd->bhqd", weights[..., :-used], shared[1]) + weights[..., -used:] @ own[1]
        return mixed.reshape(rows, -1, new, dim).transpose(1, 2).flatten(0, 1)[self.owner][None]


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    scaling: float,
    history: _History | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if history is None:  # An encoder's batch. Its padding is on the right, where no real token looks.
        return _causal(query, key, value, scaling), None
    return history.attend(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(ATTENTION, _attention)


def _distinct_tokens(
    inputs: list[list[int]], prefix: int, width: int
) -> tuple[list[int], list[int], list[int], list[list[int]]]:
    """The nodes of the inputs' trie after `prefix`: their tokens and positions, and `_History`'s two indices."""
    trie: dict[tuple[int, int], int] = {}
    tokens: list[int] = []
    positions = []
    owner = []
    token_of = []
    for index, row in enumerate(inputs):
        path = [-1]
        for place, token in enumerate(row[prefix:]):
            path.append(trie.setdefault((path[-1], token), len(trie)))
            if path[-1] == len(tokens):
                tokens.append(token)
                positions.append(prefix + place)
                owner.append(index * width + place)
        token_of.append(path[1:] + path[-1:] * (width + 1 - len(path)))
    return tokens, positions, owner, token_of


def decode(
    model: Any,
    inputs: list[list[int]],
    max_new_tokens: int,
    pick: Callable[[Tensor, list[int]], Tensor],
    finished: Callable[[list[list[int]]], list[bool]],
) -> list[list[int]]:
    """Continues each input. `pick(logits, rows)` gives the next tokens; `finished(answers)` says which rows end."""

    def tensor(values: Any) -> Tensor:
        return torch.as_tensor(values, device=model.device)

    def logits_after(tokens: Any, positions: Any, keep: Any) -> Tensor:
        ids = tensor(tokens)[None]
        at = tensor(positions)[None]
        return model(ids, position_ids=at, use_cache=False, logits_to_keep=keep, history=history).logits[0]

    prefix = len(os.path.commonprefix([row[:-1] for row in inputs]))  # noqa: RUF071 (these are tokens, not paths)
    lengths = tensor([len(row) - prefix for row in inputs])
    width = int(lengths.max())
    history = _History(width + max_new_tokens)
    if prefix:
        logits_after(inputs[0][:prefix], range(prefix), 1)
    else:
        attention = model.model.layers[0].self_attn
        nothing = torch.empty(2, model.config.num_key_value_heads, 0, attention.head_dim).to(model.device, model.dtype)
        history.shared = dict.fromkeys(range(model.config.num_hidden_layers), nothing)

    tokens, positions, owner, token_of = _distinct_tokens(inputs, prefix, width)
    slots = torch.arange(history.room, device=model.device)
    real = (slots < lengths[:, None]) | (slots >= width)
    history.token_of = tensor(token_of)
    history.owner = tensor(owner)
    history.visible = real[:, None, :width] & (slots[:width] <= slots[:width, None])
    logits = logits_after(tokens, positions, history.token_of[:, -1])

    answers: list[list[int]] = [[] for _ in inputs]
    live = list(range(len(inputs)))
    for step in range(max_new_tokens):
        for index, token in zip(live, pick(logits, live).tolist(), strict=True):
            answers[index].append(token)
        ended = finished([answers[index] for index in live])
        left = ended.count(False)
        if not left or step + 1 == max_new_tokens:
            break
        # The last live rows move into the finished rows' places, so that only they are copied.
        holes = [place for place in range(left) if ended[place]]
        movers = [place for place in range(left, len(live)) if not ended[place]]
        for hole, mover in zip(holes, movers, strict=True):
            live[hole] = live[mover]
        del live[left:]
        if holes:
            for own in history.own.values():
                own[:, holes] = own[:, movers]
        history.owner = torch.arange(left, device=model.device)
        history.token_of = history.owner[:, None]
        history.visible = real[live, None, : width + step + 1]
        logits = logits_after([answers[index][-1] for index in live], prefix + lengths[live] + step, 0)
    return answers
