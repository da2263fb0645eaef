"""Jobs of the rivals. This file imports nothing of ours, so that their interpreter can run it."""

from collections.abc import Callable
from typing import Any

import numpy as np

Timed = Callable[[Callable[[], Any]], Any]
RIDGE = 0.01
# Rows at a time, to stay in cache. All rows at once would be several times slower.
CHUNK = 512


def errors(logs: Any, predict: Callable[[np.ndarray], Any]) -> dict[str, float]:
    """Mean squared errors on fresh first states and, where the logs have them, on visited ones.

    Every method's values are clipped alike.
    """
    figures = {}
    for figure, kind in (("error", "test"), ("visited_error", "visited")):
        if f"{kind}_states" in logs:
            values = np.clip(np.asarray(predict(logs[f"{kind}_states"])), *logs["return_range"])
            figures[figure] = float(np.mean((values - logs[f"{kind}_values"]) ** 2))
    return figures


def numpy_lstd(timed: Timed, *, path: str, tilings: int, tiles: int) -> dict[str, float]:
    """Vectorised dense tile coding, float64 BLAS and one solve."""
    logs = dict(np.load(path))
    low, high = logs["box"]
    grids = np.arange(tilings)
    shifts = grids[:, None] * (2 * np.arange(len(low)) + 1) % tilings / tilings
    strides = tiles ** np.arange(len(low))

    def features(states: np.ndarray) -> np.ndarray:
        places = (states - low) / (high - low) * (tiles - 1 + 1 / tilings)
        cells = np.minimum((places[:, None] + shifts).astype(np.int64), tiles - 1)
        rows = np.zeros((len(states), tilings * tiles ** len(low)))
        np.put_along_axis(rows, cells @ strides + grids * tiles ** len(low), 1.0, axis=1)
        return rows

    weights = timed(lambda: _dense_lstd(logs, features))
    return errors(logs, lambda states: features(states) @ weights)


def mushroom_lstd(timed: Timed, *, path: str, tilings: int, tiles: int) -> dict[str, float]:
    """MushroomRL's tile coding, then the same single solve."""
    from mushroom_rl.features import Features
    from mushroom_rl.features.tiles import Tiles

    logs = dict(np.load(path))
    low, high = logs["box"]
    features = Features(tilings=Tiles.generate(tilings, [tiles] * len(low), low, high))
    weights = timed(lambda: _dense_lstd(logs, features))
    return errors(logs, lambda states: features(states) @ weights)


def push_toward_the_lean(observations: Any) -> Any:
    """The CartPole policy that is logged and evaluated, for arrays or tensors."""
    return (observations[..., 2] > 0) * 1


def d3rlpy_fqe(timed: Timed, *, path: str, steps: int, learning_rate: float) -> dict[str, float]:
    """d3rlpy's fitted Q evaluation of the logging policy, with standardised observations."""
    import d3rlpy

    logs = dict(np.load(path))
    columns = ("observations", "actions", "rewards", "terminations", "truncations")
    dataset = d3rlpy.dataset.MDPDataset(*(logs[name] for name in columns))
    d3rlpy.seed(0)
    policy = d3rlpy.algos.DQNConfig().create()
    policy.build_with_dataset(dataset)
    # FQE asks the policy about standardised observations, so it is given back the raw ones.
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    policy.impl.predict_best_action = lambda x: push_toward_the_lean(scaler.reverse_transform(x))
    config = d3rlpy.ope.FQEConfig(
        gamma=float(logs["gamma"]), observation_scaler=scaler, learning_rate=learning_rate
    )
    fqe = d3rlpy.ope.DiscreteFQE(algo=policy, config=config)
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    timed(lambda: fqe.fit(dataset, n_steps=steps, n_steps_per_epoch=steps, **quiet))
    return errors(logs, lambda states: fqe.predict_value(states, push_toward_the_lean(states)))


def _dense_lstd(logs: Any, features: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    discounts = logs["gamma"] * ~logs["terminations"]
    matrix, vector = np.zeros(()), np.zeros(())
    for start in range(0, len(discounts), CHUNK):
        rows = slice(start, start + CHUNK)
        now, change = (
            features(logs["observations"][rows]),
            features(logs["next_observations"][rows]),
        )
        change *= -discounts[rows, None]
        change += now
        matrix, vector = matrix + now.T @ change, vector + logs["rewards"][rows] @ now
    return np.linalg.solve(matrix + RIDGE * np.eye(len(vector)), vector)
