"""The checks as a user meets them: through evaluate, certify, PACBayesLoss, files and streams."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.certificates import certifier
from pacrl_torch.data.splits import blocks, fold_of
from pacrl_torch.domains.worlds import ring
from pacrl_torch.evaluation.stages import Stages

COINS = {"gamma": 1, "return_range": (0, 1)}
TASK = {"gamma": 0.8, "reward_range": (0, 1)}
FEATURES = pacrl.OneHot(300)


def coins(seed):
    """One flip from each of 300 states, so that every value is 1/2 and a fit learns only noise."""
    states, flips = np.arange(300), np.random.default_rng(seed).integers(2, size=300)
    return pacrl.Transitions(
        observations=states, next_observations=states, rewards=flips, terminations=[True] * 300
    )


def withheld(result, words):
    certificate = result.certificate
    stated = (certificate.value_error, certificate.policy_value, certificate.bellman_residual)
    return stated == (None, None, None) and words in certificate.reason


@pytest.fixture(scope="module")
def fitted():
    return pacrl.evaluate(coins(0), FEATURES, gamma=1)


def test_a_result_cannot_be_certified_on_its_own_data(fitted, tmp_path):
    fitted.save(tmp_path / "result")
    pacrl.save(fitted.as_prior(std=0.01), tmp_path / "prior")
    data, loaded = coins(0), pacrl.load_result(tmp_path / "result")
    for function in (fitted.value, loaded.value, lambda states: 0.9 * fitted.value(states)):
        assert withheld(pacrl.certify(function, data, **COINS), "same data")
        assert pacrl.certify(function, coins(1), **COINS).certificate.value_error is not None
    assert withheld(pacrl.evaluate(data[:150], prior=fitted.as_prior(), **COINS), "same data")
    wrapped = pacrl.evaluate(data, lambda states: fitted.value(states), finite_horizon=1, **COINS)
    assert withheld(wrapped, "same data")
    for prior in (
        fitted.as_prior(),
        *(pacrl.load_prior(tmp_path / f) for f in ("result", "prior")),
    ):
        with pytest.raises(ValueError, match="same data"):
            pacrl.PACBayesLoss(data, FEATURES, prior, **COINS)


def test_fingerprints_accumulate_through_a_chain_of_priors(fitted):
    second = pacrl.evaluate(coins(1), prior=[fitted.as_prior(), fitted.as_prior()], **COINS)
    assert second.certificate.value_error is not None
    loss = pacrl.PACBayesLoss(coins(2), FEATURES, second.as_prior(), **COINS)
    third = loss.certify(loss.posterior())
    assert len(third.as_prior().fingerprints) == 3
    found = [withheld(pacrl.certify(third.value, coins(k), **COINS), "same data") for k in range(4)]
    assert found == [True, True, True, False]


def test_what_a_loss_trained_cannot_be_certified_on_the_same_data():
    data, prior = coins(0), pacrl.GaussianPrior([0.5, 0.5], std=0.1)
    network, posterior = torch.nn.Embedding(300, 2), pacrl.GaussianPosterior(prior)
    pacrl.PlugInLoss(data, network, prior, **COINS)(posterior).backward()
    network.requires_grad_(False)
    clean = torch.nn.Embedding(300, 2).requires_grad_(False)
    tainted = [(network, prior, None), (clean, posterior, None), (clean, prior, data)]
    for features, belief, pilot in tainted:
        with pytest.raises(ValueError, match="same data"):
            pacrl.PACBayesLoss(data, features, belief, pilot=pilot, **COINS)
    loss = pacrl.PACBayesLoss(coins(1), network, posterior, pilot=data, **COINS)
    assert loss.certify(loss.posterior()).certificate.value_error > 0


def test_features_that_were_thawed_trained_and_frozen_again_are_refused():
    data, prior = coins(0), pacrl.GaussianPrior([1.0], std=0.1)
    table = torch.nn.Embedding.from_pretrained(torch.full((300, 1), 0.5))
    losses = [
        pacrl.PACBayesLoss(data, each, prior, **COINS) for each in (table, lambda x: table(x))
    ]
    assert all(loss.certify(prior).certificate.value_error > 0.25 for loss in losses)
    table.requires_grad_(True)
    (table(data.observations)[:, 0] - data.rewards).square().sum().backward()
    torch.optim.SGD(table.parameters(), lr=0.5).step()
    table.requires_grad_(False).zero_grad()
    for loss in losses:
        with pytest.raises(ValueError, match="changed since this loss was built"):
            loss.certify(prior)


def visits(path, names, seed):
    """A file of one-step episodes, in which a state's letter fixes its value."""
    rows = np.random.default_rng(seed).choice(list(names), 400)
    lines = [f"{name},{'abcde'.index(name) / 4},{name},1" for name in rows]
    path.write_text("\n".join(["state,reward,next_state,terminated", *lines]))
    return pacrl.load(path)


