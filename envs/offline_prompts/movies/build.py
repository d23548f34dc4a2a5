"""Builds a movie world. Every slow step is kept on disk, so a killed build resumes."""

import dataclasses
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs

from offline_prompts.checks import distinct_texts
from offline_prompts.movies import simulator
from offline_prompts.movies.movielens import read_movielens
from offline_prompts.movies.ratings import binarise_and_prune, varied_order
from offline_prompts.movies.recipe import Recipe, default_keywords
from offline_prompts.movies.world import ENCODER_FOLDER, WORLD_FILE, World
from offline_prompts.progress import tracked
from offline_prompts.storage import load_arrays, replacing, save_arrays
from offline_prompts.text.cache import digest
from offline_prompts.text.encoder import TextEncoder
from offline_prompts.text.projection import principal_components, project

_HELD_OUT = 0.1  # Of the ratings, for the AUC.
_SAMPLE = 1000  # Texts that principal components are found in.
# Texts between checkpoints.
_GENERATED_AT_ONCE = 1000
_ENCODED_AT_ONCE = 2048


def build(out: str | Path, recipe: Recipe | None = None, prompts: Sequence[str] | None = None) -> World:
    """Makes a world in the folder `out`, which must not hold one yet. Runs as it is under `accelerate launch`."""
    out = Path(out)
    recipe = recipe or Recipe()
    keywords = distinct_texts("prompts", default_keywords() if prompts is None else prompts)
    if (out / WORLD_FILE).exists():
        raise ValueError(f"{out} already holds a world: remove it, or build in another folder")
    likes, user_ids, movies = _load_likes(recipe)
    work = _Work(out / "unfinished")
    named = list(zip(movies["title"], movies["genres"], strict=True))

    llm = recipe.make_llm()
    stored = named[: recipe.stored_movies]
    descriptions = work.generate("Describing movies", llm, [recipe.instruction(*movie, None) for movie in named])
    prompted = work.generate(
        "Writing for each prompt", llm, [recipe.instruction(*m, k) for m in stored for k in keywords]
    )
    if recipe.feature_encoder is not None:  # Else its weights are needed again.
        del llm
    index, sentences = pd.factorize(np.array(descriptions + prompted, object))

    encoder = TextEncoder(recipe.simulator_encoder)
    by_id, model, content_projection, auc = _train_simulator(recipe, likes, descriptions, encoder, work)
    content = work.encode("Scoring sentences", encoder, list(sentences), content_projection)

    features = TextEncoder(*recipe.feature_model, is_llm=recipe.feature_encoder is None)

    def embed(label: str, texts: list[str], n_fit: int) -> tuple[np.ndarray, np.ndarray]:
        sample = [texts[row] for row in np.random.default_rng(recipe.seed).permutation(n_fit)[:_SAMPLE]]
        projection = principal_components(work.encode(f"Sampling {label}", features, sample), recipe.dim)
        return work.encode(f"Encoding {label}", features, texts, projection), projection

    queries = [recipe.query_template.format(title=title, genres=genres) for title, genres in named]
    query, _ = embed("queries", queries, len(queries))
    prompt_texts = [recipe.prompt_template.format(prompt=keyword) for keyword in keywords]
    prompt_embedding, prompt_projection = embed("prompts", prompt_texts, len(keywords))
    embedding, sentence_projection = embed("sentences", list(sentences), len(set(descriptions)))

    world = World(
        recipe=dataclasses.replace(recipe, ratings=Path(recipe.ratings).name),
        user_ids=[str(user) for user in user_ids],
        movie_ids=[str(movie) for movie in movies.index],
        titles=movies["title"].tolist(),
        genres=movies["genres"].tolist(),
        prompts=keywords,
        auc=auc,
        user=_array(by_id.taste / by_id.taste.std()),
        query=query,
        prompt_embedding=prompt_embedding,
        prompt_projection=prompt_projection,
        sentence_projection=sentence_projection,
        taste=_array(model.taste),
        user_bias=_array(model.user_bias + model.mean),
        movie_bias=_array(model.movie_bias),
        content_projection=content_projection,
        sentences=np.asarray(sentences, object),
        embedding=embedding,
        content=content,
        plain=index[: len(named)].astype(np.int32),
        table=index[len(named) :].reshape(len(stored), len(keywords)).astype(np.int32),
    )
    work.accelerator.wait_for_everyone()
    if work.accelerator.is_main_process:
        if recipe.fine_tune:
            with replacing(out / ENCODER_FOLDER) as new:
                encoder.model.save_pretrained(new)
                encoder.tokenizer.save_pretrained(new)
        world.save(out)
        shutil.rmtree(work.folder)
    return world


