"""The action values of a policy with continuous actions, as a regression on simulated returns.

Solving Bellman equations on the features instead can diverge, where the policy is not the logger.
"""

import numpy as np
import torch

from ...certificates.sample import Sample
from ...features.automatic import choose_features
from ...models.policy import ContinuousPolicy, joined
from ...models.value import DrawnValue
from ..equations import host
from .logged import as_observations, time_limit
from .regression import RIDGES
from .rollouts import MOST_STEPS, Run, lengths
from .simulator import MEMBERS, Simulator

FEWEST, MOST = 1024, 4096  # rollouts
KNOTS = 6  # steps of a finite horizon that are fitted; the others lie between them


def fit_values(
    simulator: Simulator, sample: Sample, policy: ContinuousPolicy, seed: int
) -> DrawnValue:
    """Rollouts begin in logged states: half with the logged action, and half with the policy's."""
    random, horizon = np.random.default_rng(seed % 2**32), time_limit(sample)
    steps, usual = lengths(sample, horizon)
    count = min(max(MOST_STEPS // usual, FEWEST), MOST) // MEMBERS * MEMBERS
    rows = simulator.logged.take(random.integers(len(simulator.logged.steps), size=count))
    states, actions = as_observations(sample, rows.observations, 0), rows.actions.copy()
    actions[::2] = host(policy.draws(states)[0, ::2])
    # Under a declared horizon, values depend on the number of steps that are left.
    left = np.arange(steps, 0, -1) if sample.clock else np.array([steps])
    knots, returns = np.unique(np.geomspace(left[-1], steps, KNOTS).round().astype(int)), []
    for knot in knots.tolist():
        run = Run(simulator, sample, [policy], rows.observations, actions)
        run.finish(knot, horizon and knot, random)
        returns.append(run.returns)
    points = joined(sample.untimed(states).cpu(), torch.from_numpy(actions))
    features = choose_features(points)
    weights = _ridge(host(features(points)), np.stack(returns, 1))
    table = torch.tensor(np.array([np.interp(left, knots, each) for each in weights]))
    device, limits = sample.device, sample.declared.limits
    return DrawnValue(features.to(device), table.to(device), policy, limits)


def _ridge(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(d + 1, k) weights, and last a constant. Generalised cross-validation sets the penalty."""
    centre, level = design.mean(0), targets.mean(0)
    rows, sizes, axes = np.linalg.svd(design - centre, full_matrices=False)
    along, kept = rows.T @ (targets - level), sizes**2 / (sizes**2 + RIDGES[:, None])
    errors = np.square(targets - level).sum() - (kept * (2 - kept)) @ np.square(along).sum(1)
    ridge = RIDGES[np.argmin(errors / (len(design) - kept.sum(1)) ** 2)]
    weights = axes.T * (sizes / (sizes**2 + ridge)) @ along
    return np.vstack([weights, level - centre @ weights])
