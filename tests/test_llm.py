import copy
import os
import signal
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
import transformers
from helpers import SMALL_LLM, python
from hypothesis import given
from hypothesis import strategies as st

import offline_prompts as op
from offline_prompts.text import decoding, local
from offline_prompts.text.cache import SentenceCache
from offline_prompts.text.encoder import TextEncoder
from offline_prompts.text.llm import SENTENCE_END, GenerationError

INSTRUCTIONS = [
    "Describe the movie Alien. Keyword: jazz",
    "Describe the movie Alien. Keyword: coming of age in a small town",
    "Describe the movie Amélie. Keyword: jazz",
    "Say hi.",
    "Name a colour, in one word.",
]


def plain_greedy(llm):
    kind = (
        transformers.AutoModelForSeq2SeqLM if llm.model.config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    model, answers = kind.from_pretrained(llm.name, dtype="float32").to(llm.device), []
    for ids in llm.tokenize(INSTRUCTIONS):
        out = model.generate(
            torch.tensor([ids], device=llm.device), max_new_tokens=llm.max_new_tokens, do_sample=False
        )[0]
        answers.append(
            llm.tokenizer.decode(out if model.config.is_encoder_decoder else out[len(ids) :], skip_special_tokens=True)
        )
    return answers


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("name", "start"), [(SMALL_LLM, ""), ("distilbert/distilgpt2", "It is"), ("google/flan-t5-small", "")]
)
def test_float32_output_equals_unbatched_greedy_decoding(name, start, device):
    llm = op.LocalLLM(name, max_new_tokens=12, dtype="float32", device=device, answer_start=start)
    assert llm.generate(INSTRUCTIONS) == [(start + answer).strip() for answer in plain_greedy(llm)]


@pytest.fixture(scope="module", params=decoding.FAMILIES)
def tiny_pair(request):
    sizes = {"vocab_size": 6, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": None, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **sizes)
    plain = transformers.AutoModelForCausalLM.from_config(config).double().eval()
    ours = copy.deepcopy(plain)
    ours.set_attn_implementation(decoding.ATTENTION)
    return plain, ours


@given(
    st.lists(st.integers(0, 5), max_size=3),
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), min_size=1, max_size=6),
)
def test_shared_prefix_decoding_equals_brute_force(tiny_pair, prefix, suffixes):
    (plain, ours), inputs, expected = tiny_pair, [prefix + suffix for suffix in suffixes], []
    with torch.no_grad():
        for row in inputs:
            answer = []
            while len(answer) < 5 and answer[-1:] != [0]:
                answer.append(int(plain(torch.tensor([row + answer])).logits[0, -1].argmax()))
            expected.append(answer)
        found = decoding.decode(
            ours, inputs, 5, lambda logits, rows: logits.argmax(-1), lambda rows: [r[-1] == 0 for r in rows]
        )
    assert found == expected


@pytest.mark.parametrize("name", [SMALL_LLM, "google/flan-t5-small"])
@pytest.mark.slow
def test_a_sample_depends_on_the_seed_and_not_on_the_batch(name, tmp_path):
    def sample(folder, instructions, **settings):
        return op.LocalLLM(
            name, temperature=1.0, max_new_tokens=6, answer_start="It is", cache=tmp_path / folder, **settings
        ).generate(instructions)

    state = torch.get_rng_state()
    together = sample("a", INSTRUCTIONS)
    assert sample("b", INSTRUCTIONS[::-1], batch_size=2)[::-1] == together != sample("a", INSTRUCTIONS, seed=1)
    assert all(sentence.startswith("It is") for sentence in together) and torch.equal(state, torch.get_rng_state())


def test_a_cached_sentence_needs_no_model_and_other_settings_miss_it():
    settings = {"answer_start": "This movie is a", "stop": SENTENCE_END, "max_new_tokens": 40}
    first = op.LocalLLM(SMALL_LLM, **settings).generate(INSTRUCTIONS[:1] * 2)
    assert first[0].startswith("This movie is a ") and first[0].count(".") == 1
    again = op.LocalLLM(SMALL_LLM, **settings)
    assert again.generate(INSTRUCTIONS[:1]) == first[:1] and "model" not in vars(again)
    assert len(op.LocalLLM(SMALL_LLM, **settings | {"max_new_tokens": 2}).generate(INSTRUCTIONS[:1])[0]) < len(first[0])
    assert copy.deepcopy(again) is again


