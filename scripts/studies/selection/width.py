"""Does the score stay honest as observations widen? Every task here has a true error of 1."""

import numpy as np

from pacrl_torch.data.transitions import Transitions
from pacrl_torch.experiments.tables import markdown_table
from pacrl_torch.selection.select import select

KINDS = (
    "one column",
    "sine of one column",
    "product of two columns",
    "two columns among constants",
    "sum of all columns",
    "squared norm",
    "one-hot",
    "one-hot, some states rare",
    "noisy image",
)


def wide_logs(kind: str, width: int, rows: int, seed: int) -> Transitions:
    """Two actions, and rewards whose means have a mean square of 1, with noise of variance 1."""
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((rows, width), dtype=np.float32)
    if kind.startswith("one-hot"):
        odds = 1 / np.arange(1, width + 1) ** ("rare" in kind)
        states = generator.choice(width, rows, p=odds / odds.sum())
        x, means = states[:, None] == np.arange(width), generator.standard_normal(width)[states]
    elif kind == "noisy image":
        side, place = np.linspace(0, 1, int(width**0.5)), generator.random((2, rows, 1, 1))
        spot = np.exp(-((side - place[0]) ** 2 + (side[:, None] - place[1]) ** 2) / 0.05)
        x = (200 * spot + generator.integers(40, size=spot.shape)).astype(np.uint8)
        means = (np.sin(7 * place[0]) * np.cos(5 * place[1])).flatten()
    else:
        means = {
            "one column": x[:, 0],
            "sine of one column": np.sin(3 * x[:, 0]),
            "product of two columns": x[:, 0] * x[:, 1],
            "two columns among constants": np.sin(2 * x[:, 0]) * np.cos(x[:, 1]),
            "sum of all columns": x.sum(1),
            "squared norm": np.square(x).sum(1) - width,
        }[kind]
        if "constants" in kind:
            x[:, 2:] = 7
    return Transitions(
        observations=x,
        actions=generator.integers(2, size=rows),
        rewards=means / np.sqrt(np.mean(means**2)) + generator.standard_normal(rows),
        next_observations=x[generator.permutation(rows)],
        episode_ids=np.arange(rows),
    )


def score_of_zero(data: Transitions) -> list[float]:
    """The score of Q = 0, whose Bellman error is the mean squared reward, and its interval."""
    choice = select([np.zeros((2, len(data), 2))], data, gamma=0.9)
    return [float(choice.scores[0]), *choice.intervals[0].tolist()]


def width(seeds: int, widths: tuple[int, ...] = (16, 64, 65, 512, 513, 2048)) -> str:
    """Mean scores on 2,000 rows at each width; the mean interval, and how often it holds."""
    table = []
    for kind in KINDS:
        runs = [[score_of_zero(wide_logs(kind, d, 2000, s)) for s in range(seeds)] for d in widths]
        scores, lows, highs = np.moveaxis(np.array(runs), 2, 0)
        interval, held = f"{lows.mean():.2f} to {highs.mean():.2f}", (lows <= 1) & (highs >= 1)
        table.append([kind, *map("{:.2f}".format, scores.mean(1)), interval, f"{held.mean():.0%}"])
    return markdown_table(["mean reward", *(f"{d:,}" for d in widths), "interval", "held"], table)
