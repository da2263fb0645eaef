"""`evaluate` is the two descents, and a user who writes them out gets the same."""

from functools import partial

import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.domains import worlds
from pacrl_torch.evaluation import stages

RING = worlds.ring(12)
PRIOR = pacrl.GaussianPrior(RING.replace(rewards=RING.rewards * 0.9).values, std=0.1)
TASK = {"gamma": 0.9, "reward_range": (0, 1), "stationary": True}


def run(data=None, prior=PRIOR, **options):
    steps = []
    data = data or RING.sample(600, 5, seed=0)
    result = pacrl.evaluate(
        data, RING.features(), prior=prior, on_step=steps.append, **TASK, **options
    )
    return result, steps


def test_the_stages_by_hand_give_each_folds_function_and_certificate():
    data = RING.sample(6000, 5, seed=0)
    result, steps = run(data)
    halves, bounds = pacrl.split(data), []
    for fold, (train, held_out) in enumerate([halves, halves[::-1]]):
        fit = pacrl.PlugInLoss(train, RING.features(), PRIOR, **TASK)
        pacrl.descend(fit, first := fit.posterior())
        bound = pacrl.PACBayesLoss(held_out, RING.features(), first, pilot=train, **TASK)
        pacrl.descend(bound, second := bound.posterior())
        own = bound.certify(second)
        torch.testing.assert_close(
            own.value(RING.states), result.function.members[fold](RING.states)
        )
        last = [step for step in steps if step["fold"] == fold and "bound/empirical" in step][-1]
        assert own.certificate.value_error == pytest.approx(last["bound/total"])
        bounds.append(own.certificate.value_error)
    assert min(bounds) <= result.certificate.value_error <= max(bounds)


def test_every_step_has_a_proved_bound_and_the_kl_depends_on_the_prior():
    absurd = pacrl.GaussianPrior(RING.values[::-1] * 3, std=0.1)
    (_, good), (result, bad) = run(), run(prior=absurd)
    assert all({"bound/total", "bound/kl"} <= step.keys() for step in good + bad)
    assert bad[1]["bound/kl"] > 3 * good[1]["bound/kl"]
    first = [s["bound/total"] for s in bad if s["fold"] == 0 and "objective/total" in s]
    assert first[0] > 1.02 * first[-1]
    assert bad[-1]["bound/total"] == result.certificate.value_error


def test_watching_the_held_out_bound_steers_nothing():
    quiet = pacrl.evaluate(RING.sample(600, 5, seed=0), RING.features(), prior=PRIOR, **TASK)
    assert quiet.certificate.value_error == pytest.approx(
        run()[0].certificate.value_error, rel=1e-9
    )


def test_the_posterior_and_the_optimiser_take_effect(monkeypatch):
    seen, honest = [], stages.descend
    monkeypatch.setattr(
        stages, "descend", lambda *given, **how: seen.append(given) or honest(*given, **how)
    )
    usual = run()[0]
    assert [type(loss).__name__ for loss, _ in seen[:4]] == ["PlugInLoss", "PACBayesLoss"] * 2
    seen.clear()
    full = run(posterior="full")[0]
    assert all(posterior.scale().ndim == 2 for _, posterior in seen)
    assert full.certificate.value_error == pytest.approx(usual.certificate.value_error, rel=0.03)
    stuck = run(optimizer=partial(torch.optim.SGD, lr=0.0), steps=2)[0]
    assert stuck.lam == 0.5 < usual.lam
    moved = run(optimizer=partial(torch.optim.Adam, lr=0.2), steps=40)[0]
    assert moved.lam == pytest.approx(usual.lam, abs=0.1)


def test_features_without_a_constant_get_an_intercept_by_hand_too(tmp_path):
    def waves(states):
        return torch.cat([f(states * torch.pi / 6) for f in (torch.sin, torch.cos)], 1)

    data = RING.sample(1000, 5, seed=0)
    train, held_out = pacrl.split(data)
    fit = pacrl.PlugInLoss(train, waves, **TASK)
    pacrl.descend(fit, first := fit.posterior())
    bound = pacrl.PACBayesLoss(held_out, waves, first, pilot=train, **TASK)
    result = pacrl.evaluate(data, waves, **TASK)
    result.save(tmp_path / "result")
    loaded = pacrl.load_result(tmp_path / "result", waves)
    for each in (bound.certify(bound.posterior()), loaded):
        assert RING.truth().error(each.value(RING.states)) < 0.02
    assert result.as_prior().size == 2
