"""A sentence encoder, run as its authors declared it: with its own pooling, normalisation, prefixes and length."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

_BATCH_TOKENS = 2048
_MAX_UNDECLARED_TOKENS = 512  # A bare language model may accept far more than anyone would wait for.
_CHARACTERS_PER_TOKEN = 16  # More than any text has on average. What lies beyond is not worth tokenising.


def revision_of(name: str) -> str:
    """A hub model's commit, or the sizes and times of a folder's files. The hub is asked only about a new model."""
    if Path(name).is_dir():
        files = sorted(path for path in Path(name).rglob("*") if path.is_file())
        return ", ".join(f"{path.stat().st_size} at {path.stat().st_mtime_ns}" for path in files)
    if Path(name).is_absolute():
        raise ValueError(f"the encoder's folder {name} is not there: say where it is now with `encoder=`")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # Slow to import.

    local = try_to_load_from_cache(name, "config.json")
    return Path(local if isinstance(local, str) else hf_hub_download(name, "config.json")).parent.name


def local_first(load: Callable[..., Any], name: str, revision: str | None = None, **settings: Any) -> Any:
    """Loads a hub model from its folder in the cache, if that has it whole.

    By name, even with `local_files_only`, the hub's client makes requests, and those stall where it is out of reach.
    """
    from huggingface_hub import try_to_load_from_cache  # Slow to import.

    if Path(name).is_absolute() or Path(name).is_dir():
        return load(name, **settings)
    if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
        with contextlib.suppress(OSError, ValueError, TypeError):  # How each library says that a file is missing.
            return load(str(Path(config).parent), **settings)
    return load(name, revision=revision, **settings)


def fast_precision() -> str:
    """bfloat16 where the processor has instructions for it. Without them it is several times slower than float32."""
    import torch  # Slow to import.

    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def _declares(name: str, revision: str) -> bool | None:
    """Whether a model comes with sentence-transformers' settings. None if the hub has not been asked."""
    from huggingface_hub import try_to_load_from_cache  # Slow to import.

    if Path(name).is_dir():
        return (Path(name) / "modules.json").exists()
    found = try_to_load_from_cache(name, "modules.json", revision=revision)
    return None if found is None else isinstance(found, str)


class SentenceEncoder:
    """Any model that sentence-transformers loads. One that declares nothing gets the mean of its last states."""

    def __init__(self, name: str, revision: str) -> None:
        from sentence_transformers import SentenceTransformer  # Slow to import.

        # With only the weights at hand, a local load would silently go without the settings.
        load = SentenceTransformer if _declares(name, revision) is None else partial(local_first, SentenceTransformer)
        self.model: Any = load(
            name, revision=None if Path(name).is_dir() else revision, model_kwargs={"dtype": fast_precision()}
        )
        tokenizer = self.model.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if not _declares(name, revision):
            self.model.max_seq_length = min(tokenizer.model_max_length, _MAX_UNDECLARED_TOKENS)

    def encode(self, texts: list[str], role: str) -> np.ndarray:
        """(n, dim) for texts that are not empty. `role` is "query" or "document", and picks the prefix.

        A batch has texts of one length only. No work goes on padding, and no text's vector depends on the others.
        """
        limit = self.model.max_seq_length
        texts = [text[: limit * _CHARACTERS_PER_TOKEN] for text in texts]
        lengths = np.array(
            [len(ids) for ids in self.model.tokenizer(texts, truncation=True, max_length=limit).input_ids]
        )
        encode = self.model.encode_query if role == "query" else self.model.encode_document
        order = lengths.argsort(kind="stable")
        parts = []
        for rows in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
            size = max(1, _BATCH_TOKENS // max(1, lengths[rows[0]]))
            parts.append(encode([texts[row] for row in rows], batch_size=int(size), show_progress_bar=False))
        return np.concatenate(parts, dtype=np.float32)[order.argsort()]
