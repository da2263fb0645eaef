import json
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
        pacrl.load_result(tmp_path / "result", lambda states: states).value(WORLD.states)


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