def _load_likes(recipe: Recipe) -> tuple[simulator.Likes, pd.Index, pd.DataFrame]:
    ratings, movies = read_movielens(recipe.ratings)
    if recipe.max_movies:
        ratings = ratings[ratings["item"].isin(ratings["item"].value_counts().index[: recipe.max_movies])]
    labels = recipe.positive_from, recipe.negative_to
    kept = binarise_and_prune(ratings, *labels, recipe.min_each, recipe.balance, recipe.seed, recipe.half_stars_dislike)
    counts = kept["item"].value_counts().sort_index()
    movies = movies.loc[counts.index]
    movies = movies.iloc[varied_order(movies["genres"].tolist(), counts.to_numpy())]
    user, user_ids = pd.factorize(kept["user"], sort=True)
    movie = movies.index.get_indexer(kept["item"])
    return simulator.Likes(user, movie, kept["liked"].to_numpy(), len(user_ids), len(movies)), user_ids, movies


def _train_simulator(
    recipe: Recipe, likes: simulator.Likes, descriptions: list[str], encoder: TextEncoder, work: "_Work"
) -> tuple[simulator.ById, simulator.ByDescription, np.ndarray, dict[str, float]]:
    """The two models, the map from the encoder's output to content, and held-out AUCs with two controls."""
    rng = np.random.default_rng(recipe.seed)
    held_out = rng.random(len(likes.liked)) < _HELD_OUT
    train = likes.take(~held_out)
    auc = {}
    key = [
        dataclasses.asdict(recipe),
        descriptions,
        [float(a.cumsum().sum()) for a in (likes.user, likes.movie, likes.liked)],
    ]

    def fit(name: str, model: Any, epochs: int = recipe.epochs) -> Any:
        simulator.train(model, train, epochs, work.accelerator, work.path([name, key]), recipe.seed)
        auc[name] = simulator.auc(model, likes.take(held_out), work.accelerator.device)
        return model

    fit("biases only", simulator.Biases(likes))
    by_id = fit("by id", simulator.ById(likes, recipe.dim, recipe.collaborative == "neural", rng))
    vectors = work.encode("Reading descriptions", encoder, descriptions)
    projection = principal_components(vectors, recipe.dim, whiten=True)
    features = project(vectors, projection)
    taste = _array(by_id.taste)
    fit("shuffled descriptions", simulator.ByDescription(likes, taste, rng.permutation(features)))
    model = fit("descriptions", simulator.ByDescription(likes, taste, features))
    # A component's sign is arbitrary, and a resumed model keeps the features that it began with.
    projection = projection * np.sign((_array(model.features) * features).sum(0))
    if recipe.fine_tune:
        model = fit(
            "fine-tuned", simulator.FineTuned(likes, model, encoder, descriptions, projection), recipe.fine_tune_epochs
        )
    return by_id, model, projection @ _array(model.head), auc


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


class _Work:
    """Splits slow work between the processes, and keeps each finished piece under a hash of its inputs."""

    def __init__(self, folder: Path) -> None:
        unused = DistributedDataParallelKwargs(find_unused_parameters=True)  # Such as BERT's pooler.
        self.folder = folder
        self.accelerator = Accelerator(cpu=not torch.cuda.is_available(), kwargs_handlers=[unused])

    def path(self, key: object) -> Path:
        return self.folder / f"{digest(key)}.safetensors"

    def generate(self, label: str, llm: Any, instructions: list[str]) -> list[str]:
        return [text for piece in self._shared(label, instructions, _GENERATED_AT_ONCE, llm.generate) for text in piece]

    def encode(
        self, label: str, encoder: TextEncoder, texts: list[str], projection: np.ndarray | None = None
    ) -> np.ndarray:
        def piece(texts: list[str]) -> np.ndarray:
            path = self.path([encoder.name, texts, None if projection is None else projection.tolist()])
            if not path.exists():
                vectors = encoder.encode(texts)
                save_arrays(
                    path, "build step", {"": vectors if projection is None else project(vectors, projection)}, {}
                )
            return load_arrays(path, "build step")[0][""]

        return np.concatenate(self._shared(label, texts, _ENCODED_AT_ONCE, piece))

    def _shared(self, label: str, items: list[str], size: int, work: Callable[[list[str]], Any]) -> list[Any]:
        """`work` must remember its results: each process does its pieces, and then all read all."""
        rank = self.accelerator.process_index
        ranks = self.accelerator.num_processes
        size = max(1, min(size, -(-len(items) // ranks)))
        pieces = [items[start : start + size] for start in range(0, len(items), size)]
        for piece in tracked(pieces[rank::ranks], label, rank == 0 and bool(pieces)):
            work(piece)
        self.accelerator.wait_for_everyone()
        return [work(piece) for piece in pieces]
