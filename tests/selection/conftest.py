from types import SimpleNamespace

import numpy as np
import pytest

from pacrl_torch.domains import worlds


@pytest.fixture(scope="session")
def world():
    """A noisy finite process, logs from it, and tables whose exact Bellman errors are known."""
    domain = worlds.random_mdp(12, actions=3, branching=4, reward_noise=0.4, seed=1)
    optimal = domain.optimal_q_values()
    noise = np.random.default_rng(0).standard_normal((3, *optimal.shape))
    tables = [
        optimal + 0.5 * noise[0],
        np.zeros_like(optimal),
        optimal + 0.03 * noise[1],
        optimal + 0.15 * noise[2],
        np.full_like(optimal, optimal.mean()),
    ]

    def error(table, odds=None):
        values = table.max(1) if odds is None else (table * odds).sum(1)
        return domain.first @ ((table - domain.backup(values)) ** 2).mean(1)

    data = domain.sample(400, 10, seed=0)
    return SimpleNamespace(domain=domain, data=data, tables=tables, error=error, best=2)
