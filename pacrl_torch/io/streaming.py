"""`stream`: Parquet files of any size, read by one process or shared among several."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, distributed

from ..data.checks import check_count
from ..data.source import TransitionStream
from ..data.transitions import ANNOTATIONS, FIELDS, Transitions
from ..data.vocabulary import Vocabulary
from .assembly import assemble
from .batches import Dealer
from .loading import PARQUET, Paths, expand, naming, warn_of_doubts
from .logs import Report
from .options import Options
from .readers.parquet import Shards


def stream(
    paths: Paths,
    *,
    batch_rows: int | None = None,
    scratch: str | os.PathLike[str] | None = None,
    **options: Any,
) -> "ParquetStream":
    """Open Parquet logs that need not fit in memory. `evaluate` takes the result as its data.

    The files are read and checked once, here, and kept as batches of whole units in a temporary
    folder that goes with the stream. They need a column of episode ids; rows may be in any order.
    Under `torchrun`, every process makes the same call and gets its own share of the units.

    Args:
        paths: a file, a folder, a pattern or a list of them.
        batch_rows: about how many rows to hold at a time; by default 250,000, or fewer wide ones.
        scratch: where to make the temporary folder, which is about as large as the data in memory.
        options: those of `load`.
    """
    declared = Options(**options)
    if batch_rows is not None:
        check_count(batch_rows, "batch_rows")
    files = expand(paths)
    if others := [path for path in files if path.suffix.lower() not in PARQUET]:
        raise ValueError(f"{others[0]} is not Parquet: convert it, or read it with `load`.")
    if distributed.is_torchelastic_launched() and not distributed.is_initialized():
        distributed.init_process_group("gloo")
    opened = ParquetStream(files, declared, batch_rows, scratch)
    warn_of_doubts(opened.report)
    return opened


class ParquetStream(TransitionStream):
    """What `stream` returns. Its attributes are those of `Logs`; `report` covers all processes."""

    report: Report
    vocabulary: Vocabulary | None = None
    action_vocabulary: Vocabulary | None = None

    def __init__(
        self,
        paths: Sequence[Path],
        options: Options,
        batch_rows: int | None,
        scratch: str | os.PathLike[str] | None,
    ) -> None:
        shared = distributed.is_initialized()
        self.rank = distributed.get_rank() if shared else 0
        self.processes = distributed.get_world_size() if shared else 1
        self._folder = Path(tempfile.mkdtemp(prefix="pacrl-", dir=scratch))
        self.close = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._batches: list[Path] = []
        outcome: Report | str
        try:
            outcome = self._prepare(paths, options, batch_rows)
        except ValueError as error:
            outcome = str(error)
        except BaseException:
            self.close()
            raise
        # A fault that one process finds is raised by all, so that none waits for it.
        outcomes = self._from_all(outcome)
        if faults := [fault for fault in outcomes if isinstance(fault, str)]:
            self.close()
            raise ValueError(faults[0])
        self.report = reduce(add, outcomes)
        self.last_steps_dropped = self.report.last_steps_dropped

    def __len__(self) -> int:
        """The number of transitions, over all processes."""
        return self.report.transitions

    def __iter__(self) -> Iterator[Transitions]:
        for path in self._batches:
            fields = load_file(path)
            rows, lost = fields.pop("file_rows"), fields.pop("lost_siblings", None)
            if unusable := self.report.unusable_probabilities:  # perhaps in another batch
                fields.pop("action_probabilities", None)
            batch = Transitions(**fields, resets="as_logged")
            batch.unusable_probabilities = unusable
            batch.file_rows, batch.lost_siblings = rows, lost
            batch.action_vocabulary = self.action_vocabulary
            yield batch

    def total(self, tensor: Tensor) -> Tensor:
        if self.processes == 1:
            return tensor
        summed = tensor.detach().clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(summed)
        return summed

    def gather(self, tensor: Tensor) -> Tensor:
        if self.processes == 1:
            return tensor
        return torch.cat(self._from_all(tensor.detach().cpu().clone())).to(tensor.device)

    def _from_all(self, own: Any) -> list[Any]:
        everyone = [own] * self.processes
        if self.processes > 1:
            distributed.all_gather_object(everyone, own)
        return everyone

    def _prepare(self, paths: Sequence[Path], options: Options, batch_rows: int | None) -> Report:
        reports = []
        with naming(paths) as source:
            dealer = Dealer(Shards(paths), options, batch_rows, self._folder)
            for sheet in dealer.batches(self.rank, self.processes):
                batch = assemble(sheet, dealer.options, source)
                self._batches.append(self._folder / f"{len(self._batches)}.safetensors")
                fields = {name: getattr(batch, name) for name in FIELDS + ANNOTATIONS}
                present = {name: field for name, field in fields.items() if field is not None}
                self._batches[-1].write_bytes(save(present))  # a full disk is an OSError
                self.vocabulary, self.action_vocabulary = batch.vocabulary, batch.action_vocabulary
                self.lost_episodes += batch.lost_episodes
                reports.append(batch.report)
            if not reports:
                raise ValueError(f"Too few episodes for {self.processes} processes: start fewer.")
        return reduce(add, reports)
