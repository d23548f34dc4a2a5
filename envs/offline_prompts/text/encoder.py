"""Text to vectors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor

from offline_prompts.text.sentence_encoder import local_first
from offline_prompts.text.weights import frozen_llm, own_device

_BATCH_TOKENS = 2048
_MAX_TOKENS = 512  # BERT's limit, for tokenizers that declare none.


@dataclass
class TextEncoder:
    """The mean of the last hidden states of any encoder or LLM, from the model hub or a folder.

    If it `is_llm`, it has the same weights in memory as a `LocalLLM` of that name.
    """

    name: str
    dtype: str = "float32"
    is_llm: bool = False

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer: Any = local_first(transformers.AutoTokenizer.from_pretrained, self.name, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.model_max_length = min(tokenizer.model_max_length, _MAX_TOKENS)
        return tokenizer

    @cached_property
    def model(self) -> Any:
        if self.is_llm:
            self._llm = frozen_llm(self.name, self.dtype, own_device())  # It is shared only while it is held.
            return self._llm.get_encoder() if self._llm.config.is_encoder_decoder else self._llm.base_model
        model = local_first(transformers.AutoModel.from_pretrained, self.name, dtype=self.dtype)
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        return model.to(own_device()).eval()

    def pooled(self, texts: list[str]) -> Tensor:
        """(n, hidden) for one batch, with gradients if they are on."""
        batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.model.device)
        if not batch.input_ids.numel():  # Some tokenizers give an empty text no token, and a model needs one.
            return torch.zeros(len(texts), self.model.config.hidden_size, device=self.model.device)
        states = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask).last_hidden_state
        mask = batch.attention_mask[:, :, None]
        return (states.float() * mask).sum(1) / mask.sum(1).clamp_min(1)

    @torch.no_grad()
    def encode(self, texts: list[str]) -> np.ndarray:
        """(n, hidden). Each distinct text is encoded once, in batches of like length."""
        distinct = list(dict.fromkeys(texts))
        lengths = np.array([len(ids) for ids in self.tokenizer(distinct, truncation=True).input_ids])
        order = np.argsort(-lengths, kind="stable")
        vectors = np.empty((len(distinct), self.model.config.hidden_size), np.float32)
        while len(order):
            batch, order = np.split(order, [_BATCH_TOKENS // max(1, lengths[order[0]])])
            vectors[batch] = self.pooled([distinct[index] for index in batch]).cpu().numpy()
        place = {text: index for index, text in enumerate(distinct)}
        return vectors if len(distinct) == len(texts) else vectors[[place[text] for text in texts]]
