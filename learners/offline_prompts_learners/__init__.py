"""Learning and evaluating prompt policies from logs. Nothing here knows a concrete environment."""

from offline_prompts_learners.evaluation import ESTIMATORS, Estimate, Evaluator, Terms, compare_policies, estimate_value
from offline_prompts_learners.methods.auto import AutoLearner
from offline_prompts_learners.methods.behaviour_cloning import BehaviourCloning
from offline_prompts_learners.methods.doubly_robust import DR
from offline_prompts_learners.methods.doubly_robust_dso import DoublyRobustDSO
from offline_prompts_learners.methods.dso import DSO
from offline_prompts_learners.methods.generating import GeneratingPolicy
from offline_prompts_learners.methods.importance_sampling import IS
from offline_prompts_learners.methods.online_pg import OnlinePG
from offline_prompts_learners.methods.potec import POTEC
from offline_prompts_learners.methods.problem import Batch, Problem
from offline_prompts_learners.methods.regression import Regression
from offline_prompts_learners.methods.report import Report
from offline_prompts_learners.methods.sentence_regression import SentenceRegression
from offline_prompts_learners.methods.trainer import CreditLearner
from offline_prompts_learners.models.reward import RewardModel
from offline_prompts_learners.policies import EpsilonGreedyPolicy, SoftmaxPolicy, UniformPolicy, load_policy
from offline_prompts_learners.saving import stored_as

__all__ = [
    "DR",
    "DSO",
    "ESTIMATORS",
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
    "GeneratingPolicy",
    "OnlinePG",
    "Problem",
    "Regression",
    "Report",
    "RewardModel",
    "SentenceRegression",
    "SoftmaxPolicy",
    "Terms",
    "UniformPolicy",
    "compare_policies",
    "estimate_value",
    "load_policy",
    "stored_as",
]
