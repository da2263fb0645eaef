"""The command line, run in this process so that torch is imported once."""

import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pacrl_torch as pacrl
from pacrl_torch.domains.mountain_car import MountainCar
from pacrl_torch.experiments.cli import main
from pacrl_torch.experiments.evaluation import task

CAR = ["domain=mountain_car", "domain.sample.trajectories=300", "task.true_states=300"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs a command, and returns its directory."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        before = set(tmp_path.glob("outputs/*/*"))
        monkeypatch.setattr(sys, "argv", ["pacrl-train", *arguments])
        main()
        return next(iter(set(tmp_path.glob("outputs/*/*")) - before), None)

    return run


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(task, "_draw", lambda *arguments: None)


def result_of(directory):
    return json.loads((directory / "result.json").read_text(encoding="utf-8"))


def events_of(directory):
    return EventAccumulator(str(directory)).Reload()


def certified(result):
    certificate = result["certificate"]
    return result["true_error"]["pac_bayes"] <= certificate["value_error"] < certificate["trivial"]


def test_the_default_run_descends_certifies_and_reports(train, capsys):
    directory = train()
    result, events = result_of(directory), events_of(directory)
    assert certified(result)
    assert 0 <= result["lam"] <= 1
    assert result["true_error"].keys() == {"pac_bayes", "empirical", "bayesian", "prior"}
    low, high = result["certificate"]["policy_value"]
    assert low <= result["true_value"] <= high
    assert any("burn-in" in each for each in result["certificate"]["assumptions"])

    tags = events.Tags()
    assert {"bound/kl", "posterior/lambda", "true_error/pac_bayes"} <= set(tags["scalars"])
    bounds = [event.value for event in events.Scalars("bound/total")]
    assert bounds[-1] < bounds[0]
    figures = {path.stem for path in (directory / "figures").glob("*.png")}
    assert figures == set(tags["images"]) == {"value", "certificate", "lambda"}
    assert events.PluginTagToContent("hparams")
    assert f"tensorboard --logdir {directory}" in capsys.readouterr().out


@pytest.mark.usefixtures("undrawn")
def test_one_seed_gives_one_result_which_the_saved_posterior_reproduces(train):
    first, again, other = (train(*CAR, "prior=none", f"seed={seed}") for seed in (1, 1, 2))
    assert first != again
    assert result_of(first) == result_of(again) != result_of(other)
    truth = MountainCar().truth(300, seed=1)
    saved = pacrl.load_result(first / "posterior.safetensors")
    assert truth.error(saved.value(truth.states)) == result_of(first)["true_error"]["pac_bayes"]


@pytest.mark.usefixtures("undrawn")
def test_a_saved_prior_brings_its_features_and_meets_fresh_data(train):
    first = train(*CAR, "prior=none", "features=fourier")
    second = train(*CAR, "prior=file", f"prior.path='{first / 'posterior.safetensors'}'")
    features = pacrl.load_prior(second / "posterior.safetensors").features
    assert isinstance(features, pacrl.FourierFeatures)
    before, after = result_of(first), result_of(second)
    assert before["lam"] is None
    assert after["lam"] > 0.5
    assert before["true_error"]["empirical"] != after["true_error"]["empirical"]


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(
    ("options", "tag"),
    [
        (["bound=pac_bayes"], "bound/total"),
        (["bound=theorem3", "posterior.learn_empirical=false"], "objective/total"),
        (["bound=plug_in", "posterior=diagonal"], "objective/total"),
    ],
    ids=["pac_bayes", "theorem3", "plug_in"],
)
def test_a_single_loss_falls_and_only_a_proved_one_is_called_a_bound(train, options, tag):
    directory = train(*CAR, *options, "optimizer.steps=20")
    events, result = events_of(directory), result_of(directory)
    losses = [event.value for event in events.Scalars(tag)]
    assert losses[-1] < losses[0]
    assert ("bound/total" in events.Tags()["scalars"]) == (tag == "bound/total")
    assert result["lam"] == pytest.approx(events.Scalars("posterior/lambda")[-1].value)
    assert result["true_error"]["pac_bayes"] <= result["certificate"]["value_error"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["seed=one"], "seed must be a whole number"),
        (["delta=2"], "delta"),
        (["device=abacus"], "device=abacus"),
        (["domain.gamma=high"], "domain.gamma must be a number"),
        ([*CAR, "bound=theorem3", "optimizer=sgd", "optimizer.lr=fast"], "optimizer.lr must be"),
        (["prior=file"], "needs prior.path=..."),
        ([*CAR, "prior=none", "prior.structure=lumpy"], "structure"),
        (["domain=epilepsy_recorded"], "domain.recordings=FOLDER"),
        (["features=automatic", "prior=source"], "fixed features"),
    ],
    ids=lambda each: each[-1] if isinstance(each, list) else "",
)
def test_bad_input_is_one_line_and_leaves_no_run(train, arguments, words, tmp_path):
    with pytest.raises(SystemExit) as stop:
        train(*arguments)
    assert words in stop.value.code
    assert "\n" not in stop.value.code
    assert not list(tmp_path.glob("outputs/*/*"))


def test_a_mistyped_option_fits_one_screen(train, capsys):
    with pytest.raises(SystemExit):
        train("domain=epilepsi")
    message = capsys.readouterr().err
    assert "epilepsy_recorded" in message
    assert "Traceback" not in message
    assert message.count("\n") <= 24


def test_an_interrupted_run_keeps_its_posterior_and_claims_no_result(train, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(task, "_draw", interrupt)
    with pytest.raises(SystemExit, match="130"):
        train(*CAR, "prior=none", "hydra.run.dir=run")
    assert not (tmp_path / "run" / "result.json").exists()
    assert pacrl.load_result(tmp_path / "run" / "posterior.safetensors").certificate.value_error
    with pytest.raises(SystemExit, match="holds another run"):
        train("hydra.run.dir=run")


def test_help_lists_every_group(train, capsys):
    assert train("--help") is None
    shown = capsys.readouterr().out
    assert all(f"{group}:" in shown for group in ("domain", "features", "prior", "bound", "sweep"))
