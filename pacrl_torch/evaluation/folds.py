"""Split a sample into two folds of whole units: each is held out from what the other trains."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from ..bounds.mixing import forgetting_gap
from ..certificates.declarations import Declarations
from ..certificates.horizon import HORIZONS, NOISE
from ..certificates.sample import Sample
from ..data.episodes import Episodes
from ..data.splits import BLOCKS, blocks, fold_of

PILOT_BLOCKS = 4  # a given function needs no training: a small fold 0 only tunes the bet


def folds(sample: Sample, *, seed: int, pilot: int = 0) -> list[Sample]:
    """The folds that `split` gives. With ``pilot``, the first has only that many blocks."""
    if sample.declared.forgetting_time is not None:
        return _by_time(sample, pilot > 0)

    def fold(units: Tensor) -> Tensor:
        numbers = blocks(units, seed)
        return (numbers >= pilot).long() if pilot else fold_of(numbers)

    def part(number: int) -> Sample:
        def batches() -> Iterator[Episodes]:
            for episodes in sample.batches():
                if len(chosen := (fold(episodes.units) == number).nonzero().squeeze(1)):
                    yield episodes.select(chosen)

        lost = sample.lost[fold(sample.lost) == number]
        if sample.whole is None:
            return replace(sample, batches=batches, lost=lost)
        held = list(batches())
        return replace(sample, batches=lambda: held, whole=held[0] if held else None, lost=lost)

    return [part(0), part(1)]


def _by_time(sample: Sample, pilot: bool) -> list[Sample]:
    """Long trajectories that forget their past: the folds are their earlier and later parts.

    The units are windows in time order, each after a gap. A longer gap parts the two folds.
    If there are several trajectories, each begins with such a gap, since it may continue another.
    """
    declared, whole = sample.declared, sample.whole
    assert declared.forgetting_time is not None
    if whole is None or whole.terminated.any() or whole.data.unit_ids is not whole.data.episode_ids:
        raise ValueError(
            f"{declared.memory[0]} is for trajectories in memory that never terminate and have no "
            "group_ids or cluster_ids. Leave it out to treat each episode as an independent unit."
        )
    horizon, gap, drift = _spacing(declared, len(whole.data), 1 if pilot else 2)
    quarterings = math.ceil(math.log(100 * len(whole) / declared.delta, 4))
    junction = forgetting_gap(declared.forgetting_time, quarterings)
    junctions = min(len(whole), 2)
    usable = (whole.lengths - junctions * junction).clamp(min=0)
    early = usable * PILOT_BLOCKS // BLOCKS if pilot else usable // 2
    # Columns are folds, so that flattening lists the stretches in time order.
    begins = whole.starts + (junctions - 1) * junction
    starts = torch.stack([begins, begins + early + junction], 1)
    lengths = torch.stack([early, usable - early], 1)
    stride = gap + horizon
    counts = (lengths // stride).flatten()
    stretch = torch.repeat_interleave(counts)
    numbers = torch.arange(len(stretch), device=sample.device)
    windows = starts.flatten()[stretch] + (numbers - (counts.cumsum(0) - counts)[stretch]) * stride
    ids = numbers * BLOCKS + numbers * BLOCKS // max(len(numbers), 1)  # the last digit is a block

    def part(fold: int) -> Sample:
        some, own = lengths[:, fold] > 0, stretch % 2 == fold
        training, tested = [], []
        if some.any():
            training = [whole.cut(starts[some, fold], lengths[some, fold], whole.units[some])]
        if own.any():
            steps = torch.full_like(ids[own], horizon)
            tested = [whole.cut(windows[own] + gap, steps, ids[own])]
        return replace(
            sample,
            batches=lambda: training,
            whole=None,
            lost=sample.lost[:0],  # the claim is about the stationary distribution, not first rows
            dropped=False,
            windows=tested,
            drift=drift,
            spent=junctions * len(whole) * 4.0**-quarterings,
        )

    return [part(0), part(1)]


def _spacing(declared: Declarations, steps: int, tested: int) -> tuple[int, int, float]:
    """A window's steps, the gap before it, and the total variation that this gap leaves.

    They give the least expected bound from so many ``steps``, in so many ``tested`` folds.
    """
    assert declared.forgetting_time is not None
    confidence = -tested * math.log(min(declared.deltas.values()))

    def expected(spacing: tuple[int, int, float]) -> float:
        horizon, gap, drift = spacing
        kept = 1 - declared.gamma**horizon
        return (confidence * (gap + horizon) / steps + 2 * drift + NOISE / kept) / kept

    options = product([declared.horizon] if declared.horizon else HORIZONS, range(1, 16))
    time = declared.forgetting_time
    return min(((h, forgetting_gap(time, j), 4.0**-j) for h, j in options), key=expected)
