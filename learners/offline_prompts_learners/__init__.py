"""Learning and evaluating prompt policies from logs. Nothing here knows a concrete environment."""

from offline_prompts_learners.auto import AutoLearner, Report
from offline_prompts_learners.cloning import BehaviourCloning
from offline_prompts_learners.dso import DSO
from offline_prompts_learners.estimates import Estimate, Evaluator, compare_policies, estimate_value
from offline_prompts_learners.online_pg import OnlinePG
from offline_prompts_learners.policies import EpsilonGreedyPolicy, SoftmaxPolicy, UniformPolicy, load_policy
from offline_prompts_learners.problem import Batch, Problem
from offline_prompts_learners.prompt_based import DR, IS, POTEC, Regression
from offline_prompts_learners.reward_models import RewardModel
from offline_prompts_learners.sentence_regression import DoublyRobustDSO, SentenceRegression
from offline_prompts_learners.trainer import CreditLearner

__all__ = [
    "DR",
    "DSO",
    "IS",
    "POTEC",
    "AutoLearner",
    "Batch",
    "BehaviourCloning",
    "CreditLearner",
    "DoublyRobustDSO",
    "EpsilonGreedyPolicy",
    "Estimate",
    "Evaluator",
    "OnlinePG",
    "Problem",
    "Regression",
    "Report",
    "RewardModel",
    "SentenceRegression",
    "SoftmaxPolicy",
    "UniformPolicy",
    "compare_policies",
    "estimate_value",
    "load_policy",
]