@pytest.mark.parametrize(("features", "steps"), [(None, None), (pacrl.OneHot(4), 2)])
def test_a_prior_follows_the_names_of_its_states(features, steps, tmp_path):
    options = {**COINS, "finite_horizon": steps}
    result = pacrl.evaluate(visits(tmp_path / "all.csv", "abcd", 0), features, **options)
    for seed, names in enumerate(["bcd", "bd"], 1):
        result.save(tmp_path / "result")
        data, prior = (
            visits(tmp_path / "some.csv", names, seed),
            pacrl.load_prior(tmp_path / "result"),
        )
        truth = pytest.approx(["abcd".index(name) / 4 for name in names], abs=0.02)
        loss = pacrl.PACBayesLoss(data, prior.features, prior, **options)
        believed = loss.certify(pacrl.GaussianPrior(prior.mean, std=1e-4))
        assert believed.value(list(names)).tolist() == truth
        result = pacrl.evaluate(data, prior=prior, **options)
        assert result.value(list(names)).tolist() == truth


def test_a_name_that_a_prior_lacks_is_unseen_or_refused(tmp_path):
    old, new = visits(tmp_path / "old.csv", "bcd", 0), visits(tmp_path / "new.csv", "acd", 1)
    automatic = pacrl.evaluate(new, prior=pacrl.evaluate(old, **COINS).as_prior(), **COINS)
    assert automatic.value(["a", "d"]).tolist() == pytest.approx([0, 0.75], abs=0.02)
    with pytest.raises(ValueError, match=r"no weight for 'a'.*text="):
        pacrl.evaluate(new, prior=pacrl.evaluate(old, pacrl.OneHot(3), **COINS).as_prior(), **COINS)


def test_a_fold_is_fitted_alike_whatever_names_the_other_holds(monkeypatch, tmp_path):
    fits, fit = [], Stages.fit
    monkeypatch.setattr(Stages, "fit", lambda *given: fits.append(fit(*given)) or fits[-1])
    random, values = np.random.default_rng(0), []
    names, levels = random.choice(list("acx"), 200), random.random(200)
    states = [[name, level] for name in "acx" for level in (0.1, 0.5, 0.9)]
    rows = {"episode": range(200), "reward": (levels + (names == "c")) / 2, "terminated": True}
    for name in "ab":
        names[int(fold_of(blocks(torch.arange(200), 0)).argmax())] = name
        data = pacrl.load(pd.DataFrame({"obs_0": names, "obs_1": levels, **rows}))
        fits.clear()
        result = pacrl.evaluate(data, **COINS)
        values.append(fits[0].function(data.vocabulary.encode(states)))
    assert torch.equal(*values)
    result.save(tmp_path / "result")
    assert torch.equal(pacrl.load_result(tmp_path / "result").value(states), result.value(states))


@pytest.mark.parametrize("read", [pacrl.load, pacrl.stream])
def test_a_prior_for_other_action_names_is_refused(read, tmp_path):
    def logs(names, seed, **options):
        actions = np.random.default_rng(seed).choice(names, 100)
        rows = {"episode": range(100), "state": 0, "action": actions, "terminated": True}
        pd.DataFrame(rows).assign(reward=1.0 * (actions == "go")).to_parquet(tmp_path / "a.pq")
        return read(tmp_path / "a.pq", **options)

    def fitted(data, prior=None):
        return pacrl.evaluate(data, prior=prior, policy=lambda s: torch.ones(len(s)), **COINS)

    fitted(logs(["go", "stop"], 0)).save(tmp_path / "result")
    prior = pacrl.load_prior(tmp_path / "result")
    with pytest.raises(ValueError, match=r"different actions.*text="):
        fitted(logs(["back", "go"], 1), prior)
    text = {"action": ["stop", "go", "back"]}
    prior = fitted(logs(["go", "stop"], 0, text=text)).as_prior()
    result = fitted(logs(["stop", "go"], 1, text=text), prior)
    assert result.action_value([0])[0].tolist() == pytest.approx([0, 1], abs=0.1)


