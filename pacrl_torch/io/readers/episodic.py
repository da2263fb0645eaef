"""Files that are stored episode by episode, and Minari's folders."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .base import Sheet, array_sheet, require


class Episode(NamedTuple):
    """N steps. Arrays named `observations` or `observations.part` have N or N + 1 entries."""

    number: int
    arrays: dict[str, np.ndarray]


def episodic_sheet(format: str, episodes: Iterable[Episode]) -> Sheet:
    """Join episodes into one table, with next observations if the final one is stored."""
    parts: dict[str, list[np.ndarray]] = {}
    for number, arrays in episodes:
        if "rewards" not in arrays:
            raise ValueError(f"Episode {number} has no rewards: write the dataset again.")
        steps = len(arrays["rewards"])
        columns = {"episode_ids": np.full(steps, number)}
        for name, values in arrays.items():
            if name.startswith("observations") and len(values) == steps + 1:
                columns[name], columns[f"next_{name}"] = values[:-1], values[1:]
            elif len(values) == steps:
                columns[name] = values
            else:
                raise ValueError(
                    f"Episode {number} has {steps} rewards but {len(values)} of {name!r}: "
                    "write the dataset again."
                )
        if parts and columns.keys() != parts.keys():
            raise ValueError(f"Episode {number} is not laid out like the first: write it again.")
        for name, values in columns.items():
            parts.setdefault(name, []).append(values)
    if not parts:
        raise ValueError("The dataset is empty: it needs at least one episode.")
    return array_sheet(format, {name: np.concatenate(values) for name, values in parts.items()})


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
    """The episodes of Minari's Arrow and Parquet storage, whose last row is padding."""
    metadata = minari_metadata(folder)
    dataset = require("pyarrow.dataset", "arrow")
    numbers = sorted(int(child.name) for child in folder.iterdir() if child.name.isdigit())
    for number in numbers:
        table = dataset.dataset(
            folder / str(number),
            format=metadata.get("data_format", "arrow"),
            ignore_prefixes=["_", ".", "metadata.json"],
        ).to_table(["observations", "actions", "rewards", "terminations", "truncations"])
        while any(field.type.num_fields and hasattr(field.type, "names") for field in table.schema):
            table = table.flatten()
        arrays = {}
        for name in sorted(table.column_names):
            values = table[name].to_numpy()
            values = values if name.startswith("observations") else values[:-1]
            nested = values.dtype.kind == "O" and isinstance(values[0], np.ndarray)
            arrays[name] = np.stack(values) if nested else values
        yield Episode(number, arrays)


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
