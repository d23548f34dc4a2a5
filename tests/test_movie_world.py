import dataclasses
import subprocess
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import transformers
from helpers import MINILM, SMALL_LLM, free_port, program

import offline_prompts as op
from offline_prompts.movies import build as builder
from offline_prompts.movies import simulator
from offline_prompts.movies.build import build
from offline_prompts.movies.recipe import RECIPES, Recipe, default_keywords
from offline_prompts.movies.world import BUNDLED, World
from offline_prompts.text.projection import principal_components
from offline_prompts_learners import DSO

MOVIES = "OfflinePrompts/MovieDesc-v0"
TINY = {
    "max_movies": 10,
    "min_each": 2,
    "positive_from": 4.0,
    "llm": SMALL_LLM,
    "dtype": "float32",
    "max_new_tokens": 6,
    "epochs": 10,
}
TINY |= {"ratings": "ml-latest-small-2016", "stored_movies": 2, "dim": 4}
KEYWORDS = ["jazz", "zombies", "romance"]


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """`TINY` with real models cut to their first layer, for tests of a build's bookkeeping."""
    folders = {}
    for setting, name, kind in [
        ("llm", SMALL_LLM, transformers.AutoModelForCausalLM),
        ("simulator_encoder", MINILM, transformers.AutoModel),
    ]:
        folders[setting] = str(tmp_path_factory.mktemp(setting))
        kind.from_pretrained(name, num_hidden_layers=1).save_pretrained(folders[setting])
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folders[setting])
    return TINY | folders


@pytest.fixture
def echoing_llm(monkeypatch):
    """One layer of an LLM would say the same of every movie."""
    echo = SimpleNamespace(generate=lambda instructions: [text.partition("Title:")[2] for text in instructions])
    monkeypatch.setattr(Recipe, "make_llm", lambda recipe: echo)


def test_the_bundled_world_is_what_the_docs_say():
    world = World.load(BUNDLED)
    assert world.recipe == RECIPES["small"] and world.prompts == default_keywords()
    assert len({keyword.lower() for keyword in world.prompts}) == 1000 and world.table.shape == (64, 1000)
    assert world.auc["descriptions"] > max(world.auc["biases only"], world.auc["shuffled descriptions"])
    assert sum(path.stat().st_size for path in BUNDLED.iterdir()) < 20e6
    values = op.evaluate(gym.make(MOVIES), None)
    assert values.optimal > 3 * values.best_single > 0