def test_a_wider_prior_keeps_the_names_and_the_fingerprints(tmp_path):
    data = visits(tmp_path / "all.csv", "abcd", 0)
    prior = pacrl.evaluate(data, **COINS).as_prior(std=1)
    assert prior.vocabulary == data.vocabulary
    assert withheld(pacrl.evaluate(data, prior=prior, **COINS), "same data")


def test_bounds_that_cross_are_a_refutation(monkeypatch):
    """Every reward is 1 after a start that pays 0, so first states are not stationary."""
    monkeypatch.setattr(certifier, "objection", lambda *_: None)
    data = pacrl.FiniteMDP([[0, 1], [0, 1]], [0, 1], gamma=0.8, first=[1, 0]).sample(500, 8, seed=0)
    options = {"stationary": True, "horizon": 1, **TASK}
    assert withheld(pacrl.certify(lambda states: 0.0 * states, data, **options), "cross")


def middle(states):
    return torch.full((len(states),), 2.5)


def test_a_maze_log_with_timeouts_is_one_run(tmp_path):
    """Like D4RL's Maze2D: no ids, no next observations, and timeouts that reset nothing."""
    angle = np.random.default_rng(0).normal(0, 0.1, 20_000).cumsum()
    columns = {"observations": np.c_[np.sin(angle), np.cos(angle)], "rewards": np.sin(angle) > 0}
    flags = {"terminals": np.zeros(20_000, bool), "timeouts": np.arange(20_000) % 200 == 199}
    np.savez(tmp_path / "maze.npz", **columns, **flags)
    data = pacrl.load(tmp_path / "maze.npz")
    assert withheld(pacrl.certify(middle, data, **TASK), "cluster_ids")
    assert withheld(pacrl.certify(middle, data, mixing_time=2, **TASK), "refutes mixing_time=2")
    low, high = pacrl.certify(middle, data, mixing_time=200, **TASK).certificate.policy_value
    assert low <= 2.5 <= high


def test_a_mixing_time_is_its_square_as_a_forgetting_time():
    run = pacrl.FiniteMDP([[0.6, 0.4], [0.4, 0.6]], [0, 1], gamma=0.8).sample(1, 3000, seed=0)
    steps, tau = (
        pacrl.certify(middle, run, **TASK, **declared).certificate
        for declared in ({"mixing_time": 3}, {"forgetting_time": 9})
    )
    assert steps.policy_value == tau.policy_value
    assert any("mixing time at most 3" in line for line in steps.assumptions)
    with pytest.raises(ValueError, match="only one"):
        pacrl.certify(middle, run, mixing_time=3, forgetting_time=9, **TASK)
    with pytest.raises(ValueError, match="mixing_time"):
        pacrl.certify(middle, run, mixing_time=0, **TASK)


def test_streams_are_checked_like_data_in_memory(tmp_path):
    def streamed(data, copies=1):
        names = ("observations", "rewards", "next_observations", "truncations", "episode_ids")
        table = {name: np.tile(getattr(data, name).numpy().ravel(), copies) for name in names}
        table["episode_ids"] += np.arange(copies).repeat(len(data)) * len(data)
        pq.write_table(pa.table(table), tmp_path / "logs.parquet")
        return pacrl.stream(tmp_path / "logs.parquet", batch_rows=400)

    data, reset = (ring(6, gamma=0.8, first=f).sample(300, 3, seed=0) for f in (None, np.eye(6)[0]))
    assert withheld(pacrl.certify(middle, streamed(data, 2), **TASK), "copies")
    assert withheld(pacrl.certify(middle, streamed(reset), stationary=True, **TASK), "stationary")
    fitted = pacrl.evaluate(streamed(data), pacrl.OneHot(6), stationary=True, **TASK)
    assert fitted.certificate.value_error is not None
    assert withheld(pacrl.certify(fitted.value, data[:300], **TASK), "same data")


@pytest.mark.filterwarnings("error")
def test_a_run_too_short_for_one_window_gets_the_bounds_of_the_range():
    run, claims = ring(6, gamma=0.8).sample(1, 5, seed=0), ["value_error", "visited_error"]
    stated = pacrl.certify(middle, run, mixing_time=3, claims=claims, **TASK).certificate
    assert (stated.value_error, stated.visited_error) == pytest.approx((25, 25))
