import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from studies.transfer import ablations, command, tuning
from studies.transfer.bench import RIDGES, Bench
from studies.transfer.scores import first_stage


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("transfer")


def test_the_baselines_are_lstd_and_ridge_lstd_with_a_free_intercept(output):
    bench = Bench("ring", tuning.ring(), output / "cache")
    data, errors, at = bench.sample(30, 0), bench.baselines(30, 0), RIDGES.index(1.0)
    plain = pacrl.lstd(data, bench.family.features, gamma=0.9, ridge=1.0)
    assert errors["paper none"][at] == pytest.approx(float(bench.errors(plain)))
    states, following = (x[:, 0].numpy() for x in (data.observations, data.next_observations))
    values = bench.means["near"].numpy().copy()
    centre, level = values.copy(), 0.0
    for _ in range(3000):  # the fixed point of ridge regression on the targets
        targets = data.rewards.numpy() + 0.9 * values[following] - centre[states]
        own = np.bincount(states, targets - level, 20) / (np.bincount(states, minlength=20) + 1)
        level = (targets - own[states]).mean()
        values = centre + own + level
    assert errors["ridge near"][2 * at] == pytest.approx(
        float(bench.errors(torch.tensor(values))), 1e-4
    )


def test_every_ablation_changes_the_fit(output):
    bench = Bench("corridor", tuning.corridor(), output / "cache")
    run = (bench, bench.sample(30, 0), bench.prior("far"), 0)
    usual = first_stage(*run)
    for name, ablation in ablations.OF_THE_FIT.items():
        with ablation():
            assert not torch.equal(first_stage(*run), usual), name


def test_the_command_prints_its_tables_and_draws(output, capsys):
    small = ["--families", "ring", "--sizes", "200", "--runs", "1", "--output", str(output)]
    command.main(["--set", "tuning", *small])
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| ring"))
    assert 0 < float(row.split("|")[2]) < 0.1
    assert (output / "transfer_suite.png").stat().st_size > 10_000
