"""What a run shows: TensorBoard scalars, figures, text and hyperparameters."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from hydra.core.hydra_config import HydraConfig
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from omegaconf import DictConfig
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from pacrl_torch.experiments.config import plain
from pacrl_torch.experiments.directory import flatten


def new_figure(width: float = 6.0, height: float = 4.0) -> Figure:
    """A figure, in inches, that needs no screen and touches none of pyplot's global state."""
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


class Board:
    """One run's TensorBoard events and ``figures/`` folder. Use it in a ``with`` block."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._steps: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if "writer" in vars(self):
            self.writer.close()

    @cached_property
    def writer(self) -> SummaryWriter:
        """Opened on first use, so that a run which is refused leaves no event file."""
        return SummaryWriter(str(self.directory), flush_secs=5)

    def scalars(self, values: Mapping[str, float | None], *, step: int | None = None) -> None:
        """Log each value that is not None. Without ``step``, every tag counts its own steps."""
        for tag, value in values.items():
            if value is not None:
                self.writer.add_scalar(tag, value, self._steps[tag] if step is None else step)
                self._steps[tag] += 1

    def chart(self, title: str, tags: Sequence[str]) -> None:
        """Draw the tags together under Custom Scalars. TensorBoard keeps one such chart a run."""
        self.writer.add_custom_scalars({"summary": {title: ["Multiline", list(tags)]}})

    def figure(self, name: str, figure: Figure) -> None:
        """Render once, into both ``figures/<name>.png`` and TensorBoard's Images."""
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        pixels = np.asarray(canvas.buffer_rgba())
        (self.directory / "figures").mkdir(exist_ok=True)
        imsave(self.directory / "figures" / f"{name}.png", pixels)
        self.writer.add_image(name, pixels[..., :3], dataformats="HWC")

    def text(self, name: str, text: str) -> None:
        """Show ``text`` as it is: TensorBoard reads Markdown, so it goes in a code block."""
        self.writer.add_text(name, textwrap.indent(text, "    ", lambda line: True))

    def hparams(self, config: DictConfig, metrics: Mapping[str, float | None]) -> None:
        """Log the chosen options and their keys against the run's final ``metrics``."""
        choices = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
        entries = {group: option for group, option in choices.items() if group in config}
        entries |= flatten(plain(config))
        settings = {key: _simple(value) for key, value in entries.items() if not key.endswith("_")}
        known = {tag: value for tag, value in metrics.items() if value is not None}
        # add_hparams would start a second event file, after which TensorBoard ignores the first.
        assert self.writer.file_writer is not None
        for summary in hparams(settings, known):
            self.writer.file_writer.add_summary(summary)
        self.scalars(known)


def _simple(value: Any) -> bool | int | float | str:
    return value if isinstance(value, bool | int | float | str) else str(value)
