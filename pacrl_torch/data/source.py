"""Data that is read in batches, perhaps by several processes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor

from .transitions import Transitions
from .vocabulary import Vocabulary


class TransitionStream(ABC):
    """Batches of whole units that can be read again and again, the same each time.

    Every batch carries ``episode_ids`` that mean the same in all batches and processes, and each
    unit appears in one batch of one process. Every process must get at least one batch.
    The attributes are those of `Transitions`; each process counts its own lost episodes.
    """

    vocabulary: Vocabulary | None = None
    lost_episodes: int = 0
    last_steps_dropped: bool = False

    @abstractmethod
    def __iter__(self) -> Iterator[Transitions]:
        """Yield this process's batches."""

    def total(self, tensor: Tensor) -> Tensor:
        """Return the sum of a tensor over all processes."""
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Return all processes' tensors joined along the first axis, whose sizes may differ."""
        return tensor
