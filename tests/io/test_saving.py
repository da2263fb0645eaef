import errno
import json
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch

import pacrl_torch as pacrl
from pacrl_torch.domains import worlds

WORLD = worlds.chain(6)
DATA = WORLD.sample(100, 4, seed=0)
OPTIONS = {"gamma": 0.9, "reward_range": (0, 1)}
FIXTURES = Path(__file__).parent / "fixtures"


def own_features(states):
    return torch.cat([states, torch.ones_like(states)], 1)


def rightward(states):
    return torch.ones(len(states), dtype=torch.long)


def critic(states):
    return states[:, 0] / 4


@pytest.mark.parametrize(
    "options",
    [
        {"features": None},
        {"features": pacrl.TileCoding([0], [5], 2, 3)},
        {"features": pacrl.RadialFeatures.grid([0], [5], 3)},
        {"features": pacrl.FourierFeatures([0], [5])},
        {"features": pacrl.OneHot(6), "policy": rightward},
        {"features": own_features},
    ],
)
def test_a_result_reloads_to_the_same_numbers(options, tmp_path):
    result, path = pacrl.evaluate(DATA, **options, **OPTIONS), tmp_path / "result.safetensors"
    result.save(path)
    own = own_features if options["features"] is own_features else None
    loaded = pacrl.load_result(path, own, policy=options.get("policy"))
    assert torch.equal(loaded.value(WORLD.states), result.value(WORLD.states))
    assert loaded.certificate == result.certificate
    assert torch.equal(pacrl.load_prior(path, own).mean, result.as_prior().mean)


def test_priors_and_features_reload(tmp_path):
    features = pacrl.StateAction(pacrl.OneHot(1), 2)
    prior = pacrl.GaussianPrior([1.0, 2.0], covariance=[[2.0, 1.0], [1.0, 2.0]], features=features)
    pacrl.save(prior, tmp_path / "prior")
    pacrl.save(features, tmp_path / "features")
    torch.testing.assert_close(
        pacrl.load_prior(tmp_path / "prior").covariance(), prior.covariance()
    )
    assert pacrl.load_features(tmp_path / "features")([[0, 1]]).tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="holds a GaussianPrior"):
        pacrl.load_result(tmp_path / "prior")


def test_a_callable_must_be_passed_again(tmp_path):
    pacrl.evaluate(DATA, own_features, **OPTIONS).save(tmp_path / "result")
    with pytest.raises(ValueError, match=r"as features=\.\.\."):
        pacrl.load_result(tmp_path / "result")
    with pytest.raises(ValueError, match="the same 2 features"):
        pacrl.load_result(tmp_path / "result", lambda states: states)


@pytest.mark.parametrize(
    ("role", "original", "other"),
    [
        ("features", own_features, lambda states: own_features(states).flip(1)),
        ("features", own_features, lambda states: own_features(states) * 1.01),
        ("policy", rightward, lambda states: (states[:, 0] != 3).long()),
        ("value_function", critic, lambda states: critic(states) + 0.01),
    ],
)
def test_another_callable_of_the_same_width_is_refused(role, original, other, tmp_path):
    run = pacrl.certify if role == "value_function" else pacrl.evaluate
    result, path = run(data=DATA, **{role: original}, **OPTIONS), tmp_path / "result"
    for _ in range(2):  # a result that was loaded and saved again is still checked
        result.save(path)
        result = pacrl.load_result(path, **{role: original})
        with pytest.raises(ValueError, match=f"Pass the original as {role}="):
            pacrl.load_result(path, **{role: other})


def test_a_module_is_known_by_its_weights_in_either_precision(tmp_path):
    network, path = torch.nn.Linear(1, 3), tmp_path / "result"
    with torch.no_grad():
        network.weight[:, 0], network.bias[:] = torch.tensor([0.1, -0.7, 1e-6]), 0.3
    prior = pacrl.GaussianPrior(torch.zeros(3), std=1.0)
    loss = pacrl.PACBayesLoss(DATA, network.requires_grad_(False), prior, **OPTIONS)
    result = loss.certify(pacrl.GaussianPosterior(prior))
    result.save(path)
    assert pacrl.load_result(path, network.double()).certificate == result.certificate
    network.weight[0] += 0.01
    for read in (pacrl.load_result, pacrl.load_prior):
        with pytest.raises(ValueError, match="Pass the original as features="):
            read(path, network)


def test_features_of_a_state_and_action_are_probed_on_the_state(tmp_path):
    states, following = (
        pacrl.StateAction.pair(part, DATA.actions)
        for part in (DATA.observations, DATA.next_observations)
    )
    pairs = pacrl.Transitions(
        observations=states,
        rewards=DATA.rewards,
        next_observations=following,
        terminations=torch.ones(len(DATA), dtype=torch.bool),
    )
    features = pacrl.StateAction(pacrl.as_features(own_features, WORLD.states), 2)
    result = pacrl.evaluate(pairs, features, **OPTIONS)
    result.save(tmp_path / "result")
    loaded = pacrl.load_result(tmp_path / "result", own_features)
    assert torch.equal(loaded.value(states), result.value(states))
    with pytest.raises(ValueError, match="Pass the original"):
        pacrl.load_result(tmp_path / "result", lambda states: -own_features(states))
    pacrl.save(result.as_prior(), tmp_path / "prior")
    assert torch.equal(
        pacrl.load_prior(tmp_path / "prior", own_features).probe.unique(),
        DATA.observations.unique(),
    )