def test_running_out_of_memory_halves_the_batch(monkeypatch):
    llm, sizes = op.LocalLLM(SMALL_LLM, max_new_tokens=2), []
    real = llm._answers

    def cramped(batch):
        sizes.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return real(batch)

    monkeypatch.setattr(llm, "_answers", cramped)
    assert len(llm.generate(INSTRUCTIONS)) == 5 and sizes == [5, 2, 2, 1]


def test_running_out_of_memory_while_loading_is_not_retried(monkeypatch):
    loading = mock.Mock(side_effect=torch.OutOfMemoryError)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", loading)
    with pytest.raises(torch.OutOfMemoryError, match="does not fit"):
        op.LocalLLM(SMALL_LLM, dtype="float16").generate(INSTRUCTIONS)
    assert loading.call_count == 1


@pytest.mark.parametrize("name", [SMALL_LLM, "google/flan-t5-small"])
def test_an_llm_that_also_encodes_is_held_once(name):
    llm, shared = op.LocalLLM(name, dtype="float32"), TextEncoder(name, is_llm=True)
    assert shared.encode(INSTRUCTIONS) == pytest.approx(TextEncoder(name).encode(INSTRUCTIONS), abs=1e-3)
    assert set(map(id, shared.model.parameters())) <= set(map(id, llm.model.parameters()))


def test_a_new_commit_of_a_hub_model_gets_its_own_sentences_and_the_old_ones_stay(monkeypatch):
    def written(commit, writing):
        monkeypatch.setattr(local, "commit_of", lambda name: commit)
        llm = op.LocalLLM(SMALL_LLM)
        llm._complete = lambda instructions: [(text, writing) for text in instructions]
        return llm.generate(["Hi"])[0]

    assert len(local.commit_of(SMALL_LLM)) == 40
    assert written(None, "old") == written("a", "again") == "old"
    assert written("b", "new") == written("b", "again") == "new" and written("a", "again") == "old"


def test_a_local_model_is_asked_not_to_think_and_its_thoughts_are_no_sentence():
    llm = op.LocalLLM(SMALL_LLM, stop=SENTENCE_END)
    llm.tokenizer.chat_template = "{{ messages[0].content }} {{ enable_thinking }}<think>"
    assert llm.tokenizer.decode(llm.tokenize(["Hi"])[0]) == "Hi False<think>\n</think>\n\n"
    assert llm.finished([llm._ids("<think>Hm."), llm._ids("<think>Hm.</think> Yes.")]) == [False, True]
    llm._answers = lambda batch: [llm._ids(text) for text in batch]
    assert llm.generate(["<think>Hm.</think> Yes. No."]) == ["Yes."]
    with pytest.raises(GenerationError, match="on thinking"):
        llm.generate(["<think>Hm."])


def test_thoughts_that_were_cached_as_a_sentence_are_generated_again():
    cache = SentenceCache({})
    cache.put({"a": "<think>Hm", "b": "Yes."})
    assert cache.get(["a", "b"]) == {"b": "Yes."}
    cache.put({"a": "No."})
    assert cache.get(["a"]) == {"a": "No."}


WORKER = textwrap.dedent("""
    import os, signal, sys, time
    from offline_prompts.text.llm import CachedLLM

    class Echo(CachedLLM):
        def _identity(self):
            return "echo"

        def _complete(self, instructions):
            for text in instructions:
                if text == sys.argv[1]:
                    os.kill(os.getpid(), signal.SIGKILL)
                print(text, flush=True)
                time.sleep(0.005)
                yield text, text.upper()

    asked = [f"n{number:03}" for number in range(100)]
    assert Echo(batch_size=10).generate(asked) == [text.upper() for text in asked]
""")


def test_a_kill_loses_only_its_batch_and_two_processes_share_the_rest():
    assert python("-c", WORKER, "n035", check=False).returncode == -signal.SIGKILL
    pair = [
        subprocess.Popen([sys.executable, "-c", WORKER, "never"], stdout=subprocess.PIPE, text=True, env=os.environ)
        for _ in range(2)
    ]
    generated = sorted(line for process in pair for line in process.communicate()[0].split())
    assert generated == [f"n{number:03}" for number in range(30, 100)] and not any(p.returncode for p in pair)
