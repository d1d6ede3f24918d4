"""The models of the dynamics that a learner can use, and what it takes to write another."""

from jaxpolicy.learning.models.network import network_model
from jaxpolicy.learning.models.protocol import Dynamics, Fitted, Model
from jaxpolicy.learning.models.smooth import smooth_model

__all__ = ["Dynamics", "Fitted", "Model", "network_model", "smooth_model"]
