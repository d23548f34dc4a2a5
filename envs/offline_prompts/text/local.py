"""A frozen LLM in this process, on transformers."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from offline_prompts.text import decoding
from offline_prompts.text.llm import CachedLLM
from offline_prompts.text.thinking import answer_in, without_room_to_think
from offline_prompts.text.weights import commit_of, files_of, frozen_llm, own_device


@dataclass
class LocalLLM(CachedLLM):
    """A causal or encoder-decoder model from the model hub or a folder, loaded at the first cache miss.

    `answer_start` is put in the model's mouth and begins every sentence. Without `chat_template`, the model continues
    the bare instruction. `device` defaults to this process's GPU, if any. `dtype` defaults to bfloat16 on a GPU and
    float32 otherwise. See `CachedLLM` for the other settings.
    """

    name: str
    _: KW_ONLY
    answer_start: str = ""
    chat_template: bool = True
    dtype: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = str(self.name)
        self.device = self.device or own_device()
        self.dtype = self.dtype or ("bfloat16" if self.device.startswith("cuda") else "float32")

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.name, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    @cached_property
    def model(self) -> Any:
        return frozen_llm(self.name, str(self.dtype), str(self.device))

    def tokenize(self, instructions: list[str]) -> list[list[int]]:
        """The model's input for each instruction, in its chat template if it has one."""
        start = "" if self.model.config.is_encoder_decoder else self.answer_start
        if not (self.chat_template and self.tokenizer.chat_template):
            return self.tokenizer([f"{text} {start}" if start else text for text in instructions]).input_ids
        chats = [[{"role": "user", "content": text}] for text in instructions]
        texts = self.tokenizer.apply_chat_template(
            chats, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        texts = [without_room_to_think(text) + start for text in texts]
        return self.tokenizer(texts, add_special_tokens=False).input_ids

    def _identity(self) -> object:
        return [files_of(self.name) or self.name, self.dtype, self.answer_start, *["raw"] * (not self.chat_template)]

    @cached_property
    def _revision(self) -> str | None:
        return commit_of(self.name)

    def _complete(self, instructions: list[str]) -> Iterator[tuple[str, str]]:
        if instructions:
            self.model  # noqa: B018 (no smaller batch would help a model that does not fit)
        while instructions:
            batch = instructions[: self._rows_that_fit]
            try:
                answers = self.tokenizer.batch_decode(self._answers(batch), skip_special_tokens=True)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._rows_that_fit = len(batch) // 2
                continue
            for instruction, answer in zip(batch, answers, strict=True):
                if answer.strip() and not (answer := answer_in(answer)).strip():
                    self._why_empty[instruction] = "it spent `max_new_tokens=` on thinking"
                else:
                    yield instruction, self._joined(answer[: self._stop_at(answer)])
            instructions = instructions[len(batch) :]

    @cached_property
    def _rows_that_fit(self) -> int:
        return self.batch_size

    def _joined(self, answer: str) -> str:
        # SentencePiece tokenizers drop the space before an answer's first word.
        gap = " " if answer[:1].isalnum() and not self.tokenizer.decode(self._ids(" a")).startswith(" ") else ""
        return (self.answer_start + gap + answer).strip()

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False).input_ids

    @torch.inference_mode()
    def _answers(self, instructions: list[str]) -> list[list[int]]:
        inputs = self.tokenize(instructions)
        pick = self._picker(instructions)
        limit = getattr(self.model.config, "max_position_embeddings", None)
        if limit and (longest := max(map(len, inputs))) + self.max_new_tokens > limit:
            raise ValueError(f"an instruction of {longest} tokens and its answer exceed the model's {limit} tokens")
        if decoding.supports(self.model.config):
            return decoding.decode(self.model, inputs, self.max_new_tokens, pick, self.finished)

        batch = self.tokenizer.pad({"input_ids": inputs}, return_tensors="pt").to(self.device)
        given = batch.input_ids
        if self.model.config.is_encoder_decoder:
            start = [self.model.generation_config.decoder_start_token_id, *self._ids(self.answer_start)]
            given = batch["decoder_input_ids"] = torch.tensor([start] * len(inputs), device=self.device)

        def force(_: Tensor, scores: Tensor) -> Tensor:
            return torch.full_like(scores, -torch.inf).scatter(1, pick(scores, list(range(len(inputs))))[:, None], 0)

        def ended(tokens: Tensor, _: Tensor) -> Tensor:
            return torch.tensor(self.finished(tokens[:, given.shape[1] :].tolist()), device=self.device)

        tokens = self.model.generate(
            **batch,
            max_new_tokens=self.max_new_tokens,
            pad_token_id=self.tokenizer.pad_token_id,
            logits_processor=[force],
            stopping_criteria=[ended],
        )
        return tokens[:, given.shape[1] :].tolist()

    def _picker(self, instructions: list[str]) -> Callable[[Tensor, list[int]], Tensor]:
        if not self.temperature:
            return lambda logits, rows: logits.max(-1).indices  # Faster than argmax on a CPU.
        streams = [torch.Generator().manual_seed(self._request_seed(text)) for text in instructions]

        def sample(logits: Tensor, rows: list[int]) -> Tensor:
            draws = torch.stack([torch.rand(1, generator=streams[row]) for row in rows]).to(logits.device)
            mass = (logits.float() / self.temperature).softmax(-1).cumsum(-1)
            return torch.searchsorted(mass, draws * mass[:, -1:])[:, 0]

        return sample

    def finished(self, answers: list[list[int]]) -> list[bool]:
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        texts = self.tokenizer.batch_decode(answers, skip_special_tokens=True) if self.stop else [""] * len(answers)
        return [
            row[-1] in ends or self._stop_at(answer_in(text)) is not None
            for row, text in zip(answers, texts, strict=True)
        ]