def test_a_prior_is_checked_on_the_probe_that_it_was_saved_with(tmp_path):
    prior = pacrl.GaussianPrior([1.0, 2.0], std=1.0, features=own_features)
    pacrl.save(prior, tmp_path / "prior", probe=WORLD.states)
    assert pacrl.load_prior(tmp_path / "prior", own_features).mean.tolist() == [1, 2]
    with pytest.raises(ValueError, match="Pass the original"):
        pacrl.load_prior(tmp_path / "prior", lambda states: -own_features(states))


@pytest.mark.parametrize("options", [{}, {"policy": rightward}, {"finite_horizon": 4}])
def test_a_results_prior_brings_its_own_probe(options, tmp_path):
    result, path = pacrl.evaluate(DATA, own_features, **options, **OPTIONS), tmp_path / "prior"
    for prior in (result.as_prior(), result.as_prior(std=1)):
        pacrl.save(prior, path)
        pacrl.save(pacrl.load_prior(path, own_features), path)
        with pytest.raises(ValueError, match="Pass the original"):
            pacrl.load_prior(path, lambda states: -own_features(states))


def test_logged_observations_are_stored_only_for_a_callable(tmp_path):
    pacrl.evaluate(DATA, pacrl.OneHot(6), **OPTIONS).save(tmp_path / "result")
    assert pacrl.load_result(tmp_path / "result").probe is None


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    path = tmp_path / "result"
    pacrl.certify(critic, DATA, **OPTIONS).save(path)
    whole, places = path.read_bytes(), random.Random(0)

    def saved_again():
        pacrl.load_result(path, value_function=critic).save(path)
        return path.read_bytes()

    wanted, refused = saved_again(), 0
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << places.randrange(8)
        path.write_bytes(damaged)
        try:
            assert saved_again() == wanted  # such as a 17th digit that gives the same float
        except ValueError:
            refused += 1
    assert refused > 0.99 * len(whole)


def test_a_full_disk_names_the_file_and_leaves_the_old_one(tmp_path, monkeypatch):
    pacrl.save(pacrl.OneHot(2), tmp_path / "features")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*features'"):
        pacrl.save(pacrl.OneHot(3), tmp_path / "features")
    assert [pacrl.load_features(path).size for path in tmp_path.iterdir()] == [2]


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    pacrl.save(pacrl.OneHot(2), tmp_path / "features")

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pacrl.save(pacrl.OneHot(3), tmp_path / "features")
    assert pacrl.load_features(tmp_path / "features").size == 2
    assert [path.name for path in tmp_path.iterdir()] == ["features"]


def test_other_files_are_refused(tmp_path):
    torch.save({"a": 1}, tmp_path / "pickle")
    safetensors.torch.save_file({}, tmp_path / "new", {"pacrl_torch": json.dumps({"version": 99})})
    for name, message in {"pickle": "not saved by", "new": "Upgrade", "absent": "no file"}.items():
        with pytest.raises(ValueError, match=message):
            pacrl.load_result(tmp_path / name)


def test_a_version_1_file_still_opens():
    wanted = json.loads((FIXTURES / "version_1.json").read_text())
    result = pacrl.load_result(FIXTURES / "version_1.safetensors")
    assert result.value(wanted["observations"]).tolist() == pytest.approx(
        wanted["values"], rel=1e-12
    )
    assert json.loads(json.dumps(result.to_dict())) == wanted["result"]
    assert result.as_prior().features.size == 6


# Release 0.1.0 wrote these files, and computed what `expected.json` holds.
RELEASED = json.loads((FIXTURES / "version_1" / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("name", RELEASED)
def test_every_kind_of_version_1_result_opens_whole_and_saves_again(name, tmp_path):
    wanted, path = RELEASED[name], FIXTURES / "version_1" / f"{name}.safetensors"
    for _ in range(2):
        result = pacrl.load_result(path, own_features, policy=rightward, value_function=critic)
        values = result.value(wanted["observations"])
        assert values.tolist() == pytest.approx(wanted["values"], rel=1e-9)
        record, figures = json.loads(json.dumps(result.to_dict())), dict(wanted["result"])
        assert figures.pop("certificate").items() <= record["certificate"].items()
        assert figures.items() <= record.items()
        if "action_values" in wanted:
            found = result.action_value(wanted["observations"])
            torch.testing.assert_close(found, found.new_tensor(wanted["action_values"]))
        if "weights" in wanted:
            prior = pacrl.load_prior(path, own_features)
            sums = [prior.features.size, float(prior.mean.sum()), float(prior.variance().sum())]
            keys = ("weights", "weight_sum", "variance_sum")
            assert sums == pytest.approx([wanted[key] for key in keys])
        result.save(path := tmp_path / "again")


def test_version_1_priors_and_features_open():
    prior = pacrl.load_prior(FIXTURES / "version_1" / "prior.safetensors")
    assert prior.covariance().flatten().tolist() == pytest.approx([2, 1, 1, 2])
    for features in (
        prior.features,
        pacrl.load_features(FIXTURES / "version_1" / "features.safetensors"),
    ):
        assert features([[0, 1]]).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("role", "original"),
    [("features", own_features), ("policy", rightward), ("value_function", critic)],
)
def test_callables_are_checked_under_a_finite_horizon(role, original, tmp_path):
    run = pacrl.certify if role == "value_function" else pacrl.evaluate
    result = run(data=DATA, **{role: original}, finite_horizon=4, **OPTIONS)
    result.save(tmp_path / "result")
    loaded = pacrl.load_result(tmp_path / "result", **{role: original})
    assert torch.equal(loaded.value(WORLD.states, step=2), result.value(WORLD.states, step=2))
    with pytest.raises(ValueError, match=f"Pass the original as {role}="):
        pacrl.load_result(tmp_path / "result", **{role: lambda states: 1 - original(states)})
