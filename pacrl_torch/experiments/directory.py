"""A run's directory: claimed once, and written so that an interruption leaves no torn file."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

RECORDS = ".hydra"
OVERRIDES = f"{RECORDS}/overrides.json"
RESULT = "result.json"
# What the tasks write. Other files, such as a job's log, may share a run's directory.
OUTPUTS = (
    *(RECORDS, RESULT, "posterior.safetensors", "features.safetensors", "weights.npy"),
    *("figures", "table[0-9].md", "figure[0-9].md", "events.out.tfevents.*"),
)


@contextmanager
def run_directory(
    path: Path, config: DictConfig, overrides: Sequence[str], *, keep_failed: bool = False
) -> Iterator[Path]:
    """Claim ``path`` for this run and record its config there.

    Under ``torchrun`` every process computes the same result, so only the first reports it.
    """
    if not is_first_process():
        with TemporaryDirectory() as scratch, redirect_stdout(StringIO()):
            yield Path(scratch)
        with suppress(OSError):  # Hydra made it. It is not empty if the first process shares it.
            path.rmdir()
        return
    if found := next((file for pattern in OUTPUTS for file in path.glob(pattern)), None):
        raise ValueError(f"{path} holds another run's {found.name}; choose another hydra.run.dir")
    (path / RECORDS).mkdir(parents=True)  # Of two runs that start together, this stops one.
    before = set(path.iterdir())
    try:
        OmegaConf.save(config, path / RECORDS / "config.yaml")
        (path / OVERRIDES).write_text(json.dumps(list(overrides)), encoding="utf-8")
        yield path
    except Exception:
        # A run that wrote nothing frees its directory for the corrected command.
        if not keep_failed and set(path.iterdir()) == before:
            shutil.rmtree(path / RECORDS)
            with suppress(OSError):
                path.rmdir()
        raise


def is_first_process() -> bool:
    """False for all of ``torchrun``'s processes but one. Other programs set RANK too."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


class RequireWritable(Callback):
    """Refuses a directory in one line, before Hydra would fail to make it with a stack trace."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        _require_writable(config.hydra.run.dir, "hydra.run.dir")

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        _require_writable(config.hydra.sweep.dir, "hydra.sweep.dir")


def _require_writable(directory: str, key: str) -> None:
    path = Path(str(directory)).absolute()
    try:
        nearest = next(each for each in (path, *path.parents) if each.exists())
        with TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"0")
    except OSError as error:  # Hydra turns any other exception into a warning.
        raise SystemExit(f"error: cannot write to {path} ({error.strerror}); set {key}") from None


def write_result(directory: Path, result: Mapping[str, Any]) -> None:
    """Write ``result.json`` whole or not at all. Write it last: it marks a run as finished."""
    text = json.dumps(_finite(result), indent=2, ensure_ascii=False)
    partial = directory / f"{RESULT}.partial"
    partial.write_text(text + "\n", encoding="utf-8")
    partial.replace(directory / RESULT)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
