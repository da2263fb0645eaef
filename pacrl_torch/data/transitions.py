"""The record that every function of the library reads."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .checks import as_numbers
from .ids import id_numbers
from .probabilities import check_probabilities, of_logged_actions
from .resets import check_resets
from .vocabulary import Vocabulary

FIELDS = (
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminations",
    "truncations",
    "episode_ids",
    "group_ids",
    "cluster_ids",
    "action_probabilities",
)
# What a reader of files adds to each row.
ANNOTATIONS = ("file_rows", "lost_siblings", "closed")


class Transitions:
    """A batch of n logged steps. Arrays may be NumPy, torch or lists; they are kept as tensors.

    Args:
        observations: (n, ...) the state before each step.
        rewards: (n,) the reward of each step.
        next_observations: (n, ...) the state after each step.
        actions: (n, ...), needed only for action values.
        terminations: (n,) true where the task itself ended, so that no reward follows.
        truncations: (n,) true where the log stopped although the task would have gone on.
            A row with both flags is a termination.
        episode_ids: (n,) numbers or text. Rows with one id are one trajectory, in order, and
            trajectories are independent unless they share a cluster. ``arange(n)`` declares
            independent rows.
        group_ids: (n,) episodes with one id are independent rollouts from a first state that was
            drawn once for all of them.
        cluster_ids: (n,) episodes with one id may depend on one another, as a patient's do. The
            cluster is then the independent unit, and each has the same weight. A group must lie
            within a cluster, and its rollouts are then treated like the cluster's other episodes.
        action_probabilities: the logging policy's, for evaluating another policy: (n,) for the
            logged action, a density if actions are continuous; or (n, actions) for every action.
        resets: rows that only reset the environment, a reset stored as a next observation, and
            a termination flag that stays on are refused. "as_logged" vouches that there are none;
            `load` takes a dictionary of the arrays, and has values that repair each.

    Attributes:
        file_rows: (n,) the row of the file that each transition came from, for error messages.
        closed: (n,) without episode ids, the rows that are never joined to the next, such as the
            last of a run.
        vocabulary, action_vocabulary: the names of text-valued states and actions, from a file.
        lost_episodes: episodes that a file began but that hold no whole transition. A certificate
            counts them at their worst, since leaving them out would bias the first states. A group
            or cluster counts here once, and only if it lost all of its episodes.
        lost_siblings: (n,) how many episodes each row's group or cluster lost, if any did.
        last_steps_dropped: whether truncated episodes lost their last step, for want of a final
            observation. Declarations about visited states count that step at its worst.
        unusable_probabilities: why the probabilities that a file or some parts held were left
            out. Only evaluating another policy needs them, and raises this as its error.
    """

    observations: Tensor
    actions: Tensor | None
    rewards: Tensor
    next_observations: Tensor
    terminations: Tensor
    truncations: Tensor
    episode_ids: Tensor | None
    group_ids: Tensor | None
    cluster_ids: Tensor | None
    action_probabilities: Tensor | None
    unusable_probabilities: str | None = None
    file_rows: Tensor | None = None
    lost_siblings: Tensor | None = None
    closed: Tensor | None = None
    vocabulary: Vocabulary | None = None
    action_vocabulary: Vocabulary | None = None
    lost_episodes: int = 0
    last_steps_dropped: bool = False
    resets: Literal["as_logged"] | None = None

    def __init__(
        self,
        *,
        observations: Any,
        rewards: Any,
        next_observations: Any,
        actions: Any = None,
        terminations: Any = None,
        truncations: Any = None,
        episode_ids: Any = None,
        group_ids: Any = None,
        cluster_ids: Any = None,
        action_probabilities: Any = None,
        resets: Any = None,
    ) -> None:
        if resets not in (None, "as_logged"):
            raise ValueError(
                f"resets is {resets!r}. Transitions takes only 'as_logged'; to repair the rows, "
                "pass it to load, with a dictionary of the arrays in place of a path."
            )
        self.rewards = _column(_numbers(rewards, "rewards"), "rewards").double()
        if len(self) == 0:
            raise ValueError("rewards is empty. Pass at least one transition.")
        before = _numbers(observations, "observations")
        after = _numbers(next_observations, "next_observations")
        common = torch.promote_types(before.dtype, after.dtype)
        self.observations, self.next_observations = before.to(common), after.to(common)
        self.actions = None if actions is None else _numbers(actions, "actions")
        self.terminations = _flags(terminations, "terminations", len(self))
        self.truncations = _flags(truncations, "truncations", len(self))
        self.episode_ids = _ids(episode_ids, "episode_ids")
        self.group_ids = _ids(group_ids, "group_ids")
        self.cluster_ids = _ids(cluster_ids, "cluster_ids")
        self.action_probabilities = None
        if action_probabilities is not None:
            self.action_probabilities = _numbers(action_probabilities, "action_probabilities")
        for name in FIELDS:
            field = getattr(self, name)
            if field is None:
                continue
            if field.shape[:1] != (len(self),):
                raise ValueError(
                    f"{name} has shape {tuple(field.shape)}, but rewards has {len(self)} rows. "
                    "Give every array one row for each transition."
                )
            setattr(self, name, field.to(before.device))
        if before.shape != after.shape:
            raise ValueError(
                f"observations has shape {tuple(before.shape)} and next_observations "
                f"{tuple(after.shape)}. Give both the same coordinates."
            )
        if self.action_probabilities is not None:
            self.action_probabilities = check_probabilities(self.action_probabilities, self.actions)
        self.resets = resets
        if resets is None:
            check_resets(self)

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Transitions({len(self)} rows, observations {tuple(self.observations.shape[1:])})"

    @property
    def unit_ids(self) -> Tensor | None:
        """(n,) the ids that declare independent units: of clusters, else groups, else episodes."""
        declared = (self.cluster_ids, self.group_ids, self.episode_ids)
        return next((ids for ids in declared if ids is not None), None)

    def logged_probabilities(self) -> Tensor | None:
        """(n,) the probability or density of each logged action; None if none were logged.

        Raises:
            ValueError: if some were logged, but they cannot be used.
        """
        if self.unusable_probabilities:
            raise ValueError(self.unusable_probabilities)
        if self.action_probabilities is None or self.actions is None:
            return None
        return of_logged_actions(self.action_probabilities, self.actions)

    def __getitem__(self, rows: Any) -> "Transitions":
        """Select rows by a slice, a mask or indices."""
        index = [int(rows)] if _is_one_index(rows) else rows
        return self._map(lambda name: getattr(self, name)[index])

    def take(self, rows: Tensor) -> "Transitions":
        """The rows at some non-negative positions, which is quicker than indexing."""
        return self._map(lambda name: getattr(self, name).index_select(0, rows))

    def to(self, device: torch.device | str | None) -> "Transitions":
        """Return the same rows on a device."""
        return self._map(lambda name: getattr(self, name).to(device=device))

    @staticmethod
    def concatenate(parts: Sequence["Transitions"]) -> "Transitions":
        """Join batches. Ids are kept as they are, so equal ids in two parts are one episode."""
        names = [name for name in FIELDS if name != "action_probabilities"]
        for name in names:
            if len({getattr(part, name) is None for part in parts}) != 1:
                raise ValueError(f"Give {name} in all of the parts, or in none.")
        if len({(part.vocabulary, part.action_vocabulary) for part in parts}) != 1:
            raise ValueError(
                "The parts code their text states or actions differently. Load them together."
            )
        whole = parts[0]._map(
            lambda name: torch.cat([getattr(part, name) for part in parts]), names
        )
        whole.action_probabilities, whole.unusable_probabilities = _join_probabilities(parts)
        if any(part.lost_siblings is not None for part in parts):
            counts = (
                part.terminations * 0 if part.lost_siblings is None else part.lost_siblings
                for part in parts
            )
            whole.lost_siblings = torch.cat(list(counts))
        whole.lost_episodes = sum(part.lost_episodes for part in parts)
        whole.last_steps_dropped = any(part.last_steps_dropped for part in parts)
        if any(part.resets is None for part in parts):
            whole.resets = None
            check_resets(whole)
        return whole

    def _map(
        self, field: Callable[[str], Tensor], names: Sequence[str] = FIELDS + ANNOTATIONS
    ) -> "Transitions":
        """Rebuild from fields that are already checked."""
        mapped = object.__new__(Transitions)
        for name in names:
            setattr(mapped, name, None if getattr(self, name) is None else field(name))
        mapped.vocabulary, mapped.lost_episodes = self.vocabulary, self.lost_episodes
        mapped.last_steps_dropped, mapped.resets = self.last_steps_dropped, self.resets
        mapped.action_vocabulary = self.action_vocabulary
        mapped.unusable_probabilities = self.unusable_probabilities
        return mapped


def _join_probabilities(parts: Sequence[Transitions]) -> tuple[Tensor | None, str | None]:
    """The probabilities of all parts, in the fullest form that all have; or why there are none."""
    tables = [part.action_probabilities for part in parts if part.action_probabilities is not None]
    if len(tables) < len(parts):
        mixed = "Give action_probabilities in all of the parts, or in none." if tables else None
        return None, next(filter(None, (part.unusable_probabilities for part in parts)), mixed)
    if len({table.shape[1:] for table in tables}) > 1:
        tables = [each for part in parts if (each := part.logged_probabilities()) is not None]
    return torch.cat(tables), None


def _is_one_index(rows: Any) -> bool:
    return isinstance(rows, Integral) or (isinstance(rows, Tensor | np.ndarray) and rows.ndim == 0)


def _numbers(values: Any, name: str) -> Tensor:
    _refuse_masked(values, name)
    return as_numbers(values, name)


def _refuse_masked(values: Any, name: str) -> None:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        row = np.argwhere(np.atleast_1d(values.mask))[0, 0]
        raise ValueError(
            f"{name} is masked in row {row}. Fill it in, or leave out that row and the rest of "
            "its episode from every array."
        )


def _column(values: Tensor, name: str) -> Tensor:
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} has shape {tuple(values.shape)}. Give one value for each row.")
    return values.reshape(-1)


def _flags(values: Any, name: str, rows: int) -> Tensor:
    if values is None:
        return torch.zeros(rows, dtype=torch.bool)
    flags = _column(_numbers(values, name), name)
    if flags.dtype != torch.bool and (odd := (flags != 0) & (flags != 1)).any():
        row = int(odd.nonzero()[0])
        raise ValueError(f"{name} is {flags[row].item()} in row {row}. Use only 0 and 1.")
    return flags.bool()


def _ids(values: Any, name: str) -> Tensor | None:
    if values is None:
        return None
    if isinstance(values, Tensor) and not values.is_floating_point():
        return _column(values.long(), name)
    _refuse_masked(values, name)
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if isinstance(values, list | tuple) and array.dtype.kind not in "biu":
        array = np.asarray(values, dtype=object)  # NumPy would round long numbers, and spell NaN
    return _column(torch.tensor(id_numbers(array.reshape(-1), name)).reshape(array.shape), name)
