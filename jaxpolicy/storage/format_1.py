"""Files of 0.1.0, whose recipe stored a state's leaves by position."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxpolicy.learning.memory import Batch, Memory
from jaxpolicy.learning.state import LearnerState
from jaxpolicy.vocabulary.gaussian import LinearGaussian

_LEARNER_LEAVES = 19


def from_positions(leaves: list[np.ndarray], like: Any) -> Any:
    """The tree that these leaves were, with each learner's state in today's form."""
    structure = jax.tree.structure(like)
    if len(leaves) == structure.num_leaves:
        return structure.unflatten(leaves)
    nodes, outline = jax.tree.flatten(like, is_leaf=lambda node: isinstance(node, LearnerState))
    sizes = [_LEARNER_LEAVES if isinstance(node, LearnerState) else 1 for node in nodes]
    if len(leaves) != sum(sizes):
        raise ValueError(
            f"The file holds {len(leaves)} arrays by position, which do not make up `like`. "
            "Build `like` as the stored object was built."
        )
    return outline.unflatten(
        _learner(leaves[end - size : end], node)
        if isinstance(node, LearnerState)
        else leaves[end - 1]
        for node, size, end in zip(nodes, sizes, np.cumsum(sizes), strict=True)
    )


def _learner(leaves: list[Any], like: LearnerState) -> LearnerState:
    """The best cost's error and the price of divergence are not kept: each update finds them."""
    policy, best = LinearGaussian(*leaves[:3]), LinearGaussian(*leaves[3:6])
    best_cost, _, predicted, caution, first_cov, exploration, _, stepped = leaves[6:14]
    states, actions, mask, best_slot, next_slot = leaves[14:]
    (*learners, slots, count, _), room = mask.shape, like.memory.age.shape[-1]
    if count != like.rollouts or slots * count > room:
        raise ValueError(
            f"The stored learner needs init(rollouts={count}), with a `memory` of at least "
            f"{slots * count}."
        )

    def by_rollout(array: Any) -> Any:
        rest = array.shape[len(learners) + 2 :]
        padding = [(0, 0)] * len(learners) + [(0, room - slots * count)] + [(0, 0)] * len(rest)
        return np.pad(array.reshape(*learners, -1, *rest), padding)

    slot, ran = np.indices((slots, count))[0], mask.any(-1)
    is_best = ran & (slot == best_slot[..., None, None])
    age = (next_slot[..., None, None] - 1 - slot) % slots
    # A failed batch may have been cut short by the memory, but the best one never was.
    short = ran & ~mask[..., -1]
    ended = short & (short & is_best).any((-2, -1), keepdims=True)
    rollouts = Batch(*map(by_rollout, (states, actions, mask, np.zeros(mask.shape), ended)))
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
    return replace(
        blank,
        policy=policy,
        best_policy=best,
        best_cost=best_cost,
        base_policy=best,
        promise=np.maximum(best_cost - predicted, 0),
        proposer=np.where(stepped, 0, -1),
        caution=caution,
        first_cov=first_cov,
        exploration=exploration,
        memory=Memory(rollouts, *map(by_rollout, (age, is_best, is_best))),
        updates=ran.any(-1).sum(-1),
    )
