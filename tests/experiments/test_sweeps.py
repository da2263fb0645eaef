"""Both ready sweep configs, through their real launchers."""

import os
import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir

from pacrl_torch.experiments.cli import CONFIG_DIRECTORY
from pacrl_torch.experiments.gather import gather

pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

SMALL = ["domain=mountain_car", "prior=none", "task.true_states=100"]


@pytest.mark.parametrize(
    "launcher",
    [
        ["sweep=joblib", "hydra.launcher.n_jobs=2"],
        ["sweep=slurm", "hydra/launcher=submitit_local", "hydra.launcher.cpus_per_task=1"],
    ],
    ids=["joblib", "submitit"],
)
def test_a_sweep_outlives_a_bad_run_and_keeps_to_its_threads(launcher, repository, tmp_path):
    script = repository / "scripts" / "train.py"
    finished = subprocess.run(
        [sys.executable, script, *launcher, *SMALL, "domain.sample.trajectories=0,200"],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 1
    assert "error: trajectories" in finished.stderr
    assert "Traceback" not in finished.stderr
    bad, good = gather([tmp_path / "outputs"])
    assert (bad["status"], good["status"]) == ("unfinished", "done")
    assert (good["domain.sample.trajectories="], good["threads"]) == (200, 1)
    assert good["true_error.pac_bayes"] <= good["certificate.value_error"]


def test_slurm_runs_get_as_many_threads_as_cores():
    overrides = ["sweep=slurm", "hydra.launcher.cpus_per_task=6"]
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        settings = compose("config", overrides, return_hydra_config=True).hydra
    assert settings.launcher._target_.endswith("SlurmLauncher")
    assert {str(value) for value in settings.job.env_set.values()} == {"6"}
