"""`collect`: from a Gymnasium environment to transitions."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from enum import Enum
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..data.checks import check_count
from ..data.transitions import Transitions
from .columns import natural

if TYPE_CHECKING:
    from gymnasium import Env, Space
    from gymnasium.vector import VectorEnv

Policy = Callable[[Any], Any]
MAX_EPISODE_STEPS = 100_000


class Step(NamedTuple):
    """One row of `Transitions`."""

    episode_ids: int
    observations: np.ndarray
    actions: np.ndarray
    rewards: float
    next_observations: np.ndarray
    terminations: bool
    truncations: bool


def collect(
    env: "Env | VectorEnv | str",
    policy: Policy | None = None,
    *,
    episodes: int,
    max_steps: int | None = None,
    seed: int = 0,
) -> Transitions:
    """Run a policy for a number of whole episodes.

    A vector environment gives the episodes that its copies *start* first, an equal share each:
    keeping those that finish first would favour short ones. Every autoreset mode is handled, so
    that no row leads from one episode into the next and each final observation is the true one.

    Args:
        env: an environment, single or vector, or the id of one.
        policy: from what the environment returns (a batch, if it is a vector) to what its `step`
            takes; tensors are converted. By default, actions are sampled from the action space.
        episodes: how many to return.
        max_steps: truncates episodes at this length. Needed if they may never end.
        seed: of the environment and of the default policy.

    Returns:
        Transitions with episode ids. Tuples and dictionaries are joined into one vector, keys in
        the order in which `load` reads Minari: sorted, with x2 before x10. A `OneOf` value becomes
        its index and its numbers, padded with zeros.

    Example:
        >>> data = collect("CartPole-v1", lambda observation: 0, episodes=3, max_steps=5)
        >>> data.episode_ids.tolist()
        [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2]
    """
    import gymnasium

    check_count(episodes, "episodes")
    if max_steps is not None:
        check_count(max_steps, "max_steps")
    with ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(closing(make_environment(env)))
        walk = _walk_single
        if isinstance(env, gymnasium.vector.VectorEnv):
            stack.enter_context(_keeping_final_observations(env, seed))
            walk = _walk_vector
        act = _actor(policy, env.action_space, seed)
        steps = sorted(walk(env, act, episodes, max_steps, seed), key=itemgetter(0))
    columns = map(np.array, zip(*steps, strict=True))
    return Transitions(**dict(zip(Step._fields, columns, strict=True)), resets="as_logged")


def make_environment(name: str, **options: Any) -> "Env":
    """`gymnasium.make`, with a `ValueError` for an unknown id or option."""
    import gymnasium

    try:
        return gymnasium.make(name, **options)
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from None


def _actor(policy: Policy | None, space: "Space", seed: int) -> Policy:
    if policy is None:
        own = deepcopy(space)
        # Under the environment's own seed, actions would share their random numbers with it.
        own.seed(int(np.random.default_rng([seed, 1]).integers(2**31)))
        return lambda observation: own.sample()

    def act(observation: Any) -> Any:
        with torch.no_grad():
            action = policy(observation)
        return action.cpu().numpy()[()] if isinstance(action, torch.Tensor) else action

    return act


def _flat(value: Any, space: "Space") -> np.ndarray:
    """A copy of one observation or action as an array. Discrete values stay integers."""
    from gymnasium import spaces

    if isinstance(space, spaces.OneOf):
        index, chosen = value
        part = _flat(chosen, space[index]).reshape(-1)
        return np.concatenate([[index], np.pad(part, (0, _size(space) - 1 - len(part)))])
    if isinstance(space, spaces.Dict):
        keys: Iterable[Any] = sorted(space.spaces, key=lambda key: natural(str(key)))
    elif isinstance(space, spaces.Tuple):
        keys = range(len(space))
    elif space.shape is None:
        raise ValueError(f"{space} has no fixed shape: wrap the environment to give it one.")
    else:
        return np.array(value, dtype=space.dtype).reshape(space.shape)
    return np.concatenate([_flat(value[key], space[key]).reshape(-1) for key in keys])


def _size(space: "Space") -> int:
    """How many numbers `_flat` gives. A `OneOf` takes an index and room for its widest choice."""
    from gymnasium import spaces

    if isinstance(space, spaces.OneOf):
        return 1 + max(map(_size, space.spaces))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_size, space.values() if isinstance(space, spaces.Dict) else space))
    return math.prod(space.shape or ())


def _autoreset_mode(env: "VectorEnv") -> str:
    """An instance's own mode comes first: Gymnasium 1.1 and 1.2 share `metadata` among them."""
    mode = (env.metadata | vars(env.unwrapped)).get("autoreset_mode", "NextStep")
    return mode.value if isinstance(mode, Enum) else mode


