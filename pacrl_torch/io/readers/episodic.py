"""Files that are stored episode by episode, and Minari's folders."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..columns import natural
from ..conversion import as_column
from .base import Sheet, intact, sheet_of
from .tables import table_columns

MINARI_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


class Episode(NamedTuple):
    """An episode's arrays, by name."""

    label: int | str
    arrays: dict[str, np.ndarray]


def join_episodes(episodes: Iterable[Episode], rewards: str = "rewards") -> dict[str, np.ndarray]:
    """One array for each name, and `episode_ids`. An episode has as many steps as rewards."""
    parts: dict[str, list[np.ndarray]] = {}
    for number, (label, arrays) in enumerate(episodes):
        if rewards not in arrays:
            raise ValueError(f"Episode {label!r} has no rewards: write the dataset again.")
        if not (steps := len(arrays[rewards])):
            continue
        arrays = {
            "episode_ids": np.full(steps, label if isinstance(label, int) else number)
        } | arrays
        if not parts:
            first = label
        elif odd := arrays.keys() ^ parts.keys():
            final = all(name.startswith("next_") for name in odd)
            what = "its final observation" if final else ", ".join(map(repr, sorted(odd)))
            raise ValueError(
                f"Episode {first if odd <= arrays.keys() else label!r} lacks {what}, which others "
                "have. Write the dataset again, with the same arrays in each episode."
            )
        for name, values in arrays.items():
            if values.shape[:1] != (steps,):
                raise ValueError(
                    f"Episode {label!r} has {steps} rewards, but its {name!r} has the shape "
                    f"{values.shape}. Store one entry a step, and final observations in `next_obs`."
                )
            parts.setdefault(name, []).append(values)
    if not parts:
        raise ValueError("The dataset is empty: it needs at least one episode.")
    return {name: np.concatenate(values) for name, values in parts.items()}


def _with_successors(episode: Episode) -> Episode:
    """N + 1 observations also give the next ones."""
    arrays = dict(episode.arrays)
    for name, values in episode.arrays.items():
        if name.startswith("observations") and len(values) == len(arrays.get("rewards", ())) + 1:
            arrays[name], arrays[f"next_{name}"] = values[:-1], values[1:]
    return Episode(episode.label, arrays)


def episodic_sheet(format: str, episodes: Iterable[Episode]) -> Sheet:
    """Episodes with Minari's names for their arrays, or for the parts of those, as one table."""
    table = join_episodes(map(_with_successors, episodes))
    notes = []
    for field in ("observations", "next_observations", "actions"):
        names = [name for name in table if name.startswith(f"{field}.")]
        numbered = [name for name in names if name.removeprefix(f"{field}.").isdigit()]
        # Columns are recognised as a whole if all are numbered or, for observations, none is.
        if numbered == names or not (numbered or field == "actions"):
            continue
        if numbered:
            table |= {f"{field}.{index}": table.pop(name) for index, name in enumerate(names)}
        else:
            table |= {f"{field}_{index}": table[name] for index, name in enumerate(names)}
        notes.append(f"The {field} are numbered in this order: {', '.join(names)}.")
    return sheet_of(format, table, table.get, notes=notes)


def minari_folder(path: Path) -> Path | None:
    """The folder that holds a Minari dataset's metadata, if `path` is it or its parent."""
    for folder in (path / "data", path):
        if (folder / "main_data.hdf5").is_file() or (folder / "0" / "metadata.json").is_file():
            return folder
    return None


def minari_metadata(folder: Path) -> dict[str, Any]:
    """Read `metadata.json`, and refuse images, which Minari stores as JPEG."""
    path = folder / "metadata.json"
    metadata: dict[str, Any] = json.loads(path.read_text("utf-8")) if path.is_file() else {}
    if metadata.get("jpeg_encoding", True) and _has_images(metadata.get("observation_space")):
        raise ValueError("The observations are JPEG images: store their features instead.")
    return metadata


def arrow_episodes(folder: Path) -> Iterator[Episode]:
    """The episodes of Minari's Arrow and Parquet storage, which pads them to N + 1 rows."""
    from pyarrow import dataset  # slow to import

    metadata = minari_metadata(folder)
    numbers = sorted(int(child.name) for child in folder.iterdir() if child.name.isdigit())
    require_episodes(folder, numbers)
    for number in numbers:
        with intact("Minari dataset"):
            table = dataset.dataset(
                folder / str(number),
                format=metadata.get("data_format", "arrow"),
                ignore_prefixes=["_", ".", "metadata.json"],
            ).to_table(list(MINARI_FIELDS))
        steps = minari_metadata(folder / str(number)).get("total_steps", len(table) - 1)
        if len(table) - steps not in (0, 1):
            raise ValueError(f"Episode {number} has lost some of its {steps} steps: copy it again.")
        columns, arrays = table_columns(table), {}
        for name in sorted(columns, key=lambda name: list(map(natural, name.split(".")))):
            stop = None if name.startswith("observations") else steps
            arrays[name] = as_column(name, columns[name][:stop]).values
        yield Episode(number, arrays)


def require_episodes(folder: Path, numbers: Sequence[int]) -> None:
    """Refuse a Minari dataset that has fewer episodes than its metadata counts."""
    if len(numbers) < (total := minari_metadata(folder).get("total_episodes", 0)):
        raise ValueError(
            f"metadata.json counts {total:,} episodes, but {len(numbers):,} are stored. Copy the "
            "dataset again or, if some were removed on purpose, correct its total_episodes."
        )


def _has_images(space: Any) -> bool:
    """Minari's rule: a uint8 box from 0 to 255, of two or three axes, at least 32 by 32."""
    if isinstance(space, str):
        return space.startswith("{") and _has_images(json.loads(space))
    if not isinstance(space, dict):
        return False
    if space.get("type") == "Box":
        shape = space["shape"]
        large = len(shape) in (2, 3) and min(shape[:2]) >= 32 and space["dtype"] == "uint8"
        return large and np.max(space["low"]) == 0 and np.min(space["high"]) == 255
    parts = space.get("subspaces", ())
    return any(map(_has_images, parts.values() if isinstance(parts, dict) else parts))
