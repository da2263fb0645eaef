"""A parameter confined to [0, 1] that can rest on either end."""

import torch
from torch import Tensor, nn


class UnitInterval(nn.Module):
    """A trainable λ in [0, 1] that turns any optimiser into a projected one.

    A sigmoid never reaches the ends, and a plain clamp has no gradient once it has passed them.
    Here a step that leaves the interval is undone when the value is next read, and on an end only
    a gradient that leads back inside is passed on. The parameter itself runs from 0 to ``length``,
    which a loss may choose so that λ's curvature is like that of its other parameters.
    """

    def __init__(self, value: float, *, length: float = 1.0) -> None:
        super().__init__()
        self.length = length
        self.position = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.assign(value)
        self._hooked_id = 0

    def assign(self, value: float) -> None:
        """Move to a given point."""
        if not 0 <= value <= 1:
            raise ValueError(f"lam must lie in [0, 1], not {value}.")
        with torch.no_grad():
            self.position.fill_(value * self.length)

    def forward(self) -> Tensor:
        self.position.data.clamp_(0, self.length)
        # A hook sees the gradient summed over all reads. Copies of a module lose their hooks.
        if self.position.requires_grad and self._hooked_id != id(self.position):
            self.position.register_hook(self._inward)
            self._hooked_id = id(self.position)
        return self.position / self.length

    def _inward(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        position = self.position.detach()
        outward = (position <= 0) & (gradient > 0) | (position >= self.length) & (gradient < 0)
        return gradient.masked_fill(outward, 0)
