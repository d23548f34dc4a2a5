"""Loads a frozen LLM's weights once, however many objects write or encode with them."""

import weakref
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from huggingface_hub import hf_hub_download

from offline_prompts.text import decoding

_LOADED: "weakref.WeakValueDictionary[tuple[str, ...], Any]" = weakref.WeakValueDictionary()


def own_device() -> str:
    """This process's GPU, if there is any."""
    return str(PartialState().device) if torch.cuda.is_available() else "cpu"


def files_of(name: str) -> list[tuple[str, int, int]]:
    """The names, sizes and times of a model's files, if it is a folder."""
    files = (path for path in Path(name).glob("*") if path.is_file())
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)


def commit_of(name: str) -> str | None:
    """A hub model's latest commit, or out of the hub's reach the one that is on this machine, if any."""
    if Path(name).is_dir():
        return None
    try:
        return Path(hf_hub_download(name, "config.json")).parent.name
    except (OSError, ValueError):  # Loading the model says what is wrong, and cached sentences need no model.
        return None


def frozen_llm(name: str, dtype: str, device: str) -> Any:
    """The model is shared for as long as anything holds it, so it must not be changed."""
    key = (
        str(Path(name).resolve()),
        str(commit_of(name) or files_of(name)),
        dtype,
        str(torch.empty(0, device=device).device),
    )
    model = _LOADED.get(key)
    if model is None:
        model = _LOADED[key] = _load(name, dtype, device)
    return model


def _load(name: str, dtype: str, device: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    attention: Any = {"attn_implementation": decoding.ATTENTION} if decoding.supports(config) else {}
    try:
        model = kind.from_pretrained(name, dtype=dtype, device_map=device, **attention).eval()
    except torch.OutOfMemoryError as error:
        error.add_note(f"{name} does not fit on {device} in {dtype}: free some memory, or take a smaller model")
        raise
    # The model's own sampling defaults, such as a repetition penalty, would change what "greedy" means.
    special = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
    model.generation_config = transformers.GenerationConfig(
        **{setting: getattr(model.generation_config, setting) for setting in special}
    )
    return model
