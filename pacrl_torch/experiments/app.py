"""The Hydra application: compose a config, claim a directory and run the chosen task.

torch is imported only inside a run, so a mistyped key is answered at once, and a sweep can set
each run's threads before torch reads them.
"""

import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException, InstantiationException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pacrl_torch.experiments.cli import CONFIG_DIRECTORY, escape_unprintable
from pacrl_torch.experiments.config import build, check_values
from pacrl_torch.experiments.directory import run_directory

INPUT_ERRORS = (ValueError, OSError, ImportError, OmegaConfBaseException, InstantiationException)


@hydra.main(config_path=str(CONFIG_DIRECTORY), config_name="config", version_base="1.3")
def train(config: DictConfig) -> None:
    """Run ``config.task``. Bad input ends in one line; any other fault keeps its stack trace."""
    settings = HydraConfig.get()
    path, swept = Path(settings.runtime.output_dir), settings.mode == RunMode.MULTIRUN
    escape_unprintable()  # A sweep's runs have processes of their own.
    try:
        with (
            _exiting_on_signals(),
            run_directory(path, config, settings.overrides.task, keep_failed=swept) as directory,
        ):
            check(config)
            build(config, "task", config, directory)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(130) from None
    except INPUT_ERRORS as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        message = f"error: {one_line(error)}"
        if swept:  # An exit would cancel the sweep's other runs.
            print(f"run {settings.job.num}: {message}", file=sys.stderr)
            raise CompactHydraException(f"{message} (run {settings.job.num})") from None
        raise SystemExit(message) from None


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP an ordinary exit, which removes the temporary copies of the data.

    A signal that is ignored, as under nohup, or that a launcher handles is left alone.
    """
    caught: list[int] = []

    def stop(number: int, frame: object) -> None:
        if not caught:  # A second signal must not cut the cleaning short.
            caught.append(number)
            raise SystemExit(128 + number)

    ours = [
        each
        for each in signal.Signals
        if each.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(each) == signal.SIG_DFL
        and threading.current_thread() is threading.main_thread()
    ]
    for each in ours:
        signal.signal(each, stop)
    try:
        yield
    finally:
        if caught:  # A library may raise an error of its own in place of the exit.
            raise SystemExit(128 + caught[0])
        for each in ours:
            signal.signal(each, signal.SIG_DFL)


def check(config: DictConfig) -> None:
    """Refuse a missing value, or a bad one among the keys that every task shares."""
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise ValueError("this run needs " + " ".join(f"{key}=..." for key in missing))
    shared = {name: config[name] for name in ("seed", "delta", "device")}
    check_values(_check_shared, shared, prefix="")
    _import_libraries()
    _check_shared(**shared)


@cache
def _import_libraries() -> None:
    """Their objects last as long as the process, and searching them for garbage takes a second."""
    gc.disable()
    try:
        for module in ("experiments.board", "experiments.problem", "evaluation.evaluate"):
            importlib.import_module(f"pacrl_torch.{module}")
        gc.freeze()
    finally:
        gc.enable()


def _check_shared(*, seed: int, delta: float, device: str) -> None:
    import torch

    from pacrl_torch.data.checks import check_delta

    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be from 0 to {2**32 - 1}, not {seed}")
    check_delta(delta)
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # Each backend fails its own way.
        reason = str(error).splitlines()[0][:100]
        raise ValueError(f"device={device} cannot be used ({reason}); try device=cpu") from None


def one_line(error: BaseException) -> str:
    """The message of an error, without Hydra's wrapping or line breaks."""
    while isinstance(error, InstantiationException) and error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())
