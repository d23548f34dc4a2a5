"""`LocalLLM` against plain batched `generate`, with the same model, precision and stopping rule."""

import dataclasses
import tempfile
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from offline_prompts.movies.world import BUNDLED, World
from offline_prompts_baselines.timing.speed import Rows, seconds


def against_generate(quick: bool) -> Rows:
    world = World.load(BUNDLED)
    rng = np.random.default_rng(0)
    recipe = world.recipe
    if quick:
        recipe = dataclasses.replace(
            recipe, llm="HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_new_tokens=2
        )
    llm: Any = recipe.make_llm()
    n = llm.batch_size = 4 if quick else 1000 if llm.device.startswith("cuda") else 256
    plain = transformers.AutoModelForCausalLM.from_pretrained(llm.name, dtype=llm.dtype, device_map=llm.device)

    def generate(instructions: list[str], size: int) -> None:
        for start in range(0, n, size):
            batch = llm.tokenizer.pad(
                {"input_ids": llm.tokenize(instructions[start : start + size])}, return_tensors="pt"
            )

            def ended(tokens: torch.Tensor, _: torch.Tensor, given: int = batch.input_ids.shape[1]) -> torch.Tensor:
                return torch.tensor(llm.finished(tokens[:, given:].tolist()), device=llm.device)

            plain.generate(
                **batch.to(llm.device), max_new_tokens=llm.max_new_tokens, do_sample=False, stopping_criteria=[ended]
            )

    for name, movies in {
        "one movie": np.full(n, 100),
        "all different movies": rng.permutation(len(world.titles))[:n],
    }.items():
        prompts = rng.permutation(world.prompts)
        instructions = [
            recipe.instruction(world.titles[m], world.genres[m], p) for m, p in zip(movies, prompts, strict=False)
        ]
        rates = {size: n / seconds(partial(generate, instructions, size)) for size in (n // 4, n // 2, n)}
        best = max(rates, key=rates.__getitem__)
        with tempfile.TemporaryDirectory() as llm.cache:
            ours = n / seconds(partial(llm.generate, instructions))
        yield (
            f"{n} prompts, {name}, on {llm.device}",
            f"{ours:.1f} sentences a second, {ours / rates[best]:.1f}x generate at batch {best} ({rates[best]:.1f})",
        )
