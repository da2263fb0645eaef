"""NumPy archives, and the HDF5 files of D4RL, d3rlpy, Minari and robomimic."""

import itertools
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..columns import NAMES, key, natural
from .base import Array, Sheet, intact, sheet_of
from .episodic import MINARI_FIELDS, Episode, episodic_sheet, join_episodes, require_episodes


@contextmanager
def open_npz(path: Path) -> Iterator[Sheet]:
    """Open an archive with one array for each field. Nothing is unpickled."""
    with path.open("rb") as file:
        with intact(".npz archive"):
            archive = zipfile.ZipFile(file)
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}

        def fetch(name: str) -> np.ndarray:
            with intact(".npz archive"), archive.open(members[name]) as member:
                try:
                    values = np.lib.format.read_array(member, allow_pickle=False)
                except ValueError as error:
                    raise ValueError(
                        f"{name!r} is damaged or holds Python objects, which are never unpickled "
                        f"({error}). Save plain arrays with one entry for each row."
                    ) from None
                if member.read(1):  # Only at the end is the checksum verified.
                    raise EOFError(f"{name!r} is longer than its header says")
            return values

        with intact(".npz archive"):
            for entry in archive.infolist():  # Damage to the index could hide a field.
                archive.open(entry).close()
                if b"PK\x01\x02" in entry.comment + entry.extra:  # the start of another entry
                    raise EOFError("entries of its index overlap")
        yield sheet_of("NumPy", members, fetch)


@contextmanager
def open_hdf5(path: Path) -> Iterator[Sheet]:
    """Open any of the HDF5 layouts."""
    try:
        import h5py
    except ImportError:
        raise ValueError("This format needs the hdf5 extra: pip install h5py") from None
    with intact("HDF5 file"):
        file = h5py.File(path, "r")
    with file:
        with intact("HDF5 file"):
            sheet = _hdf5_sheet(file)
        yield replace(sheet, read=intact("HDF5 file")(sheet.read))


def _hdf5_sheet(file: Any) -> Sheet:
    if "num_episodes" in file and "columns" in file:
        return episodic_sheet("d3rlpy 2", _d3rlpy_episodes(file))
    if "episode_terminals" in file:
        return _d3rlpy_1(file)
    if any(re.fullmatch(r"episode_\d+", name) for name in file):
        return episodic_sheet("Minari", _minari_episodes(file))
    for parent in (file, *(child for child in file.values() if isinstance(child, Mapping))):
        if groups := _episode_groups(parent):
            return _group_sheet(parent, groups)
    datasets = dict(_datasets(file, ""))
    return sheet_of("HDF5", datasets, lambda name: _fetch(datasets[name]))


def _episode_groups(parent: Any) -> list[str]:
    """The children of `parent`, if all are numbered groups of one kind, such as demo_0, demo_1."""
    stems = {re.sub(r"\d+$", "#", name) for name in parent}
    if len(stems) == 1 and stems.pop().endswith("#"):
        names = sorted(parent, key=natural)
        first = parent[names[0]]
        if isinstance(first, Mapping) and any(key(name) in NAMES["rewards"] for name in first):
            return names
    return []


def _group_sheet(parent: Any, groups: list[str]) -> Sheet:
    """One group for each episode, as in robomimic. Only the columns that are used are fetched."""
    first = parent[groups[0]]
    paths = {name: data.name[len(first.name) + 1 :] for name, data in _datasets(first, "")}
    rewards = next(name for name in first if key(name) in NAMES["rewards"])

    def read(names: Sequence[str]) -> dict[str, Array]:
        wanted = [name for name in (rewards, *names) if name in paths]
        episodes = (
            Episode(label, {n: _fetch(group[paths[n]]) for n in wanted if paths[n] in group})
            for label, group in zip(groups, map(parent.get, groups), strict=True)
        )
        columns = join_episodes(episodes, rewards)
        return {name: columns[name] for name in names}

    notes = [f"Each group of {parent.name!r} is an episode."]
    return Sheet("HDF5", list(dict.fromkeys([*paths, "episode_ids"])), read, notes)


def _datasets(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The datasets at or below `node`, in natural order, named like `observations.goal`."""
    if not isinstance(node, Mapping):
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
    if (path := Path(file.filename)).name == "main_data.hdf5":
        require_episodes(path.parent, numbers)
    for number in numbers:
        group = file[f"episode_{number}"]
        fields = [name for name in MINARI_FIELDS if name in group]
        found = (pair for name in fields for pair in _datasets(group[name], name))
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
    fields = ("observations", "actions", "rewards", "terminals")
    arrays = {name: _fetch(file[name]) for name in fields if name in file}
    last = _fetch(file["episode_terminals"]).reshape(-1) != 0
    terminals = arrays.pop("terminals", np.zeros(0)).reshape(-1) != 0
    if len(terminals) != len(last):
        raise ValueError("'terminals' and 'episode_terminals' differ in length: dump them again.")
    arrays |= {"terminations": last & terminals, "truncations": last & ~terminals}
    arrays["episode_ids"] = np.cumsum(last) - last
    early = int((terminals & ~last).sum())
    note = f"Ignored {early:,} `terminals` inside episodes: `episode_terminals` marks the ends."
    return sheet_of("d3rlpy 1", arrays, arrays.__getitem__, notes=[note] if early else [])
