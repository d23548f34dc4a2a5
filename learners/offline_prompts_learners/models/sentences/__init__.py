"""A learned model of the LLM: what each prompt writes for each query."""

from offline_prompts_learners.models.sentences.fit import SentenceFit, fit_sentences
from offline_prompts_learners.models.sentences.model import SentenceModel

__all__ = ["SentenceFit", "SentenceModel", "fit_sentences"]
