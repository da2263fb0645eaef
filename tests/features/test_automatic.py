"""Default features: what they can represent, and that no sample or query breaks them."""

import pytest
import torch

import pacrl_torch as pacrl


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def unexplained(observe, target, width):
    """The share of the target's variance that a ridge fit misses on fresh states."""
    train, test = normal(4000, width), normal(1000, width, seed=1)
    features = pacrl.choose_features(observe(train))
    rows = features(observe(train))
    weights = torch.linalg.solve(
        rows.T @ rows + 1e-4 * torch.eye(features.size), rows.T @ target(train)
    )
    return (features(observe(test)) @ weights - target(test)).square().mean() / target(test).var()


def odd(x):
    return (3 * x[:, 0]).round().remainder(2) + x[:, 1]


@pytest.mark.parametrize(
    ("width", "observe", "target"),
    [
        (1, lambda x: x[:, 0], lambda x: (3 * x[:, 0]).sin()),
        (4, lambda x: x * torch.tensor([1e-6, 1e6, 1, 1]) + 9, lambda x: x[:, 0] * x[:, 1]),
        (2, lambda x: (3 * x).exp(), lambda x: x[:, 0].tanh() * x[:, 1].tanh()),
        (20, lambda x: x, lambda x: x[:, 3].abs() + (2 * x[:, 7]).sin()),
        (100, lambda x: x.view(-1, 10, 10), lambda x: x.sum(1)),
        (2, lambda x: x @ normal(2, 300, seed=2), lambda x: (x[:, 0] + x[:, 1]).cos()),
        (1, lambda x: (20 * x).long(), lambda x: (20 * x[:, 0]).long().remainder(2).double()),
        (2, lambda x: (3 * x).round().where(torch.tensor([True, False]), x), odd),
    ],
    ids=["wiggly", "scales", "heavy tails", "few of many", "linear", "embedded", "labels", "mixed"],
)
def test_usual_kinds_of_value_function_are_represented(width, observe, target):
    assert unexplained(observe, target, width) < 0.05


SAMPLES = {
    "one row": normal(1, 3),
    "two rows": normal(2, 3),
    "constant": torch.ones(50, 2),
    "a constant coordinate": normal(50, 2) * torch.tensor([1, 0]),
    "flags": normal(300, 3) > 0,
    "bytes": (normal(40, 8, 8).abs() * 50).to(torch.uint8),
    "labels": torch.arange(100) % 7 * 1000,
    "continuous": normal(500, 3).float(),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_any_sample_gives_repeatable_saveable_features_for_any_state(kind, tmp_path):
    sample, seed = SAMPLES[kind], torch.get_rng_state()
    features = pacrl.choose_features(sample)
    queries = torch.cat([sample.double(), 1e12 * normal(5, *sample.shape[1:])])
    rows = features(queries)
    assert rows.isfinite().all()
    assert rows.abs().sum(1).min() > 0
    assert features.centres.isfinite().all()
    assert len(features.centres) == features.size
    assert torch.equal(rows, pacrl.choose_features(sample)(queries))
    assert torch.equal(seed, torch.get_rng_state())
    pacrl.save(features, tmp_path / "features")
    assert torch.equal(rows, pacrl.load_features(tmp_path / "features")(queries))


def test_a_table_does_not_depend_on_the_spacing_of_codes():
    """Codes shift when a name occurs only in the held-out fold, which a fit must not notice."""
    states, shifted = torch.arange(60) % 4, torch.tensor([0, 1, 5, 6])
    plain, spaced = pacrl.choose_features(states), pacrl.choose_features(shifted[states])
    assert torch.equal(plain(states), spaced(shifted[states]))
    assert torch.equal(plain.centres, spaced.centres)
    assert spaced([3]).tolist() == [[0, 0, 0, 0, 1]]
