"""The solvers beside their peers, in float64, each pair reaching the same answer."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
from timing import compiled, duration, race, table

import jaxpolicy as jp

LQR_SIZES = [  # horizon, states, actions, batch
    (20, 2, 1, 1),
    (1000, 4, 1, 1),
    (100, 12, 4, 1),
    (200, 14, 7, 1),
    (100, 24, 6, 1),
    (100, 40, 10, 1),
    (100, 4, 2, 32),
    (100, 12, 4, 32),
    (50, 40, 10, 32),
    (50, 2, 1, 256),
    (50, 14, 7, 256),
]
ILQR_SIZES = [  # horizon, pendulums, batch
    (20, 1, 1),
    (1000, 1, 1),
    (100, 6, 1),
    (50, 20, 1),
    (60, 1, 32),
    (50, 6, 32),
    (40, 2, 256),
]


def random_problem(horizon, n, m, batch=()):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.array(rng.normal(size=(*batch, horizon, *shape)))

    A, B, c = np.eye(n) + 0.1 * normal(n, n) / n**0.5, 0.1 * normal(n, m), 0.1 * normal(n)
    Q, R = np.eye(n) * (1 + normal(1, 1) ** 2), np.eye(m) * (1 + normal(1, 1) ** 2)
    cost = jp.QuadraticCost(Q, R, Q[..., 0, :, :], q=normal(n), r=normal(m))
    return jp.linear_dynamics(A, B, c), cost


def scan_lqr(dynamics, cost):
    """What one would write: a scan with `cho_solve`."""
    n = len(cost.Q_final)

    def step(value, inputs):
        (P, p), (A, B, c, Q, R, q, r) = value, inputs
        PA, slope = P @ A, p + P @ c
        factor, Qux = jax.scipy.linalg.cho_factor(R + B.T @ P @ B), B.T @ PA
        K, k = (-jax.scipy.linalg.cho_solve(factor, right) for right in (Qux, r + B.T @ slope))
        P = Q + A.T @ PA + Qux.T @ K
        return ((P + P.T) / 2, q + A.T @ slope + Qux.T @ k), (K, k)

    inputs = dynamics.K[..., :n], dynamics.K[..., n:], dynamics.k, cost.Q, cost.R, cost.q, cost.r
    return jax.lax.scan(step, (cost.Q_final, jnp.zeros(n)), inputs, reverse=True)[1]


def versus(label, ours, theirs, args, batch, tolerance):
    """One row: both times, their ratio and both compile times, after checking the answers."""
    (ours, our_compile), (theirs, their_compile) = (
        compiled(jax.vmap(solver) if batch > 1 else solver, *args) for solver in (ours, theirs)
    )
    for a, b in zip(*map(jax.tree.leaves, (ours(*args), theirs(*args))), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
    times = race({"ours": lambda: ours(*args), "theirs": lambda: theirs(*args)})
    ratio = times["theirs"] / times["ours"]
    compile_times = f"{our_compile:.1f} s / {their_compile:.1f} s"
    return ratio, [label, *map(duration, times.values()), f"{ratio:.1f}×", compile_times]


def summary(title, header, results):
    ratios, rows = zip(*results, strict=True)
    mean = statistics.geometric_mean(ratios)
    text = f"Geometric mean {mean:.1f}×, least {min(ratios):.1f}×."
    return ratios, f"{text}\n\n{table([header, 'jaxpolicy', title, 'Ratio', 'Compile'], rows)}"


def lqr():
    def ours(dynamics, cost):
        policy, _ = jp.lqr(dynamics, cost)
        return policy.K, policy.k

    results = []
    for *size, batch in LQR_SIZES:
        problem = random_problem(*size, (batch,) * (batch > 1))
        results.append(versus(str((*size, batch))[1:-1], ours, scan_lqr, problem, batch, 1e-8))
    return summary("Scan", "T, n, m, batch", results)


def ilqr_pair(horizon, count):
    """Both solvers on a row of pendulums joined by springs, each with its own motor."""
    from diffilqrax import ilqr as peer
    from diffilqrax import typs

    n, m = 2 * count, count
    goal = jnp.concatenate([jnp.full(count, 2.0), jnp.zeros(count)])

    def step(x, u, t):
        angle, rate = x[:count], x[count:]
        rate += 0.05 * (
            u - 9.81 * jnp.sin(angle) - 0.1 * rate + jnp.sin(jnp.roll(angle, 1) - angle)
        )
        return jnp.concatenate([angle + 0.05 * rate, rate])

    def cost(x, u, t):
        return 0.5 * jnp.sum((x - goal) ** 2) + 0.01 * u @ u

    def final_cost(x):
        return 10 * jnp.sum((x - goal) ** 2)

    system = typs.System(
        lambda t, x, u, _: cost(x, u, t),
        lambda x, _: final_cost(x),
        lambda t, x, u, _: step(x, u, t),
        typs.ModelDims(n=n, m=m, horizon=horizon, dt=0.05),
    )
    guess = jnp.zeros((horizon, m))

    def ours(x0):
        return jp.ilqr(step, cost, final_cost, x0, guess, tolerance=1e-8)[1].cost

    def theirs(x0):
        options = {"max_iter": 200, "convergence_thresh": 1e-8, "alpha_init": 2.0}
        return peer.ilqr_solver(
            system, typs.iLQRParams(x0, None), guess, use_linesearch=True, **options
        )[1]

    return ours, theirs


def ilqr():
    results = []
    for horizon, count, batch in ILQR_SIZES:
        x0 = jnp.array(0.1 * np.random.default_rng(0).normal(size=(batch, 2 * count))).squeeze()
        label = f"{horizon}, {2 * count}, {count}, {batch}"
        results.append(versus(label, *ilqr_pair(horizon, count), (x0,), batch, 1e-6))
    return summary("diffilqrax", "T, n, m, batch", results)


def unicycle():
    import crocoddyl

    x0, model = np.array([-1.0, -1.0, 1.0]), crocoddyl.ActionModelUnicycle()
    problem = crocoddyl.ShootingProblem(x0, [model] * 100, model)
    problem.nthreads = 1
    solver = crocoddyl.SolverDDP(problem)

    def step(x, u, t):
        return x + 0.1 * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[1]])

    def solve(x0):
        costs = lambda x, u, t: 50 * x @ x + 0.5 * u @ u, lambda x: 50 * x @ x
        return jp.ilqr(step, *costs, x0, jnp.zeros((100, 2)))

    ours, seconds = compiled(solve, start := jnp.array(x0))
    times = race({"ours": lambda: ours(start), "theirs": solver.solve})
    np.testing.assert_allclose(ours(start)[1].cost, solver.cost, rtol=1e-10)
    ratio = times["theirs"] / times["ours"]
    row = ["100, 3, 2", *map(duration, times.values()), f"{ratio:.1f}×", f"{seconds:.1f} s"]
    return summary("Crocoddyl", "T, n, m", [(ratio, row)])


def numpy_kl_step(previous, dynamics, cost, start, budget):
    """The same mathematics as a NumPy loop, with bisection on log η to the same 97%."""
    horizon, m, n = previous.K.shape
    precisions, low, high = np.linalg.inv(previous.cov), 1e-8, 1e16
    while True:
        eta, P, p, steps = np.sqrt(low * high), cost.Q_final, np.zeros(n), []
        for t in reversed(range(horizon)):
            A, B, W, G = (
                dynamics.K[t, :, :n],
                dynamics.K[t, :, n:],
                eta * precisions[t],
                previous.K[t],
            )
            slope, pull = p + P @ dynamics.k[t], W @ previous.k[t]
            inverse, Qux = np.linalg.inv(cost.R[t] + W + B.T @ P @ B), B.T @ P @ A - W @ G
            K, k = -inverse @ Qux, -inverse @ (cost.r[t] - pull + B.T @ slope)
            P = cost.Q[t] + G.T @ W @ G + A.T @ P @ A + Qux.T @ K
            P, p = (P + P.T) / 2, cost.q[t] + G.T @ pull + A.T @ slope + Qux.T @ k
            steps.append((K, k, eta * inverse))
        mean, spread, kl = start.mean, start.cov, 0.0
        for t, (K, k, cov) in enumerate(reversed(steps)):
            change, ratio = K - previous.K[t], precisions[t] @ cov
            shift = change @ mean + k - previous.k[t]
            kl += 0.5 * (np.trace(ratio) - m - np.linalg.slogdet(ratio)[1])
            kl += 0.5 * (
                shift @ precisions[t] @ shift + np.sum(precisions[t] @ change * (change @ spread))
            )
            A, B = dynamics.K[t, :, :n], dynamics.K[t, :, n:]
            closed = A + B @ K
            mean = closed @ mean + B @ k + dynamics.k[t]
            spread = closed @ spread @ closed.T + B @ cov @ B.T + dynamics.cov[t]
        if 0.97 * budget <= kl <= budget:
            return eta
        low, high = (eta, high) if kl > budget else (low, eta)


def kl_step():
    results = []
    for horizon, n, m in [(20, 2, 1), (100, 4, 2), (100, 14, 7), (100, 40, 10)]:
        previous = jp.lqr(*random_problem(horizon, n, m), temperature=1.0)[0]
        dynamics, cost = random_problem(horizon, n, m)
        cost = jp.QuadraticCost(cost.Q, cost.R, cost.Q_final, q=-cost.q, r=-cost.r)
        args = previous, dynamics, cost, jp.Gaussian(jnp.zeros(n), jnp.eye(n)), 0.5 * horizon
        on_host = jax.tree.map(np.asarray, args)
        ours, seconds = compiled(jp.kl_step, *args)
        info = ours(*args)[1]
        np.testing.assert_allclose(info.eta, numpy_kl_step(*on_host), rtol=0.1)
        times = race(
            {"ours": lambda f=ours, a=args: f(*a), "theirs": lambda a=on_host: numpy_kl_step(*a)}
        )
        ratio, label = (
            times["theirs"] / times["ours"],
            f"{horizon}, {n}, {m} ({info.iterations} passes)",
        )
        results.append(
            (ratio, [label, *map(duration, times.values()), f"{ratio:.0f}×", f"{seconds:.1f} s"])
        )
    return summary("NumPy", "T, n, m", results)
