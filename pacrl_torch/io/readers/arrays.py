"""NumPy archives, and the HDF5 files of D4RL, d3rlpy and Minari."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..columns import natural
from .base import Column, Sheet, array_column, array_sheet, require
from .episodic import Episode, episodic_sheet


@contextmanager
def open_npz(path: Path) -> Iterator[Sheet]:
    """Open an archive with one array for each field. Nothing is unpickled."""
    if not zipfile.is_zipfile(path):
        raise ValueError("This is not a complete .npz archive: write it again with numpy.savez.")
    with np.load(path, allow_pickle=False) as archive:

        def read(name: str, verbatim: bool) -> Column:
            try:
                values = archive[name]
            except (ValueError, zipfile.BadZipFile) as error:
                raise ValueError(
                    f"{name!r} is damaged or holds Python objects, which are never unpickled "
                    f"({error}). Save plain arrays with one entry for each row."
                ) from None
            return array_column(name, values)

        yield Sheet("NumPy", list(archive), read)


@contextmanager
def open_hdf5(path: Path) -> Iterator[Sheet]:
    """Open any of the HDF5 layouts."""
    h5py = require("h5py", "hdf5")
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise ValueError(f"This is not a complete HDF5 file ({error}): copy it again.") from None
    with file:
        if "num_episodes" in file and "columns" in file:
            yield episodic_sheet("d3rlpy 2", _d3rlpy_episodes(file))
        elif "episode_terminals" in file:
            yield _d3rlpy_1(file)
        elif any(re.fullmatch(r"episode_\d+", name) for name in file):
            yield episodic_sheet("Minari", _minari_episodes(file))
        else:
            datasets = dict(_datasets(file, ""))
            yield Sheet(
                "HDF5", list(datasets), lambda name, _: array_column(name, _fetch(datasets[name]))
            )


def _datasets(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The datasets at or below `node`, in natural order, named like `observations.goal`."""
    if not hasattr(node, "keys"):
        yield name, node
        return
    for child in sorted(node, key=natural):
        label = child.removeprefix("_index_")
        yield from _datasets(node[child], f"{name}.{label}" if name else label)


def _fetch(dataset: Any) -> np.ndarray:
    values = np.asarray(dataset[()])
    if values.dtype.kind == "O" and values.size and isinstance(values.flat[0], np.ndarray):
        raise ValueError(f"{dataset.name!r} holds encoded images: store their features instead.")
    return values


def _minari_episodes(file: Any) -> Iterator[Episode]:
    numbers = sorted(int(name[8:]) for name in file if re.fullmatch(r"episode_\d+", name))
    for number in numbers:
        group = file[f"episode_{number}"]
        fields = ("observations", "actions", "rewards", "terminations", "truncations")
        found = (pair for name in fields if name in group for pair in _datasets(group[name], name))
        yield Episode(number, {name: _fetch(dataset) for name, dataset in found})


def _d3rlpy_episodes(file: Any) -> Iterator[Episode]:
    for number in range(int(file["num_episodes"][()])):
        arrays = {}
        for field in ("observations", "actions", "rewards"):
            name = f"{field}_{number}"
            if name in file:
                arrays[field] = _fetch(file[name])
            for part in itertools.count():
                if f"{name}_{part}" not in file:
                    break
                arrays[f"{field}.{part}"] = _fetch(file[f"{name}_{part}"])
        if "rewards" not in arrays or f"terminated_{number}" not in file:
            raise ValueError(f"Episode {number} is missing or incomplete: dump the buffer again.")
        last = np.arange(len(arrays["rewards"])) == len(arrays["rewards"]) - 1
        terminated = bool(file[f"terminated_{number}"][()])
        arrays |= {"terminations": last & terminated, "truncations": last & (not terminated)}
        yield Episode(number, arrays)


def _d3rlpy_1(file: Any) -> Sheet:
    """Episodes end at `episode_terminals`, and `terminals` counts only there, as in d3rlpy 1."""
    if "version" not in file:
        raise ValueError(
            "The file has no version, so it is older than d3rlpy 1.0 and may store each reward one "
            "row late. Check that, and save the arrays with numpy.savez."
        )
    arrays = {
        name: _fetch(file[name])
        for name in ("observations", "actions", "rewards", "terminals")
        if name in file
    }
    last = _fetch(file["episode_terminals"]).reshape(-1) != 0
    terminals = arrays.pop("terminals", np.zeros(0)).reshape(-1) != 0
    if len(terminals) != len(last):
        raise ValueError("'terminals' and 'episode_terminals' differ in length: dump them again.")
    arrays |= {
        "terminations": last & terminals,
        "truncations": last & ~terminals,
        "episode_ids": np.cumsum(last) - last,
    }
    early = int((terminals & ~last).sum())
    note = f"Ignored {early:,} `terminals` inside episodes: `episode_terminals` marks the ends."
    return array_sheet("d3rlpy 1", arrays, *([note] if early else []))
