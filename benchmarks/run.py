"""Measure everything, or the sections named, and write the figures into docs/performance.md."""

import argparse
import json
import re
import statistics
import sys
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "examples"))  # for the tasks

PAGE, RATIOS = ROOT / "docs/performance.md", ROOT / "benchmarks/ratios.json"
SECTIONS = {  # the module that measures it, and what the chart calls its peer
    "fit_affine": ("fits", "fastest usual fit"),
    "few_samples": ("fits", "lstsq"),
    "fit_with_prior": ("fits", "update by Cholesky"),
    "lqr": ("control", "scan with cho_solve"),
    "ilqr": ("control", "diffilqrax"),
    "unicycle": ("control", "ilqr beside Crocoddyl"),
    "constraints": ("constraints", "ilqr beside Fatrop"),
    "kl_step": ("control", "NumPy with bisection"),
    "kalman": ("estimation", "dynamax"),
    "fit_dynamics": ("rollouts", "GPS route"),
    "fit_policy": ("rollouts", None),
    "robot_log": ("rollouts", None),
    "sensor_noise": ("logs", None),
    "uncertainty": ("calibration", None),
    "robot_dynamics": ("logs", None),
    "scaling": ("rollouts", None),
    "fit_mixture": ("rollouts", "scikit-learn"),
    "sample_lqg": ("learning", None),
    "noisy_cartpole": ("learning", None),
    "gymnasium": ("learning", None),
    "surface": ("surface", None),
}


def measured(name):
    """A section's ratios and text. Warnings are errors: a peer may be ignoring a setting."""
    import jax

    module = SECTIONS[name][0]
    jax.config.update("jax_enable_x64", module == "control")
    with warnings.catch_warnings(action="error"):
        return getattr(__import__(module), name)()


def record(name):
    import jax

    print(f"\n{name}", flush=True)
    start = time.perf_counter()
    try:
        ratios, text = measured(name)
    except FileNotFoundError as error:
        print(f"{name}: skipped, for want of {error.filename}")
        return
    print(f"\n{text}\n\n{name} took {time.perf_counter() - start:.0f} s", flush=True)
    marked = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
    PAGE.write_text(
        re.sub(marked, lambda m: f"{m[1]}{text}\n\n{m[2]}", PAGE.read_text(), flags=re.S)
    )
    if ratios:
        known = json.loads(RATIOS.read_text()) | {name: [round(ratio, 2) for ratio in ratios]}
        RATIOS.write_text(json.dumps(known) + "\n")
    jax.clear_caches()


def chart():
    import matplotlib.pyplot as plt

    known = json.loads(RATIOS.read_text())
    names = [name for name in SECTIONS if name in known]
    figure, axis = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for row, name in enumerate(names):
        axis.plot(known[name], [row] * len(known[name]), "o", color="C0", alpha=0.35)
        axis.plot(statistics.geometric_mean(known[name]), row, "k|", markersize=16)
    axis.axvline(1, color="grey")
    axis.set(xscale="log", xlabel="times faster than the peer (dots: cases; bar: geometric mean)")
    axis.set_xticks(
        [0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"]
    )
    axis.set_yticks(range(len(names)), [f"{name}: {SECTIONS[name][1]}" for name in names])
    axis.invert_yaxis()
    figure.savefig(ROOT / "docs/images/speed.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    for section in parser.parse_args().sections or SECTIONS:
        record(section)
    chart()
