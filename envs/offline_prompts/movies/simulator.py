"""Training the reward simulator (the paper's Appendix B.2): collaborative filtering by id, then by description."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from offline_prompts.progress import tracked
from offline_prompts.storage import load_arrays, save_arrays

# Half the precisions of normal priors: on the biases, the embeddings by id, the tastes' moves from those, and the head.
_BIAS_PENALTY = 0.5
_EMBEDDING_PENALTY = 2.5
_MOVE_PENALTY = 5
_HEAD_PENALTY = 100
_START_STD = 0.1
_HIDDEN = 32
# Adam's rates. Fine-tuning starts from a fitted model, and the encoder has BERT's usual rate (Devlin et al., 2019).
_RATE = 3e-2
_FINE_TUNING_RATE = 1e-3
_ENCODER_RATE = 2e-5
_EPOCHS_PER_CHECKPOINT = 10  # Where they are quick. Fine-tuning saves after each.


@dataclass(frozen=True)
class Likes:
    """Binary ratings, with users and movies as indices."""

    user: np.ndarray
    movie: np.ndarray
    liked: np.ndarray
    n_users: int
    n_movies: int

    def take(self, rows: np.ndarray) -> "Likes":
        return Likes(self.user[rows], self.movie[rows], self.liked[rows], self.n_users, self.n_movies)

    def batches(self, groups: list[np.ndarray], device: torch.device) -> Any:
        """For each group of movies: those movies, and their ratings as (user, place in the group, liked)."""
        for movies in groups:
            place = np.full(self.n_movies, -1)
            place[movies] = np.arange(len(movies))
            rows = np.flatnonzero(place[self.movie] >= 0)
            parts = movies, self.user[rows], place[self.movie[rows]], self.liked[rows].astype(np.float32)
            yield [torch.as_tensor(part, device=device) for part in parts]


class Biases(nn.Module):
    """logit = user bias + movie bias. Subclasses add a match between the two, and `prior` is the penalty."""

    movies_per_step = 512

    def __init__(self, likes: Likes) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()))
        self.user_bias, self.movie_bias = (nn.Parameter(torch.zeros(n)) for n in (likes.n_users, likes.n_movies))

    def forward(self, movies: Tensor, user: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
        biases = self.mean + self.user_bias.index_select(0, user) + self.movie_bias[movies].index_select(0, place)
        return biases + self.match(movies, user, place), self.prior()

    def match(self, movies: Tensor, user: Tensor, place: Tensor) -> Tensor | float:
        return 0.0

    def prior(self) -> Tensor:
        return _BIAS_PENALTY * (self.user_bias.square().sum() + self.movie_bias.square().sum())


class ById(Biases):
    """Matrix factorisation. If `neural`, a hidden layer over both embeddings is added to it (He et al., 2017)."""

    def __init__(self, likes: Likes, dim: int, neural: bool, rng: np.random.Generator) -> None:
        super().__init__(likes)

        def random(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.tensor(rng.normal(0, _START_STD, shape), dtype=torch.float32))

        self.taste = random(likes.n_users, dim)
        self.content = random(likes.n_movies, dim)
        self.layers = nn.ParameterList([random(dim, _HIDDEN), random(dim, _HIDDEN), random(_HIDDEN)] if neural else [])

    def match(self, movies: Tensor, user: Tensor, place: Tensor) -> Tensor:
        content = self.content[movies]
        match = (self.taste.index_select(0, user) * content.index_select(0, place)).sum(1)
        if self.layers:
            by_user, by_movie, out = self.layers
            hidden = (self.taste @ by_user).index_select(0, user) + (content @ by_movie).index_select(0, place)
            match = match + hidden.relu() @ out
        return match

    def prior(self) -> Tensor:
        squares = sum(part.square().sum() for part in (self.taste, self.content, *self.layers))
        return super().prior() + _EMBEDDING_PENALTY * squares


class ByDescription(Biases):
    """A movie's content is a linear map of its description's features. Tastes start from those learned by id."""

    def __init__(self, likes: Likes, taste: np.ndarray, features: np.ndarray) -> None:
        super().__init__(likes)
        self.start = nn.Buffer(torch.tensor(taste))
        self.features = nn.Buffer(torch.tensor(features))
        self.taste = nn.Parameter(self.start.clone())
        self.head = nn.Parameter(torch.zeros(features.shape[1], taste.shape[1]))

    def describe(self, movies: Tensor) -> Tensor:
        return self.features[movies]

    def match(self, movies: Tensor, user: Tensor, place: Tensor) -> Tensor:
        return (self.taste.index_select(0, user) * (self.describe(movies) @ self.head).index_select(0, place)).sum(1)

    def prior(self) -> Tensor:
        moved = (self.taste - self.start).square().sum()
        return super().prior() + _MOVE_PENALTY * moved + _HEAD_PENALTY * self.head.square().sum()


class FineTuned(ByDescription):
    """The same, with the encoder trained too. Each description is encoded once a step, for all its ratings."""

    movies_per_step = 32

    def __init__(
        self, likes: Likes, frozen: ByDescription, encoder: Any, descriptions: list[str], projection: np.ndarray
    ) -> None:
        super().__init__(likes, frozen.start.cpu().numpy(), frozen.features.cpu().numpy())
        self.load_state_dict(frozen.state_dict())
        self.encoder = encoder.model
        self.pooled = encoder.pooled
        self.descriptions = descriptions
        self.projection = nn.Buffer(torch.tensor(projection))

    def describe(self, movies: Tensor) -> Tensor:
        vectors = self.pooled([self.descriptions[movie] for movie in movies.tolist()])
        return vectors @ self.projection[:-1] + self.projection[-1]


def train(model: Biases, likes: Likes, epochs: int, accelerator: Accelerator, checkpoint: Path, seed: int) -> None:
    """Maximises the posterior with Adam, each process on its share of a step's movies. Resumes from `checkpoint`."""
    tuned = isinstance(model, FineTuned)
    own = [weight for name, weight in model.named_parameters() if not name.startswith("encoder.")]
    encoders = [weight for name, weight in model.named_parameters() if name.startswith("encoder.")]
    optimiser = torch.optim.Adam([{"params": own}, {"params": encoders}])
    rates = _FINE_TUNING_RATE if tuned else _RATE, _ENCODER_RATE
    done = 0
    model.to(accelerator.device)
    if checkpoint.exists():
        done = _restore(model, optimiser, checkpoint)
    wrapped = accelerator.prepare_model(model)
    steps = -(-likes.n_movies // model.movies_per_step)
    ranks = accelerator.num_processes
    shown = accelerator.is_main_process and done < epochs
    for epoch in tracked(range(done, epochs), f"Training {type(model).__name__}", shown):
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * (1 - epoch / epochs)
        shares = np.array_split(np.random.default_rng([seed, epoch]).permutation(likes.n_movies), steps * ranks)
        for movies, user, place, liked in likes.batches(shares[accelerator.process_index :: ranks], accelerator.device):
            logits, prior = wrapped(movies, user, place)
            error = nn.functional.binary_cross_entropy_with_logits(logits, liked, reduction="sum")
            optimiser.zero_grad()
            accelerator.backward((error * steps * ranks + prior) / len(likes.liked))
            optimiser.step()
        if accelerator.is_main_process and (tuned or (epoch + 1) % _EPOCHS_PER_CHECKPOINT == 0 or epoch + 1 == epochs):
            _save(model, optimiser, checkpoint, epoch + 1)
    accelerator.wait_for_everyone()


@torch.no_grad()
def auc(model: Biases, likes: Likes, device: torch.device) -> float:
    """The area under the ROC curve of the model's logits for these `likes`."""
    groups = np.array_split(np.arange(likes.n_movies), -(-likes.n_movies // model.movies_per_step))
    parts = [(model(*batch[:3])[0], batch[3]) for batch in likes.batches(groups, device)]
    logits, liked = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
    return float(roc_auc_score(liked, logits))


def _save(model: nn.Module, optimiser: torch.optim.Optimizer, path: Path, epoch: int) -> None:
    state = optimiser.state_dict()["state"]
    tensors = {**model.state_dict(), **{f"adam/{at}/{key}": t for at, own in state.items() for key, t in own.items()}}
    save_arrays(path, "build step", {name: t.cpu().numpy() for name, t in tensors.items()}, {"epoch": epoch})


def _restore(model: nn.Module, optimiser: torch.optim.Optimizer, path: Path) -> int:
    arrays, details = load_arrays(path, "build step")
    state: dict[int, dict[str, Tensor]] = {}
    for name in [name for name in arrays if name.startswith("adam/")]:
        _, at, key = name.split("/")
        state.setdefault(int(at), {})[key] = torch.tensor(arrays.pop(name))
    model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
    return details["epoch"]
