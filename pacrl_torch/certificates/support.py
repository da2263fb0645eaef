"""How far the logs cover a target policy."""

from dataclasses import asdict, dataclass
from typing import Any

from ..features.saveable import Saveable

NOTICEABLE = 0.005  # a smaller unseen share is not worth a sentence


@dataclass(frozen=True)
class Support(Saveable, name="support"):
    """Estimates, like all that is not in a certificate.

    Attributes:
        unseen: about the share of the policy's episodes that take a step unlike any in the logs.
        effective_episodes: about how many episodes of the policy itself the logs are worth.
        lacking: the (state, action, steps an episode) that the policy needs most and the logs
            lack. The state is None where states do not recur, and the action if it is continuous.
        markov: False if the logs show that the past tells more than the state does.
        discounted: whether ``unseen`` and ``lacking`` count step t as γ^t, as the value does.
    """

    unseen: float
    effective_episodes: float
    lacking: tuple[tuple[Any, Any, float], ...] = ()
    markov: bool = True
    discounted: bool = False

    def arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_dict(self) -> dict[str, Any]:
        """The fields, as plain values."""
        return asdict(self)

    @property
    def gaps(self) -> str | None:
        """What the logs lack, in words, if it is noticeable."""
        if self.unseen < NOTICEABLE:
            return None
        names = [
            ("its actions" if action is None else f"action {action!r}")
            + (" in some states" if state is None else f" in state {state!r}")
            for state, action, _ in self.lacking[:3]
        ]
        such = f", such as {', '.join(names)}" if names else ""
        share = f"{self.unseen:.0%}" + " (discounted)" * self.discounted
        return f"about {share} of its episodes take a step that the logs lack{such}"

    def __str__(self) -> str:
        count = self.effective_episodes
        worth = f"about {count:,.0f} episodes" if count >= 1.5 else "at most one episode"
        parts = [f"The logs are worth {worth} of the policy"]
        parts += [self.gaps] if self.gaps else []
        parts += [] if self.markov else ["the observations do not look like Markov states"]
        return "; ".join(parts) + "."
