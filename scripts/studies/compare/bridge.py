"""Send trials to the peers' interpreter, and keep its answers on disk."""

import hashlib
import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .trial import Trial

WORKER = Path(__file__).with_name("peers.py")
THREADS = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Peers(ExitStack):
    """One process for all jobs, started by the first that is not in the cache.

    An answer is filed under a hash of the arrays, the options and the worker's source.
    """

    def __init__(self, environment: Path, cache: Path) -> None:
        super().__init__()
        self.python, self.cache = environment / "bin" / "python", cache
        self.scratch = Path(self.enter_context(TemporaryDirectory()))
        self.process: subprocess.Popen[str] | None = None

    def run(self, job: str, arrays: dict[str, Any], **options: Any) -> dict[str, float]:
        """The answer of a function of ``peers.py``."""
        digest = hashlib.sha256(WORKER.read_bytes() + json.dumps([job, options]).encode())
        for array in arrays.values():
            digest.update(np.ascontiguousarray(array).data)
        path = self.cache / f"{job}-{digest.hexdigest()[:24]}.json"
        if not path.exists():
            np.savez(self.scratch / "logs.npz", **arrays)
            answer = self._ask(json.dumps([job, str(self.scratch / "logs.npz"), options]))
            self.cache.mkdir(parents=True, exist_ok=True)
            path.write_text(answer, encoding="utf-8")
        return json.loads(path.read_text(encoding="utf-8"))

    def _ask(self, line: str) -> str:
        faults = self.scratch / "faults.txt"
        if self.process is None:
            self.process = self.enter_context(
                subprocess.Popen(
                    [self.python, "-P", WORKER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self.enter_context(faults.open("w")),
                    env=os.environ | THREADS | {"TQDM_DISABLE": "1"},
                    text=True,
                )
            )
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise ChildProcessError(f"The peers failed:\n{faults.read_text()[-3000:]}")
        return answer


def weighted_rewards(trial: Trial) -> dict[str, Any]:
    """What importance sampling reads."""
    ratios = trial.ratios
    if not (trial.discrete or ratios.any()):  # SCOPE-RL's Gaussian kernel, of its default width
        distances = ((np.asarray(trial.output) - trial.actions) ** 2).sum(1)
        ratios = np.exp(-distances / 2) / np.sqrt(2 * np.pi) / trial.logged
    return {
        "episodes": trial.places[0],
        "steps": trial.places[1],
        "rewards": trial.data.rewards.numpy(),
        "ratios": ratios,
        "gamma": trial.task.gamma,
    }


def whole_logs(trial: Trial) -> dict[str, Any]:
    """What the networks read too."""
    data, task = trial.data, trial.task
    before, after = (
        states.numpy().reshape(len(data), -1)
        for states in (data.observations, data.next_observations)
    )
    if task.states is None:
        before, after = (
            (each - before.mean(0)) / (before.std(0) + 1e-9) for each in (before, after)
        )
    return weighted_rewards(trial) | {
        "observations": before,
        "next_observations": after,
        "actions": trial.actions,
        "logged": trial.logged,
        "ended": trial.ended,
        "choices": trial.choices(data.observations),
        "next_choices": trial.choices(data.next_observations),
        "states": task.states or 0,
        "horizon": task.horizon or 0,
    }
