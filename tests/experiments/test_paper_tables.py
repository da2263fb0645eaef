"""The paper's experiments measure what they say they do."""

import json
import sys

import pytest

from pacrl_torch import LambdaPosterior, lstd
from pacrl_torch.domains import worlds
from pacrl_torch.experiments.cli import main
from pacrl_torch.experiments.transfer import paper
from pacrl_torch.experiments.transfer.paper import LAMBDAS, RIDGES, PaperTask


@pytest.fixture(scope="module")
def ring():
    return PaperTask("ring", worlds.ring(20), 100, 5)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(experiment, runs=2):
        arguments = [f"experiment={experiment}", f"task.runs={runs}", f"hydra.run.dir={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["train", *arguments])
        main()
        return json.loads((tmp_path / "result.json").read_text(encoding="utf-8"))

    return run


def test_hindsight_searches_the_papers_family(ring):
    data = ring.sample(0)
    errors = ring.family_errors(data)
    for row, column in [(0, 0), (12, 5), (16, -1)]:
        empirical = lstd(data, ring.features, gamma=0.9, ridge=RIDGES[row])
        member = LambdaPosterior(ring.prior, empirical_mean=empirical, lam=LAMBDAS[column])
        assert ring.weight_error(member.mean) == pytest.approx(float(errors[row, column]))
    ridge, lam = ring.tune_in_hindsight([data])
    assert errors[RIDGES.index(ridge), LAMBDAS.index(lam)] == errors.min()


def test_error_over_the_posterior_agrees_with_sampling(ring):
    outcome = paper.compare(ring, [0])["Bayesian"][0]
    posterior = paper.paper_posteriors(ring, ring.sample(0))["Bayesian"]
    drawn = ring.truth.errors(posterior.sample(20_000, seed=0).T).mean()
    assert outcome.posterior_error - outcome.error == pytest.approx(0.005, rel=1e-3)
    assert outcome.posterior_error == pytest.approx(float(drawn), abs=5e-4)


def test_table_1(run, tmp_path):
    numbers = run("table1")
    for rows in (numbers["car_similar"], numbers["car_different"]):
        for constants in paper.CONSTANTS:
            grid, descent = (
                rows[f"λ by {how}, {constants} constants"] for how in ("grid", "descent")
            )
            assert grid["lam"]["mean"] == pytest.approx(descent["lam"]["mean"], abs=0.02)
        assert rows["evaluate"]["error"]["mean"] < rows["empirical"]["error"]["mean"]
    for method in ("evaluate", "λ by grid, fitted constants"):
        assert numbers["car_similar"][method]["lam"]["mean"] > 0.8
        assert numbers["car_different"][method]["lam"]["mean"] < 0.2
    assert "2.35 ± 0.12" in (tmp_path / "table1.md").read_text(encoding="utf-8")


def test_figure_1(run, tmp_path):
    different = run("figure1")["car_different"]
    assert different["Bayesian"]["mean"] < different["evaluate"]["mean"]
    assert next(tmp_path.rglob("figure1.png")).stat().st_size > 10_000


def test_one_run_is_refused(run):
    with pytest.raises(SystemExit, match="at least 2"):
        run("table1", runs=1)
