"""Planners. Each takes a `Problem` and proposes a policy with the base's noise, or NaN."""

from jaxpolicy.learning.planners.gradient import policy_gradient
from jaxpolicy.learning.planners.holding import hold_start
from jaxpolicy.learning.planners.local import local_step
from jaxpolicy.learning.planners.search import global_search
from jaxpolicy.learning.planners.trajectory import trajectory_step
from jaxpolicy.learning.problem import Problem

__all__ = [
    "Problem",
    "global_search",
    "hold_start",
    "local_step",
    "policy_gradient",
    "trajectory_step",
]
