import numpy as np
import pytest
import torch
from scipy.stats import zscore

from pacrl_torch.features.scaling import standardiser


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_columns_are_standardised_and_constant_ones_become_zero(kind):
    varying = np.random.default_rng(0).normal([0, 1e9], [1e-9, 1], (50, 2))
    rounded = np.nextafter(1e20, np.arange(50) % 2 * 2e20)
    columns = kind(np.c_[varying, np.full(50, 0.1), np.zeros(50), rounded])
    found = np.asarray(standardiser(columns)(columns))
    np.testing.assert_allclose(found, np.c_[zscore(varying), np.zeros((50, 3))], atol=1e-5)
