"""A run's directory: claimed once, and written so that an interruption leaves no torn file."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from omegaconf import DictConfig, OmegaConf

RECORDS = ".hydra"
OVERRIDES = f"{RECORDS}/overrides.json"
RESULT = "result.json"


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
    try:
        (path / RECORDS).mkdir(parents=True)
    except FileExistsError:
        raise ValueError(f"{path} holds another run; choose another hydra.run.dir") from None
    OmegaConf.save(config, path / RECORDS / "config.yaml")
    (path / OVERRIDES).write_text(json.dumps(list(overrides)), encoding="utf-8")
    try:
        yield path
    except Exception:
        # A run that wrote nothing frees its directory for the corrected command.
        if not keep_failed and list(path.iterdir()) == [path / RECORDS]:
            shutil.rmtree(path / RECORDS)
            with suppress(OSError):
                path.rmdir()
        raise


def is_first_process() -> bool:
    """False for all of ``torchrun``'s processes but one."""
    return os.environ.get("RANK", "0") == "0"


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