@contextmanager
def _keeping_final_observations(env: "VectorEnv", seed: int) -> Iterator[None]:
    """Same-step autoreset passes on a final observation uncopied, after the reset.

    An environment that resets its array in place has overwritten it by then. Copies in this
    process are wrapped to prevent that. Those in other processes cannot be, so a spare is tried.
    """
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
    from gymnasium.wrappers import TransformObservation

    base, same_step = env.unwrapped, _autoreset_mode(env) == "SameStep"
    if same_step and isinstance(base, AsyncVectorEnv):
        with closing(base.env_fns[0]()) as spare:
            _require_no_overwriting(spare, seed)
    with ExitStack() as restore:
        if same_step and isinstance(base, SyncVectorEnv):
            restore.callback(setattr, base, "envs", base.envs)
            base.envs = [TransformObservation(each, deepcopy, None) for each in base.envs]
        yield


def _require_no_overwriting(env: "Env", seed: int) -> None:
    act = _actor(None, env.action_space, seed)
    observation, _ = env.reset(seed=seed)
    for steps in (1, 2, 4, 8, 16, 32):
        for _ in range(steps):
            observation, _, terminated, truncated, _ = env.step(act(observation))
            if terminated or truncated:
                break
        kept = _flat(observation, env.observation_space)
        env.reset()
        if not np.array_equal(kept, _flat(observation, env.observation_space), equal_nan=True):
            raise ValueError(
                "The environment's reset overwrites its last observation, so same-step autoreset "
                "loses it. Pass autoreset_mode='NextStep' to the vector environment, or return a "
                "copy from step."
            )


def _is_cut(length: int, max_steps: int | None) -> bool:
    if max_steps is None and length > MAX_EPISODE_STEPS:
        raise ValueError(f"An episode outlasted {MAX_EPISODE_STEPS:,} steps: pass max_steps.")
    return length == max_steps


def _walk_single(
    env: Any, act: Policy, episodes: int, max_steps: int | None, seed: int
) -> Iterator[Step]:
    for episode in range(episodes):
        observation, _ = env.reset(seed=seed if episode == 0 else None)
        here, length, ended = _flat(observation, env.observation_space), 0, False
        while not ended:
            action = act(observation)
            taken = _flat(action, env.action_space)
            observation, reward, terminated, truncated, _ = env.step(action)
            there, length = _flat(observation, env.observation_space), length + 1
            truncated = bool(truncated) or (_is_cut(length, max_steps) and not terminated)
            yield Step(episode, here, taken, float(reward), there, bool(terminated), truncated)
            here, ended = there, terminated or truncated


def _walk_vector(
    env: Any, act: Policy, episodes: int, max_steps: int | None, seed: int
) -> Iterator[Step]:
    """Copy i runs episodes i, i + copies, and so on.

    After `max_steps` a copy idles, since not every vector environment can reset one copy alone.
    Its next episode starts when the environment ends this one, or when all the copies are idle.
    """
    from gymnasium.vector.utils import iterate

    def split(batch: Any, space: "Space", single: "Space") -> list[np.ndarray]:
        return [_flat(value, single) for value in iterate(space, batch)]

    mode = _autoreset_mode(env)
    spaces = env.observation_space, env.single_observation_space
    copies = env.num_envs
    current, lengths = np.arange(copies), np.zeros(copies, dtype=int)
    idle, resetting = np.zeros(copies, dtype=bool), np.zeros(copies, dtype=bool)
    # Copy i is seeded with seed + i, so neighbouring seeds would share most of their episodes.
    observations, _ = env.reset(seed=int(np.random.default_rng([seed, 2]).integers(2**30)))
    while (wanted := current < episodes).any():
        if (idle | ~wanted).all():
            observations, _ = env.reset()
            idle[:] = resetting[:] = False
        here = split(observations, *spaces)
        actions = act(observations)
        taken = split(actions, env.action_space, env.single_action_space)
        observations, rewards, terminations, truncations, info = env.step(actions)
        there = split(observations, *spaces)
        ended = np.logical_or(terminations, truncations)
        if ended.any() and "final_obs" in info:
            mode = "SameStep"
        elif ended.any() and mode == "SameStep":
            raise ValueError(
                "Same-step autoreset must give info['final_obs']. Remove the wrapper that hides "
                "it, or pass autoreset_mode='NextStep' to the vector environment."
            )
        for copy in np.flatnonzero(wanted & ~idle & ~resetting):
            if mode == "SameStep" and ended[copy]:
                there[copy] = _flat(info["final_obs"][copy], spaces[1])
            lengths[copy] += 1
            idle[copy] = _is_cut(lengths[copy], max_steps) and not ended[copy]
            flags = bool(terminations[copy]), bool(truncations[copy] or idle[copy])
            reward = float(rewards[copy])
            yield Step(int(current[copy]), here[copy], taken[copy], reward, there[copy], *flags)
            if any(flags):
                current[copy], lengths[copy] = current[copy] + copies, 0
        idle &= ~ended
        if mode == "NextStep":
            resetting = ended
        elif mode == "Disabled" and ended.any():
            observations, _ = env.reset(options={"reset_mask": ended})
