"""A quick seeded audit, and proof that it can fail: known faults are put in, and must be caught."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.bounds.betting import place_bet, powers
from pacrl_torch.certificates import (
    certifier,
    gains,
    held_out,
    sample,
    targets,
    unit_losses,
    visited,
)
from pacrl_torch.certificates.declarations import Declarations
from pacrl_torch.data.episodes import Episodes, find_episodes
from pacrl_torch.domains.worlds import ring
from pacrl_torch.evaluation.ingredients import Ingredients
from pacrl_torch.evaluation.stages import Stages
from pacrl_torch.models.prior import GaussianPrior
from studies.audit import command, worlds
from studies.audit.cases import all_cases
from studies.audit.coverage import Coverage, measure_coverage
from studies.audit.trial import certified

CASES = all_cases()


@pytest.mark.parametrize("name", CASES)
def test_certificates_cover_the_truth(name):
    case = CASES[name]
    found = measure_coverage(case, range(6 if case.method == "certify" else 3))
    assert not found.broken
    assert found.issued == (0 if case.flaw else found.trials)
    if case.flaw and case.method != "PACBayesLoss":
        assert case.flaw in certified(case, 0).certificate.reason


def rewrite_episodes(patch, change):
    patch.setattr(sample, "find_episodes", lambda data: change(find_episodes(data)))


def rewrite_discounts(patch, change):
    honest = Episodes.returns

    def returns(episodes, gamma, horizon=None):
        lengths = episodes.lengths.clamp(max=horizon or 2**62)
        return honest(episodes, gamma, horizon)[0], change(gamma ** lengths.double())

    patch.setattr(Episodes, "returns", returns)


def count_chunks_as_units(patch):
    rewrite_episodes(patch, lambda episodes: replace(episodes, unknown=None))


def split_inside_a_group(patch):
    rewrite_episodes(
        patch, lambda episodes: replace(episodes, units=torch.arange(len(episodes.units)))
    )


def drop_short_episodes(patch):
    rewrite_episodes(patch, lambda episodes: episodes.select(episodes.lengths > 1))


def assume_stationarity(patch):
    honest = Declarations.check
    patch.setattr(Declarations, "check", lambda **given: honest(**given | {"stationary": True}))


def use_each_episodes_own_horizon(patch):
    def squares(found, credits):
        cut = found.cut
        gaps = (
            cut.returns + cut.discounts * found.last.mean - found.first.mean
        ) / found.limits.width
        return powers((gaps / (1 - cut.discounts.mean())).square().expand(len(credits), -1))

    patch.setattr(unit_losses.Residuals, "squares", squares)


def multiply_worst_case_residuals(patch):
    def loss(residuals, partners):
        farther = residuals.gather(0, residuals.abs().argmax(0)[None])[0]
        return farther * farther[partners]

    patch.setattr(unit_losses, "product_loss", loss)


def weigh_steps_by_episode_length(patch):
    def sums(part, claim, outcome, cap):
        (episodes,) = part.units()
        losses = visited.step_losses(episodes, claim, outcome)
        means = losses.new_zeros(len(episodes)).index_add(0, episodes.owner, losses)
        found = powers(means / episodes.lengths).sum(0)
        return torch.cat([found, found[:1]])

    patch.setattr(visited, "_step_sums", sums)


def bootstrap_through_terminations(patch):
    rewrite_discounts(patch, lambda decay: decay)


def stop_at_truncations(patch):
    rewrite_discounts(patch, lambda decay: 0 * decay)


def back_up_the_logging_policy(patch):
    logging = torch.from_numpy(worlds.risky_actions().policy[0])
    patch.setattr(visited, "state_values", lambda function, _, states: function(states) @ logging)


def forget_the_contraction(patch):
    def bet(sums, prior, nats, leverages):
        return place_bet(sums, prior, nats, [1.0] * len(leverages))

    patch.setattr(held_out, "place_bet", bet)


def trust_the_sample_mean(patch):
    patch.setattr(held_out.HeldOut, "confidence", lambda *_: 1e-9)


def forget_the_weights_kl(patch):
    patch.setattr(GaussianPrior, "divergence", lambda self, other: 0 * other.mean.sum())


def pair_neighbours_in_the_log(patch):
    patch.setattr(targets, "hash_ids", lambda units, _: units)


def pair_unequal_first_states(patch):
    def partners(cut):
        return (torch.arange(len(cut)) ^ 1).clamp(max=len(cut) - 1)

    patch.setattr(targets.Targets, "partners", property(partners))


def skip_episodes_without_a_partner(patch):
    honest = unit_losses.product_loss

    def loss(residuals, partners):
        return honest(residuals, partners) * (partners != torch.arange(len(partners)))

    patch.setattr(unit_losses, "product_loss", loss)


def trust_bootstrapped_targets(patch):
    def gain(outcomes, shares, error, value):
        return gains.gain_over_constant(outcomes, shares, 1e-9, value)

    patch.setattr(certifier, "gain_over_constant", gain)


def overlook_terminations(patch):
    patch.setattr(targets.Targets, "continues", property(lambda cut: cut.complete))


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (count_chunks_as_units, "buffer_given"),
        (split_inside_a_group, "paired_rare"),
        (drop_short_episodes, "ragged_given"),
        (assume_stationarity, "late_given"),
        (use_each_episodes_own_horizon, "ragged_given"),
        (multiply_worst_case_residuals, "paired_late"),
        (weigh_steps_by_episode_length, "long_given"),
        (bootstrap_through_terminations, "short_given"),
        (stop_at_truncations, "late_given"),
        (stop_at_truncations, "late_posterior"),
        (back_up_the_logging_policy, "target_given"),
        (forget_the_contraction, "slow_given"),
        (trust_the_sample_mean, "paired_given"),
        (pair_neighbours_in_the_log, "equal_listed"),
        (pair_unequal_first_states, "equal_given"),
        (skip_episodes_without_a_partner, "equal_lonely"),
        (trust_bootstrapped_targets, "gain_windows"),
        (stop_at_truncations, "versus_late"),
        (overlook_terminations, "flow_ending"),
        (forget_the_weights_kl, "memory_posterior"),
    ],
)
def test_the_audit_catches(fault, name, monkeypatch):
    fault(monkeypatch)
    monkeypatch.setattr(certifier, "objection", lambda *_: None)  # the checks would catch some
    assert any(measure_coverage(CASES[name], range(trials)).broken for trials in (3, 30))


def peeks_at_held_out_units(monkeypatch):
    """Whether anything that fold 1 is tested with changes when only fold 1's data does.

    Such a leak costs little on any one world, so it is looked for directly.
    """
    world, seen = ring(12, gamma=0.8), []
    honest = Stages.test
    monkeypatch.setattr(Stages, "test", lambda *given: seen.append(given) or honest(*given))
    data = world.sample(120, 4, seed=0)
    options = {"gamma": 0.8, "reward_range": (0, 1), "stationary": True}

    def wager(observations, rows):
        pacrl.evaluate(
            pacrl.Transitions(
                observations=observations(data.observations),
                next_observations=observations(data.next_observations),
                rewards=data.rewards,
                episode_ids=data.episode_ids,
            )[rows],
            **options,
        )
        _, fit, held, _ = seen[-2]
        return held.horizon, fit.function(world.states / 7).tolist()

    before = wager(lambda states: states / 7, slice(None))
    held = torch.isin(data.episode_ids, pacrl.split(data)[1].episode_ids)
    kept = ~held | (torch.arange(len(data)) % 4 < 2)
    return before != wager(lambda states: states / 7 + 2 * held[:, None], kept)


def choose_features_on_everything(patch):
    honest = Ingredients.for_fold
    patch.setattr(Ingredients, "for_fold", lambda self, _: honest(self, self._sample))


def choose_the_horizon_on_held_out_units(patch):
    honest = held_out.HeldOut.__init__
    patch.setattr(
        held_out.HeldOut, "__init__", lambda self, own, _, **how: honest(self, own, own, **how)
    )


def fit_on_held_out_units(patch):
    honest = Stages.fit
    patch.setattr(
        Stages, "fit", lambda self, _, *rest: honest(self, self.ingredients._sample, *rest)
    )


@pytest.mark.parametrize(
    "fault",
    [
        None,
        choose_features_on_everything,
        choose_the_horizon_on_held_out_units,
        fit_on_held_out_units,
    ],
)
def test_nothing_is_chosen_on_held_out_units(fault, monkeypatch):
    if fault is not None:
        fault(monkeypatch)
    assert peeks_at_held_out_units(monkeypatch) == (fault is not None)


def test_long_run_follows_the_chain():
    states = worlds.long_run(worlds.slow_mixing(0.9), 20_000, 0)
    assert torch.equal(states.observations[1:], states.next_observations[:-1])
    kept = (states.observations == states.next_observations).double().mean().item()
    assert kept == pytest.approx(0.9, abs=0.01)


def test_miss_rates_get_exact_intervals():
    clean, bad = (Coverage(CASES["rare_given"], 0.05, 1000, 1000, k, {}) for k in (0, 80))
    np.testing.assert_allclose(clean.interval, (0, 1 - 0.025**0.001), atol=1e-9)
    assert bad.broken
    assert not replace(bad, misses=60).broken


def test_the_command_prints_a_row_and_fails_on_a_broken_certificate(capsys, monkeypatch):
    arguments = ["coverage", "late_given", "--trials", "5"]
    command.main(arguments)
    assert "| late rewards | certify | 0 | 0 of 5 |" in capsys.readouterr().out
    stop_at_truncations(monkeypatch)
    with pytest.raises(SystemExit, match="significantly above"):
        command.main(arguments)
    with pytest.raises(SystemExit):
        command.main(["coverage", "no_such_case"])
    assert "Choose from rare_given" in capsys.readouterr().err
