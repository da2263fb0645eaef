"""Known faults are put into the bounds on a target policy's value, and must be caught."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pacrl_torch.certificates import certifier, sample
from pacrl_torch.certificates.declarations import Declarations
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.estimators import default, finite_bound, weighted_bound
from pacrl_torch.evaluation.off_policy import Judged
from studies.audit.coverage import measure_coverage
from studies.audit.policy_values import policy_value_cases

CASES = policy_value_cases()


def wrap(patch, module, name, change):
    honest = getattr(module, name)
    patch.setattr(module, name, lambda *given: change(honest, *given))


def trust_the_mean_score(patch):
    wrap(patch, weighted_bound, "lower_mean", lambda f, c, floors, _, low: f(c, floors, 1, low))


def normalise_the_weights(patch):
    def change(honest, *given):
        found = honest(*given)
        return found._replace(weights=found.weights / found.weights.mean())

    wrap(patch, weighted_bound, "ratios_of", change)


def leave_the_control_without_a_floor(patch):
    wrap(patch, weighted_bound, "controlled", lambda honest, *given: honest(*given[:-1], 1e9))


def end_episodes_at_truncations(patch):
    patch.setattr(Declarations, "tail", lambda *_: (0.0, 0.0))


def count_a_clusters_episodes_as_units(patch):
    def flat(data):
        data = data[:]
        data.cluster_ids = None
        return replace(find_episodes(data), units=torch.arange(len(data)))

    patch.setattr(sample, "find_episodes", flat)
    patch.setattr(certifier, "objection", lambda *_: None)
    patch.setattr(default, "uncovered_share", lambda *_: 0.0)


def give_unlogged_actions_the_best_case(patch):
    wrap(patch, finite_bound, "weighted_value", lambda f, *given: f(*given[:3], *given[:2:-1]))


def forget_the_margin(patch):
    wrap(patch, finite_bound, "balanced", lambda honest, *given: (honest(*given)[0], 0.0))


def trust_each_pairs_mean(patch):
    def change(honest, cells, *rest):
        many = cells._replace(rows=cells.rows * 1e4, scatter=np.zeros_like(cells.scatter))
        return honest(many, *rest)

    wrap(patch, finite_bound, "robust_values", change)


def take_any_observation_for_a_state(patch):
    patch.setattr(Judged, "_obstacle", None)


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (trust_the_mean_score, "weighted_chosen"),
        (normalise_the_weights, "weighted_rare"),
        (leave_the_control_without_a_floor, "weighted_rare"),
        (end_episodes_at_truncations, "weighted_cut"),
        (count_a_clusters_episodes_as_units, "weighted_clusters"),
        (give_unlogged_actions_the_best_case, "finite_rare"),
        (forget_the_margin, "finite_coin"),
        (trust_each_pairs_mean, "finite_coin"),
        (take_any_observation_for_a_state, "weighted_hidden"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, fault, name):
    fault(monkeypatch)
    found = measure_coverage(CASES[name], range(8))
    assert found.broken or found.oversensitive  # bounds that cross are withheld
