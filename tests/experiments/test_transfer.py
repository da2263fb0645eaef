"""The transfer benchmark measures what it says it does."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from pacrl_torch import LambdaPosterior
from pacrl_torch.bellman.solver import lstd
from pacrl_torch.experiments.transfer import baselines, paper
from pacrl_torch.experiments.transfer.bench import TaskBench
from pacrl_torch.experiments.transfer.command import main
from pacrl_torch.experiments.transfer.scores import Score, mean_ratio, score_cell
from pacrl_torch.experiments.transfer.studies import run_study
from pacrl_torch.experiments.transfer.suite import SUITE, TABLE_1, TABLE_2, Cell, choose


@pytest.fixture(scope="module")
def ring():
    return TaskBench("ring")


def prior_alone(problem):
    return SimpleNamespace(
        value=lambda states: problem.features(states) @ problem.prior.mean, lam=1
    )


def test_each_prior_is_what_its_name_says(ring):
    values, means = ring.truth.values, ring.prior_means
    assert torch.allclose(means["exact"], values)
    assert torch.allclose(means["shifted"], values + values.std(correction=0))
    assert torch.allclose(means["rescaled"], values / 2)
    assert torch.allclose(means["half_right"], torch.cat([values[:10], means["wrong"][10:]]))
    assert torch.allclose(means["wrong"].mean(), values.mean())
    assert ring.weight_error(means["wrong"]) > ring.truth.variance


def test_the_baseline_grid_holds_the_errors_of_the_papers_family(ring):
    cell = Cell("ring", 30, 5, "wrong")
    problem, (grid, _) = ring.problem(cell, 0), ring.baseline_errors(cell, 0)
    for row, column in [(0, 0), (12, 5), (16, -1)]:
        empirical = lstd(problem.data, ring.features, gamma=0.9, ridge=baselines.RIDGES[row])
        member = LambdaPosterior(
            problem.prior, empirical_mean=empirical, lam=float(baselines.LAMBDAS[column])
        )
        assert ring.weight_error(member.mean) == pytest.approx(float(grid[row, column]))


def test_hindsight_trusts_only_a_good_prior(ring):
    exact, wrong = (
        score_cell(ring, Cell("ring", 200, 5, kind), range(3), prior_alone)
        for kind in ("exact", "wrong")
    )
    assert (exact.baseline_lam, exact.harm < 1) == (1, True)
    assert (wrong.baseline_lam < 0.1, wrong.harm > 1) == (True, True)
    assert wrong.error == pytest.approx(wrong.prior_alone)


def test_cross_validation_does_not_shrink_a_large_noisy_sample(ring):
    grid, cross_validated = ring.baseline_errors(Cell("ring", 10_000, 5, "absent"), 0)
    assert cross_validated < 3 * grid.min()


def test_floors_and_the_no_harm_rule():
    score = Score(SUITE[0], [1.5, 2.5], None, 5, 0, 0, 3, 1.4, best=1, variance=10)
    assert score.ratio == pytest.approx(1 / 4)
    assert score.harm == pytest.approx(1 / (1.25 * 0.4 + 0.1))
    assert replace(score, prior_alone=None).harm == pytest.approx(1 / (1.25 * 2 + 0.1))
    assert replace(score, errors=[0.9]).ratio == pytest.approx(0.01 / 4)
    assert mean_ratio([score, replace(score, errors=[0.9], baseline=1)]) == pytest.approx(1 / 2)


def test_a_blow_up_is_never_averaged_away(ring):
    def broken(problem):
        return SimpleNamespace(value=lambda states: states[:, 0] / 0, lam=None)

    with pytest.raises(ArithmeticError, match="seed 0"):
        score_cell(ring, Cell("ring", 30, 5, "absent"), [0], broken)


def test_the_cache_gives_the_same_score_without_simulating(ring, tmp_path):
    cell = Cell("ring", 30, 5, "shifted")
    score_cell(TaskBench("ring", cache=tmp_path), cell, [0], prior_alone)
    warm = TaskBench("ring", cache=tmp_path)
    warm.domain.sample = warm.domain.truth = None
    assert score_cell(warm, cell, [0], prior_alone) == score_cell(ring, cell, [0], prior_alone)


def test_error_over_the_posterior_agrees_with_sampling(ring):
    cell = Cell("ring", 100, 5, "shifted")
    outcome = paper.compare(ring, cell, [0])["Bayesian"][0]
    posterior = paper.paper_posteriors(ring.problem(cell, 0), noisy=True)["Bayesian"]
    drawn = ring.truth.errors(posterior.sample(20_000, seed=0).T).mean()
    assert outcome.posterior_error - outcome.error == pytest.approx(0.005, rel=1e-3)
    assert outcome.posterior_error == pytest.approx(float(drawn), abs=5e-4)


def test_table_1_and_figure_1(tmp_path):
    main(["table1", "figure1", "--runs=2", f"--out={tmp_path}", f"--cache={tmp_path}"])
    numbers = json.loads((tmp_path / "table1.json").read_text())
    for cell in TABLE_1:
        rows = numbers[cell.task]
        for constants in ("proved", "estimated"):
            grid, descent = (
                rows[f"λ by {how}, {constants} constants"] for how in ("grid", "descent")
            )
            assert grid["lam"]["mean"] == pytest.approx(descent["lam"]["mean"], abs=0.02)
        assert rows["evaluate"]["error"]["mean"] < rows["empirical"]["error"]["mean"]
    assert numbers["car_similar"]["evaluate"]["lam"]["mean"] > 0.8
    assert numbers["car_different"]["evaluate"]["lam"]["mean"] < 0.2
    assert "2.35 ± 0.12" in (tmp_path / "table1.md").read_text()
    assert (tmp_path / "figure1.png").stat().st_size > 10_000


def test_the_suite_is_reported_by_kind_of_prior(tmp_path, capsys):
    main(
        ["suite", "--tasks", "ring", "recorded_2hz", "--sizes=30", "--runs=1", f"--out={tmp_path}"]
    )
    text = capsys.readouterr().out
    assert all(f"| {kind}" in text for kind in ("exact", "half_right", "absent"))
    assert "recorded epilepsy model is left out" in text
    assert len(json.loads((tmp_path / "suite.json").read_text())["cells"]) == 6


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="Choose from"):
        choose(SUITE, priors=["exakt"])
    with pytest.raises(ValueError, match="at least 2"):
        run_study("table1", first_seed=0, runs=1)
    with pytest.raises(ValueError, match="recordings"):
        run_study("table2", first_seed=0, cells=choose(TABLE_2, tasks=["recorded_0hz"]))
