"""Our named estimators against SCOPE-RL's, on the same logs, action values and marginal weights."""

from collections.abc import Iterator, Sequence

import numpy as np

import pacrl_torch as pacrl
from pacrl_torch.certificates.declarations import Declarations
from pacrl_torch.certificates.sample import Sample
from pacrl_torch.estimators.default import estimate_all
from pacrl_torch.estimators.model import Model
from pacrl_torch.evaluation.folds import folds
from pacrl_torch.evaluation.ingredients import Ingredients
from pacrl_torch.experiments.tables import markdown_table

from .bridge import Peers, whole_logs
from .tasks import Task
from .trial import Trial

# Our name, theirs, and whether each fold's action values come from the other fold.
PAIRS = (
    ("direct", "DirectMethod", False),
    ("marginalised", "StateActionMarginalDR", False),
    ("importance_sampling", "PerDecisionImportanceSampling", True),
    ("weighted_importance_sampling", "SelfNormalizedPDIS", True),
    ("doubly_robust", "DoublyRobust", True),
    ("weighted_doubly_robust", "SelfNormalizedDR", True),
)


def agreement(tasks: Sequence[Task], peers: Peers) -> Iterator[str]:
    """The largest differences on the smaller samples, over both targets.

    A task counts if its actions are discrete and its episodes terminate, since SCOPE-RL reads a
    truncation as an end.
    """
    columns = {}
    for task in tasks:
        trials = [Trial(task, task.logs(task.sizes[0], 0), target) for target in task.targets]
        if trials[0].discrete and not (task.horizon or trials[0].data.truncations.any()):
            columns[task.name] = np.max([differences(trial, peers) for trial in trials], axis=0)
    yield "## The largest differences from SCOPE-RL"
    rows = [[*pair[:2], *(each[k] for each in columns.values())] for k, pair in enumerate(PAIRS)]
    yield markdown_table(["ours", "SCOPE-RL's", *columns], rows)


def differences(trial: Trial, peers: Peers) -> list[float]:
    """The absolute difference for each of `PAIRS`."""
    task, count = trial.task, trial.output.shape[1]
    sample = Sample.of(trial.data, Declarations.check(**task.declarations, off_policy=True), None)
    halves = folds(sample, seed=0)
    policy = Ingredients(sample, None, None, task.targets[trial.target]).target
    (ours,), theirs = estimate_all(sample, halves, [policy], None, 0), {}
    others = [Model.fit(half, policy, None) for half in reversed(halves)]
    for crossed, models in ((False, [ours.model] * 2), (True, others)):
        parts = [(m, e) for m, half in zip(models, halves, strict=True) for e in half.batches()]
        ordered = Trial(
            task, pacrl.Transitions.concatenate([e.data for _, e in parts]), trial.target
        )
        shares = np.concatenate([model.read(episodes).weights[:, 0] for model, episodes in parts])
        weights = shares * task.sizes[0] / task.gamma ** ordered.places[1]
        q_values = np.concatenate([model.action_values(e, count) for model, e in parts])
        # SCOPE-RL refuses negative marginal weights, but its estimates are affine in them.
        above, below, none = (
            peers.run("given_values", whole_logs(ordered) | {"q_values": q_values, "marginal": w})
            for w in (weights.clip(min=0), (-weights).clip(min=0), np.zeros(len(weights)))
        )
        theirs[crossed] = {name: above[name] - below[name] + none[name] for name in none}
    return [abs(ours.named(name)[0].value - theirs[cross][peer]) for name, peer, cross in PAIRS]
