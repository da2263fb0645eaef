"""Any Gymnasium environment as a domain."""

from contextlib import closing
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from ..data.transitions import Transitions
from ..io.collection import Policy, collect, make_environment
from .logs import Declared


@dataclass(kw_only=True)
class GymEpisodes(Declared):
    """Episodes of a policy in a registered environment.

    Attributes:
        id: as for `gymnasium.make`; "package:Name-v0" imports the package first.
        options: further keywords for `gymnasium.make`.
        policy: "module:function", from an observation to an action. None acts at random.
        episodes, max_steps: as for `collect`.
    """

    id: str
    options: dict[str, Any] | None = None
    policy: str | None = None
    episodes: int = 2000
    max_steps: int | None = None

    def load(self, *, seed: int = 0) -> Transitions:
        """Collect the episodes, and print how many steps they took."""
        policy = self._policy()
        with closing(make_environment(self.id, **(self.options or {}))) as env:
            data = collect(env, policy, episodes=self.episodes, max_steps=self.max_steps, seed=seed)
        print(
            f"{self.id} under {self.policy or 'random actions'}: {len(data):,} transitions in "
            f"{self.episodes:,} episodes, of which {int(data.terminations.sum()):,} terminated"
        )
        return data

    def _policy(self) -> Policy | None:
        try:
            found = None if self.policy is None else resolve_name(self.policy)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"policy: {error}. Name an importable module:function.") from None
        if found is not None and not callable(found):
            raise ValueError(f"policy {self.policy!r} cannot be called. Name a module:function.")
        return found
