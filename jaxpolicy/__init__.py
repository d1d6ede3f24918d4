"""Linear-Gaussian policy fitting and trajectory optimisation in JAX."""

from jaxpolicy.control.expansion import linearize, quadratize
from jaxpolicy.control.linear.kl_step import KLStepInfo, kl_step
from jaxpolicy.control.linear.lqr import LQRInfo, lqr
from jaxpolicy.control.linear.marginals import expected_cost, marginals, trajectory_kl
from jaxpolicy.control.linear.steady import SteadyInfo, steady_lqr
from jaxpolicy.control.nonlinear.ilqr import ilqr
from jaxpolicy.control.nonlinear.results import ILQRInfo, WarmStart
from jaxpolicy.control.rollout import rollout
from jaxpolicy.estimation.kalman import FilterInfo, SmootherInfo, kalman_filter, kalman_smoother
from jaxpolicy.fitting.linear.affine import (
    FitInfo,
    fit_affine,
    fit_moments,
    fit_with_prior,
    standard_errors,
)
from jaxpolicy.fitting.linear.moments import Moments
from jaxpolicy.fitting.linear.summarizing import moments
from jaxpolicy.fitting.mixture import Mixture, MixtureInfo, fit_mixture
from jaxpolicy.fitting.rollouts.alignment import AlignInfo, align
from jaxpolicy.fitting.rollouts.dynamics import DynamicsInfo, fit_dynamics
from jaxpolicy.fitting.rollouts.history import with_history
from jaxpolicy.fitting.rollouts.policy import fit_policy
from jaxpolicy.fitting.rollouts.steps import RolloutFitInfo
from jaxpolicy.fitting.smooth.estimate import SmoothInfo
from jaxpolicy.fitting.smooth.fit import fit_smooth
from jaxpolicy.fitting.smooth.hidden import Hidden
from jaxpolicy.fitting.smooth.model import SmoothModel
from jaxpolicy.learning import models, planners
from jaxpolicy.learning.guided_search import GuidedInfo, GuidedState, guided_search
from jaxpolicy.learning.inverse_lqr import InverseInfo, fit_lqr
from jaxpolicy.learning.sample_lqg import sample_lqg
from jaxpolicy.learning.state import Learner, LearnerInfo, LearnerState
from jaxpolicy.storage.files import load, save
from jaxpolicy.vocabulary.cost import QuadraticCost
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian, linear_dynamics
from jaxpolicy.vocabulary.status import Info, Status, StatusError

__all__ = [
    "AlignInfo",
    "DynamicsInfo",
    "FilterInfo",
    "FitInfo",
    "Gaussian",
    "GuidedInfo",
    "GuidedState",
    "Hidden",
    "ILQRInfo",
    "Info",
    "InverseInfo",
    "KLStepInfo",
    "LQRInfo",
    "Learner",
    "LearnerInfo",
    "LearnerState",
    "LinearGaussian",
    "Mixture",
    "MixtureInfo",
    "Moments",
    "QuadraticCost",
    "RolloutFitInfo",
    "SmoothInfo",
    "SmoothModel",
    "SmootherInfo",
    "Status",
    "StatusError",
    "SteadyInfo",
    "WarmStart",
    "align",
    "expected_cost",
    "fit_affine",
    "fit_dynamics",
    "fit_lqr",
    "fit_mixture",
    "fit_moments",
    "fit_policy",
    "fit_smooth",
    "fit_with_prior",
    "guided_search",
    "ilqr",
    "kalman_filter",
    "kalman_smoother",
    "kl_step",
    "linear_dynamics",
    "linearize",
    "load",
    "lqr",
    "marginals",
    "models",
    "moments",
    "planners",
    "quadratize",
    "rollout",
    "sample_lqg",
    "save",
    "standard_errors",
    "steady_lqr",
    "trajectory_kl",
    "with_history",
]
