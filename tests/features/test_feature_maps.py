import math

import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.features.rows import DenseRows

LOW, HIGH = [-1.0, 0.0], [1.0, 5.0]
TILES = pacrl.TileCoding(LOW, HIGH, tilings=4, tiles=5)


def points(count=50, seed=0):
    unit = torch.rand(count, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.tensor(LOW) + unit * (torch.tensor(HIGH) - torch.tensor(LOW))


def test_each_tiling_has_one_active_tile_whose_centre_is_near():
    states = torch.cat([points(500), torch.tensor([LOW, HIGH])])
    assert (TILES(states).view(-1, 4, 25).sum(2) == 1).all()
    scaled = (states - TILES.low) / (TILES.high - TILES.low)
    distances = TILES.centres[TILES.encode(states).indices] - scaled[:, None]
    assert distances.abs().max() <= 0.5 * 4 / 17 + 1e-12


def test_points_outside_the_box_count_as_its_edge():
    assert torch.equal(TILES([[9.0, -9.0]]), TILES([[1.0, 0.0]]))


def test_smooth_features_match_their_formulas():
    states, centres = points() + 1e6, points(7, seed=1) + 1e6
    wanted = (-((states[:, None] - centres) / torch.tensor([0.5, 2])).square().sum(2) / 2).exp()
    torch.testing.assert_close(pacrl.RadialFeatures(centres, [0.5, 2])(states), wanted)
    fourier = pacrl.FourierFeatures([0], [2], order=2)([[0.5]])
    assert fourier[0].tolist() == pytest.approx([1, math.cos(math.pi / 4), 0])


@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_rows_agree_with_dense_ones(weighted):
    generator = torch.Generator().manual_seed(0)
    factors, matrix = (torch.randn(n, 100, generator=generator).double() for n in (50, 100))
    factors, groups = factors[:, 0], torch.arange(50) % 3
    sparse, other = TILES.encode(points()), TILES.encode(points(seed=1)).scaled(factors)
    sparse = sparse.scaled(factors) if weighted else sparse
    dense = DenseRows(sparse.dense())
    for operation in (
        lambda rows: rows @ matrix[:, :2],
        lambda rows: rows.squared().transposed_times(factors),
        lambda rows: rows.cross(other, factors),
        lambda rows: rows.quadratic(matrix),
        lambda rows: rows[groups].dense(),
    ):
        torch.testing.assert_close(operation(sparse), operation(dense))


@pytest.mark.parametrize("base", [TILES, pacrl.RadialFeatures.grid(LOW, HIGH, 3)])
def test_expected_action_features_are_the_mixture_of_each_action(base):
    features, states = pacrl.StateAction(base, 2), points()
    each = [features(features.pair(states, torch.full((50,), action))) for action in (0, 1)]
    assert torch.equal(each[1][:, base.size :], base(states))
    mixed = features.expected(states, torch.tensor([[0.25, 0.75]]).double().expand(50, 2))
    torch.testing.assert_close(mixed.dense(), 0.25 * each[0] + 0.75 * each[1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pacrl.TileCoding([0] * 12, [1] * 12), "limit for sparse"),
        (lambda: pacrl.RadialFeatures.grid([0] * 12, [1] * 12), "limit for dense"),
        (lambda: pacrl.FourierFeatures([0] * 12, [1] * 12), "limit for dense"),
        (lambda: pacrl.TileCoding([0, 1], [1, 1]), "no box"),
        (lambda: TILES(torch.zeros(4, 3)), r"shape \(n, 2\)"),
        (lambda: pacrl.OneHot(3)([0, 3]), "state 3"),
        (lambda: pacrl.as_features(lambda x: 1 / x, torch.ones(2))(torch.zeros(2)), "infinite"),
    ],
)
def test_bad_features_are_refused_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        build()
