import math

import numpy as np
import pytest
import torch
from scipy import stats

from pacrl_torch.bounds.concentration import noncentral_tails, samson_tails, theorem1_bound
from pacrl_torch.bounds.mixing import (
    dependence_norm,
    doeblin_forgetting_time,
    estimate_forgetting_time,
    forgetting_time,
)


def sticky(stay):
    return np.array([[stay, 1 - stay], [1 - stay, stay]])


def visit_law(matrix, count):
    """The exact law of the number of visits to state 1 by a two-state chain with a fair start."""
    law = np.zeros((2, count + 1))
    law[0, 0] = law[1, 1] = 0.5
    for _ in range(count - 1):
        law = matrix.T @ law
        law[1] = np.roll(law[1], 1)
    return law.sum(0)


def test_theorem1_holds_for_the_worst_posterior():
    # R(f) is a centred mean of 50 fair coins, so Hoeffding gives c = 100 and C = 1.
    functions, delta = 200, 0.2
    risks = 0.5 - np.random.default_rng(0).binomial(50, 0.5, (2000, functions)) / 50
    paid = theorem1_bound(math.log(functions), rate=100, delta=delta).item()
    unpaid = theorem1_bound(0.0, rate=100, delta=delta).item()
    assert (risks.max(1) > paid).mean() <= delta
    assert (risks.max(1) > paid).mean() < (risks.max(1) > unpaid).mean()


def test_theorem1_matches_the_formula_and_differentiates():
    kl = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    assert theorem1_bound(kl, rate=5, factor=2, delta=0.1).item() == pytest.approx(
        math.sqrt((math.log(90) + 3) / 4)
    )
    assert torch.autograd.gradcheck(lambda kl: theorem1_bound(kl, rate=5), kl)


@pytest.mark.parametrize("stay", [0.5, 0.7, 0.95])
@pytest.mark.parametrize("deviation", [0.02, 0.1, 0.3])
def test_tails_dominate_the_exact_ones(stay, deviation):
    count, slack = 400, 0.25
    law, means = visit_law(sticky(stay), count), np.arange(count + 1) / count
    chain = {"largest": 1, "count": count, "forgetting_time": dependence_norm(sticky(stay), count)}
    central = samson_tails(deviation, mean=0.5, **chain)
    assert law[means - 0.5 >= deviation].sum() <= central.above < 1
    assert law[0.5 - means >= deviation].sum() <= central.below < central.above
    shifted = noncentral_tails(deviation, slack=slack, **chain)
    assert law[means / (1 + slack) - 0.5 >= deviation].sum() <= shifted.above < 1
    assert law[0.5 - means / (1 - slack) >= deviation].sum() <= shifted.below < 1


def test_ignoring_dependence_breaks_the_tail():
    exact = visit_law(sticky(0.95), 400)[:121].sum()
    independent = samson_tails(0.2, mean=0.5, largest=1, count=400).below
    assert stats.binom.cdf(120, 400, 0.5) < independent < exact


@pytest.mark.parametrize("count", [1, 2, 3, 40])
def test_dependence_norm_matches_the_dense_matrix(count):
    matrix = np.random.default_rng(1).dirichlet(np.full(4, 0.3), 4)
    dense = np.eye(count)
    for lag in range(1, count):
        power = np.linalg.matrix_power(matrix, lag)
        distance = np.abs(power[:, None] - power[None]).sum(2).max() / 2
        dense += np.sqrt(distance) * np.eye(count, k=lag)
    assert dependence_norm(matrix, count) == pytest.approx(np.linalg.norm(dense, 2) ** 2, rel=1e-5)


def test_forgetting_time_is_the_limit_of_the_norm():
    exact = 1 / (1 - math.sqrt(0.8)) ** 2
    assert forgetting_time(sticky(0.9)) == pytest.approx(exact, rel=1e-5)
    assert forgetting_time(sticky(0.9), max_steps=3) == pytest.approx(exact)
    assert 0.99 * exact < dependence_norm(sticky(0.9), 2000) < exact
    assert forgetting_time(sticky(0.0), max_steps=50) == math.inf


def test_doeblin_bounds_random_chains():
    generator = np.random.default_rng(2)
    for steps in (1, 2, 3) * 5:
        matrix = generator.dirichlet(np.ones(5), 5)
        mass = np.linalg.matrix_power(matrix, steps).min(0).sum()
        assert forgetting_time(matrix) <= doeblin_forgetting_time(mass, steps=steps) * (1 + 1e-5)


def test_printed_doeblin_formula_fails_on_three_coin_tosses():
    matrix = np.zeros((8, 8))
    for state in range(8):
        matrix[state, [2 * state % 8, 2 * state % 8 + 1]] = 0.5
    assert forgetting_time(matrix) == pytest.approx(9, rel=1e-5)
    assert doeblin_forgetting_time(1, steps=3) == 9
    assert doeblin_forgetting_time(1, steps=3, as_printed=True) == 2


def test_estimate_is_near_the_exact_time_and_says_what_it_is():
    def flip(states, generator):
        return states ^ (torch.rand(len(states), generator=generator) > 0.9)

    found = estimate_forgetting_time(flip, [0, 1])
    assert found.estimate == pytest.approx(forgetting_time(sticky(0.9)), rel=0.25)
    assert "estimate" in str(found)


def test_estimate_sees_no_memory_in_continuous_noise():
    def redraw(states, generator):
        return torch.randn(states.shape, generator=generator)

    assert estimate_forgetting_time(redraw, torch.eye(3)).estimate < 1.6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theorem1_bound(0.0, rate=1), "rate above 1"),
        (lambda: theorem1_bound(0.0, rate=2, delta=1), "delta"),
        (lambda: samson_tails(0.1, mean=2, largest=1, count=5), "mean"),
        (lambda: samson_tails(0.1, mean=1, largest=1, count=5, forgetting_time=0.5), "at least 1"),
        (lambda: noncentral_tails(0.1, slack=1, largest=1, count=5), "slack"),
        (lambda: dependence_norm([[0.5, 0.4], [0, 1]], 1), "sum to 1"),
        (lambda: forgetting_time([[1.0, 0.0]]), "square"),
        (lambda: doeblin_forgetting_time(0), "mass"),
        (lambda: estimate_forgetting_time(lambda states, _: states, [0]), "two starts"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
