from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, random_policy, shared, stack
from tasks import TASKS

import jaxpolicy as jp


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert type(a) is type(b) and jnp.result_type(a) == jnp.result_type(b)
        assert jnp.all(a == b)


def test_any_tree_comes_back_as_it_was(path, rng, dtype):
    policy = random_policy(rng, 6, 3, 2).checked()
    summary = jp.moments(rng.normal(size=(9, 3)), rng.normal(size=(9, 2)))
    odd = jax.random.key(3), jnp.ones(2, jnp.bfloat16), 7, np.arange(3), None
    tree = {"file": policy, "summary": summary, "state": jp.sample_lqg().init(policy), "odd": odd}
    jp.save(path, tree)
    assert_same(jp.load(path, tree), tree)
    jp.save(path, policy)
    assert_same(jp.load(path, jax.eval_shape(lambda: policy)), policy)
    assert (np.load(path)["K"] == policy.K).all() and list(path.parent.iterdir()) == [path]


def test_a_file_that_is_not_like_its_template_is_refused(path, rng):
    summary = jp.moments(rng.normal(size=(9, 3)), rng.normal(size=(9, 2)))
    jp.save(path, summary)
    for like, message in [
        (replace(summary, state_dim=2), "`state_dim` = 3, but `like` has 2"),
        (stack([summary] * 2), "was stored with shape"),
        (random_policy(rng, 6, 3, 2), "only one of them has K"),
    ]:
        with pytest.raises(ValueError, match=message):
            jp.load(path, like)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match="not a complete .npz"):
        jp.load(path, summary)
    np.savez(path, **{"jaxpolicy format": 99})
    with pytest.raises(ValueError, match="Upgrade jaxpolicy"):
        jp.load(path.with_suffix(".npz"), summary)


def test_a_failed_save_leaves_the_last_one(path):
    jp.save(path, jnp.ones(2))
    with pytest.raises(TypeError, match="only arrays"):
        jp.save(path, {"cost": jnp.sum})
    assert (jp.load(path, jnp.zeros(2)) == 1).all()


def test_the_files_that_0_1_0_stored_open():
    stored = shared("stored/format-1")
    policy = jp.LinearGaussian(**np.load(stored / "policy.npz"))
    assert_close(jp.load(stored / "policy.npz", policy), policy, 0)
    leaves = list(np.load(stored / "learner.npz").values())
    state = jp.load(stored / "learner.npz", jp.sample_lqg().init(TASKS["cartpole"].first_policy()))
    assert_close(jax.tree.leaves((state.policy, state.best_policy)), leaves[:6], 0)
    assert_close(state.memory.rollouts.states[:20], np.concatenate(leaves[14]), 0)


def test_a_guided_state_of_format_1_keeps_all_that_it_knew(tmp_path, rng):
    def policies():
        return stack([random_policy(rng, 6, 3, 2).checked() for _ in range(2)])

    learner = jp.guided_search(None, None, jnp.matmul, optax.adam(0.1))
    like, policy, best = learner.init(jnp.zeros((2, 3)), policies()), policies(), policies()
    head = [leaf + 1 for leaf in jax.tree.leaves((like.params, like.optimizer_state))]
    cost, error, predicted, caution, share, price = rng.uniform(size=(6, 2)).astype("f")
    memory = rng.normal(size=(2, 4, 5, 7, 3)).astype("f"), rng.normal(size=(2, 4, 5, 6, 2))
    scalars = cost, error, predicted, caution, best.cov, share, price, np.array([True, False])
    slots = np.ones((2, 4, 5, 6), bool), np.array([3, 0]), np.array([1, 2])
    np.savez(tmp_path / "old.npz", *jax.tree.leaves((head, policy, best, scalars, memory, slots)))

    state = jp.load(tmp_path / "old.npz", like)
    local = state.local
    assert_close(jax.tree.leaves((state.params, state.optimizer_state)), head, 0)
    found = local.policy, local.best_policy, local.best_cost, local.caution, local.exploration
    assert_close(found, (policy, best, cost, caution, share), 0)
    records = local.memory.rollouts.states[local.memory.best]
    assert_close(records, np.concatenate([memory[0][0, 3], memory[0][1, 0]]), 0)
    assert local.memory.age[:, :20:5].tolist() == [[0, 3, 2, 1], [1, 0, 3, 2]]
    with pytest.raises(ValueError, match=r"init\(rollouts=5\)"):
        jp.load(tmp_path / "old.npz", learner.init(like.params, policy, rollouts=4))
