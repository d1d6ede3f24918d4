"""What holds across the whole library: precision, transformations, layers and docs."""

import ast
import re
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from catalogue import catalogue, transformed
from support import ROOT, assert_close, lane

import jaxpolicy as jp

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = (ROOT / "docs/transformations.md").read_text()
# Each function's row: whether it supports jit, vmap, forward mode and reverse mode.
SUPPORT = {
    name: [cell.strip() != "no" for cell in cells.split("|")]
    for names, cells in re.findall(r"^\| (`.*?`) \| (.*) \|$", TABLE, re.M)
    for name in re.findall(r"`(.*?)`", names)
}
MARKS = {"guided_search": pytest.mark.long}
BESIDE = ["plot", "gym", "storage"]
# Within each folder, a part may import those that stand before it, and no others.
LAYERS = {
    "": ["foundations", "vocabulary", "estimation", "control", "fitting", "learning", *BESIDE],
    "foundations": ["checks", "numerics", "transforms"],
    "control": ["problem", "expansion", "rollout", "linear", "nonlinear"],
    "fitting": ["ridge", "linear", "mixture", "smooth", "rollouts"],
}


@pytest.fixture(scope="module")
def cases():
    # All of a learner's parts would compile for too long. The `long` tests transform those.
    parts = {"planners": [jp.planners.trajectory_step], "fallback": None}
    return catalogue(horizon=12, count=9, n=4, m=2, **parts)


def test_the_table_lists_every_function(cases):
    functions = {name for name in jp.__all__ if name.islower()} - {"linear_dynamics"}
    functions -= {"save", "load", "models", "planners"}
    assert functions <= set(SUPPORT) == {name.split(",")[0] for name in cases}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in SUPPORT]
)
def test_transformations_and_full_precision(cases, name):
    case, (_, _, forward, reverse) = cases[name], SUPPORT[name]
    assert reverse == case.reverse_mode
    ways = transformed(case, case.ours)
    batched, arguments = ways["vmap"]
    lowered = [jax.jit(batched).trace(arguments).lower(lowering_platforms=("tpu",))]
    result, in_turn = jax.jit(lambda a: (batched(a), jax.lax.map(case.ours, a)))(arguments)
    assert all(not np.isnan(leaf).any() for leaf in jax.tree.leaves(result))
    result, in_turn = jax.tree.map(lambda a: np.nan_to_num(a, posinf=0), (result, in_turn))
    if isinstance(result, jp.Moments):  # how its mean is split in two is a matter of rounding
        result, in_turn = (replace(a, origin=a.mean, offset=0 * a.mean) for a in (result, in_turn))
    assert_close(result, in_turn, 1e-3)
    for other in range(3):  # the lanes differ enough to show if they were mixed up
        with pytest.raises(AssertionError):
            assert_close(lane(result, other), lane(result, other + 1), 1e-2)
    if reverse:
        total, gradient = ways["grad"][0].__wrapped__, jax.jit(ways["grad"][0])
        lowered.append(gradient.lower(case.argument))
        slope = gradient(case.argument)
        assert np.isfinite(slope).all() and np.any(slope)
        if name not in ("fit_smooth", "fit_dynamics", "fit_policy"):  # they have their own file
            value, along = jax.jit(lambda a: jax.jvp(total, (a,), (slope,)))(case.argument)
            assert_close(along, np.sum(slope**2), 2e-3)
            assert_close(
                value, transformed(case, lambda _: lane(result, 3))["grad"][0].__wrapped__(0), 1e-3
            )
    elif forward:
        change = jax.jvp(case.ours, (case.argument,), (case.argument,))[1]
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(change))
    for program in lowered:
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program.as_text())
        assert all("[HIGHEST, HIGHEST]" in product for product in products)


class TestEveryWayOfCalling(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_a_fit_feeds_a_solver(self):
        def controller(inputs, successors):
            dynamics, info = jp.fit_affine(inputs, successors)
            cost = jp.QuadraticCost.tracking([3.0], [[0.0]], [[1.0]], [[1.0]])
            return jp.lqr(dynamics, cost, horizon=1)[0], info

        inputs = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
        policy, info = self.variant(controller)(inputs, inputs.sum(1, keepdims=True))
        chex.assert_trees_all_close((policy.K[0, 0, 0], policy.k[0, 0]), (-0.5, 1.5), atol=1e-5)
        assert info.ok


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("jaxpolicy") for alias in node.names), path
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            if node.module.startswith("jaxpolicy"):
                yield node.module.split(".")[1:]


def test_imports_point_down():
    package, checked = ROOT / "jaxpolicy", 0
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).with_suffix("").parts
        for imported in imports_of(path):
            assert {own[0], imported[0]} != {"fitting", "control"}, path
            folder, depth = (own[0], 1) if own[0] == imported[0] else ("", 0)
            if order := LAYERS.get(folder):
                assert order.index(imported[depth]) <= order.index(own[depth]), (path, imported)
                checked += 1
    assert checked > 100


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    exec(compile("\n".join(blocks), str(page), "exec"), {"__name__": "docs"})