@pytest.mark.parametrize("has_instructions", [True, False])
def test_the_default_precision_is_the_processors_fast_one(has_instructions, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    llms = [gym.make(MOVIES).generator.llm, *(recipe.make_llm() for recipe in RECIPES.values())]
    assert {llm.dtype for llm in llms} == {"bfloat16" if has_instructions else "float32"}
    assert Recipe(dtype="float16").make_llm().dtype == "float16"


def test_the_papers_instruction_reaches_the_llm_with_no_chat_template():
    instruction = RECIPES["paper"].instruction("Alien", "Horror", "jazz")
    llm = RECIPES["paper"].make_llm(SMALL_LLM)
    assert instruction.endswith(".\nTitle: Alien\nKeyword: jazz\nMovie description: ")
    assert llm.tokenizer.decode(llm.tokenize([instruction])[0]) == instruction


def test_rewards_are_the_exact_values_plus_noise():
    env = gym.make(MOVIES)
    logs = op.collect(env, 3000)
    exact = env.bandit.values(op.Contexts(logs.user, logs.query, logs.user_id, logs.item_id))[
        np.arange(3000), logs.action
    ]
    assert logs.expected_reward == pytest.approx(exact, abs=1e-4)
    assert np.std(logs.reward - exact) == pytest.approx(0.05, rel=0.1)
    with pytest.raises(ValueError, match="query, row 0"):
        env.generator(logs.query + 1, logs.action, None)


class Recorded:
    """Stands for the bundled world's LLM, by repeating what it wrote. Any other keyword gets the plain sentence."""

    def __init__(self):
        world, self.calls = World.load(BUNDLED), 0
        self.plain, self.known = {}, {}
        for movie, named in enumerate(zip(world.titles, world.genres, strict=True)):
            self.plain[world.recipe.instruction(*named, None)] = world.sentences[world.plain[movie]]
            for prompt, index in zip(world.prompts[:3], world.table[movie] if movie < 64 else [], strict=False):
                self.known[world.recipe.instruction(*named, prompt)] = world.sentences[index]

    def generate(self, instructions):
        self.calls += len(instructions)
        return [self.known.get(text) or self.plain[text.partition("\nKeyword")[0]] for text in instructions]


def test_live_scoring_agrees_with_the_stored_rewards():
    prompts = default_keywords()[:3]
    stored, live = (op.collect(gym.make(MOVIES, prompts=prompts, llm=llm), 40) for llm in (None, Recorded()))
    assert list(live.sentence) == list(stored.sentence)
    assert live.reward == pytest.approx(stored.reward, abs=1e-3)
    assert live.sentence_embedding == pytest.approx(stored.sentence_embedding, abs=1e-3)


def test_dso_keeps_to_its_budget_of_live_calls():
    llm = Recorded()
    env = gym.make(MOVIES, prompts=[*default_keywords()[:3], "a new keyword"], llm=llm)
    logs = op.collect(env, 60)
    assert (
        logs.expected_reward[logs.action == 3] == pytest.approx(0, abs=1e-3)
        and op.evaluate(env, None, 5).optimality is None
    )
    for gradient in ("exact", "sampled"):
        llm.calls = 0
        DSO(steps=5, generator_calls=50, gradient=gradient).fit(logs, env.generator)
        assert llm.calls == 50


def test_a_tiny_world_from_a_real_llm(tmp_path):
    world = build(tmp_path / "world", dataclasses.replace(RECIPES["small"], **TINY), KEYWORDS)
    assert all(sentence.startswith("This movie is a") for sentence in world.sentences)
    assert op.evaluate(gym.make(MOVIES, world=tmp_path / "world"), None, 50).optimal is not None
    logs = op.collect(gym.make(MOVIES, world=tmp_path / "world", prompts=["jazz", "pirates"], movies="all"), 12)
    assert logs.item_id.max() > 1 and all(logs.sentence)
    with pytest.raises(ValueError, match="already holds a world"):
        build(tmp_path / "world")


def test_the_papers_recipe_resumes_and_scores_live_as_it_stored(shallow, echoing_llm, tmp_path, monkeypatch):
    recipe, save = dataclasses.replace(RECIPES["paper"], **shallow, fine_tune_epochs=2), simulator._save
    epochs = []

    def dying(model, optimiser, path, epoch):
        save(model, optimiser, path, epoch)
        epochs.append((type(model).__name__, epoch))
        if epochs[-1] == ("FineTuned", 1):
            raise KeyboardInterrupt

    monkeypatch.setattr(simulator, "_save", dying)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "world", recipe, KEYWORDS)
    epochs.clear()
    world = build(tmp_path / "world", recipe, KEYWORDS)
    assert epochs == [("FineTuned", 2)]
    env = gym.make(MOVIES, world=tmp_path / "world")
    assert env.simulator.encode(world.sentences) == pytest.approx(world.content, abs=1e-3)


def test_a_build_resumes_rightly_though_its_components_changed_sign(shallow, echoing_llm, tmp_path, monkeypatch):
    """Their signs are arbitrary, and differ between releases and machines."""
    settings = shallow | {"fine_tune": False, "stored_movies": 0}
    recipe, save, contents = dataclasses.replace(RECIPES["paper"], **settings), World.save, []

    def dying(world, folder):
        contents.append(world.content)
        raise KeyboardInterrupt

    monkeypatch.setattr(World, "save", dying)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "world", recipe, KEYWORDS)
    monkeypatch.setattr(World, "save", save)
    monkeypatch.setattr(builder, "principal_components", lambda *given, **more: -principal_components(*given, **more))
    assert build(tmp_path / "world", recipe, KEYWORDS).content == pytest.approx(contents[0], abs=1e-5)
    assert np.abs(contents[0]).max() > 1e-3


def test_a_build_on_two_processes(shallow, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(KEYWORDS))
    launch = [program("accelerate"), "launch", "--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1"]
    launch += [
        "--main_process_port",
        str(free_port()),
        "-m",
        "offline_prompts_baselines.cli",
        "build",
        "--recipe",
        "paper",
    ]
    settings = [f"--set={name}={value}" for name, value in (shallow | {"fine_tune_epochs": 1}).items()]
    subprocess.run([*launch, "--out", tmp_path / "world", "--prompts", tmp_path / "prompts.txt", *settings], check=True)
    assert World.load(tmp_path / "world").table.shape == (2, 3)
    assert {path.name.split(".")[-2] for path in (tmp_path / "cache").glob("*.lock")} == {"0", "1"}
