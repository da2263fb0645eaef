"""`load`: from a file to transitions."""

import glob
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from pyarrow import ArrowException

from .assembly import assemble
from .columns import ColumnMap, natural
from .logs import Logs, Report
from .options import Droppable, Ends, EpisodeRule, MissingRewards, Options, Resets, Text
from .readers import arrays, episodic, parquet
from .readers.base import Sheet
from .readers.tables import dictionary_sheet, frame_library, frame_sheet
from .readers.text import csv_sheet, json_sheet, read_text

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]
CSV = (".csv", ".tsv", ".tab", ".txt")
JSON = (".jsonl", ".ndjson", ".json")
PARQUET = parquet.SUFFIXES
HDF5 = (".h5", ".hdf5", ".hdf")


def load(
    path: Paths | Any,
    *,
    columns: ColumnMap | None = None,
    ends: Ends | None = None,
    time_limit: int | None = None,
    episodes: EpisodeRule | None = None,
    resets: Resets | None = None,
    late_rewards: bool = False,
    missing_rewards: MissingRewards | None = None,
    drop: Sequence[Droppable] = (),
    time_format: str | None = None,
    text: Text = (),
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Logs:
    """Read logged steps. `print(data.report)` says what was read, derived and left out.

    Args:
        path: a CSV, TSV, JSON Lines, `.npz` or HDF5 (D4RL, d3rlpy) file; a Minari dataset's
            folder; or Parquet, as a file, a folder, a pattern or a list of shards. Or a table in
            memory: a pandas or polars frame, or a dictionary of arrays.
        columns: from a field to its column, for names that are not the usual ones:
            `{"rewards": "profit", "observations": ["age", "lab_*"]}`. None leaves a field out.
        ends: how episodes ended, where the file has only `done` or no flags at all.
        time_limit: the alternative to `ends`: episodes of this many steps were truncated, and
            shorter ones terminated.
        episodes: what one episode is: each of the "rows"; "chains" of rows that continue one
            another; "blocks" of adjacent rows with one id; or all rows with one of the "ids".
        resets: when the environment was reset: on the "next_step", in a row of its own; on the
            "same_step", in place of the final observation; only "at_truncation" or
            "after_last_flag", so that rows after a termination are no steps; or "as_logged".
        late_rewards: whether a row's reward belongs to the step into it.
        missing_rewards: the number that a blank reward stands for, or "truncate" to end the
            episode's log there.
        drop: what may be left out: "padding", a buffer's unused rows of zeros; "last_rewards",
            the rewards of last rows that are no transition.
        time_format: of the column of times, for `strptime`, where it is ambiguous or unusual.
        text: columns that hold names though some look like numbers. A mapping from a column to
            its names also fixes their codes, as a prior that is carried between files needs.
        decimal: "." or ",", for a file whose numbers all look like 1,234.
        encoding: of a text file, by Python's name for it.

    Returns:
        `Transitions`, episode by episode, with `report`, `vocabulary` and `action_vocabulary`.

    Raises:
        ValueError: if the file is malformed or ambiguous, naming the row or field and the remedy.
    """
    options = Options(**{name: value for name, value in locals().items() if name != "path"})
    if isinstance(path, Mapping):
        data = assemble(dictionary_sheet(path), options, "the dictionary")
    elif frame_library(path):
        data = assemble(frame_sheet(path), options, "the frame")
    else:
        paths = expand(path)
        with naming(paths) as source, open_sheet(paths, options) as sheet:
            data = assemble(sheet, options, source)
    warn_of_doubts(data.report)
    return data


def expand(paths: Paths) -> list[Path]:
    """The files that paths, folders of Parquet shards and patterns stand for, each sorted."""
    several = isinstance(paths, Iterable) and not isinstance(paths, str | Mapping)
    found: list[Path] = []
    for given in paths if several and not frame_library(paths) else [paths]:  # type: ignore[union-attr]
        if not isinstance(given, str | PathLike):
            raise ValueError(
                f"Got a {type(given).__name__}, not a path. `load` also takes one pandas or polars "
                "frame, or a dictionary of arrays."
            )
        path = Path(given).expanduser()
        if path.is_dir() and not episodic.minari_folder(path):
            if not (matches := parquet.shards_in(path)):
                raise ValueError(f"{path} holds no Parquet shards or Minari dataset: name a file.")
        elif path.exists():
            matches = [path]
        elif not (matches := [Path(match) for match in glob.glob(str(path))]):  # noqa: PTH207
            raise ValueError(f"{path} does not exist: check the path, which must be local.")
        found += sorted(matches, key=lambda match: natural(str(match)))
    if not found or len({path.resolve() for path in found}) < len(found):
        raise ValueError("Give at least one file, and each only once.")
    return found


@contextmanager
def naming(paths: Sequence[Path]) -> Iterator[str]:
    """Put the file's name in front of every error."""
    source = str(paths[0]) + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
    try:
        yield source
    except (ValueError, OSError, EOFError, ArrowException) as error:
        raise ValueError(f"{source}: {error}") from error


def warn_of_doubts(report: Report) -> None:
    """Warn, at the user's call, of what was assumed."""
    for doubt in report.doubts:
        warnings.warn(f"{report.source}: {doubt}", stacklevel=3)


@contextmanager
def open_sheet(paths: list[Path], options: Options) -> Iterator[Sheet]:
    """Open a file, or Parquet shards, with the reader that its name calls for."""
    path = paths[0]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if len(paths) > 1 and any(path.suffix.lower() not in PARQUET for path in paths):
        raise ValueError("Only Parquet can be read from several files: join the others first.")
    if path.is_file() and path.stat().st_size == 0:
        raise ValueError("The file is empty: it needs at least one row.")
    if folder := episodic.minari_folder(path):
        if (folder / "main_data.hdf5").is_file():
            episodic.minari_metadata(folder)
            with arrays.open_hdf5(folder / "main_data.hdf5") as sheet:
                yield sheet
        else:
            yield episodic.episodic_sheet("Minari", episodic.arrow_episodes(folder))
    elif suffix == ".npz" or suffix in HDF5:
        with arrays.open_npz(path) if suffix == ".npz" else arrays.open_hdf5(path) as sheet:
            yield sheet
    elif suffix in CSV + JSON:
        read = csv_sheet if suffix in CSV else json_sheet
        yield read(read_text(path, options.encoding), options.columns or {})
    elif suffix in PARQUET:
        yield parquet.Shards(paths).sheet()
    else:
        known = ", ".join((*CSV, *JSON, *PARQUET, ".npz", *HDF5))
        raise ValueError(f"This kind of file is not read. Save it as one of {known}.")
