"""A GPU gives the CPU's results. These tests skip without one."""

import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.domains.mountain_car import MountainCar
from pacrl_torch.domains.priors import source_prior

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CAR = MountainCar()
TASK = {"gamma": CAR.gamma, "return_range": CAR.return_range, "stationary": True}
FEATURES = {
    "tiles": CAR.features,
    "many_tiles": lambda: pacrl.TileCoding(CAR.low, CAR.high, tilings=8, tiles=20),
    "radial": lambda: pacrl.RadialFeatures.grid(CAR.low, CAR.high, 6),
    "fourier": lambda: pacrl.FourierFeatures(CAR.low, CAR.high),
}


@pytest.fixture(scope="module")
def data():
    return CAR.sample(1000, 10, seed=0)


def assert_agree(gpu, cpu, states, tolerance=1e-4):
    assert gpu.certificate.value_error == pytest.approx(cpu.certificate.value_error, rel=tolerance)
    assert gpu.certificate.policy_value == pytest.approx(
        cpu.certificate.policy_value, rel=tolerance
    )
    for where in ("cpu", "cuda"):
        values = gpu.value(states.to(where)).cpu()
        torch.testing.assert_close(values, cpu.value(states), rtol=0, atol=10 * tolerance)


@pytest.mark.parametrize("kind", [*FEATURES, "automatic"])
def test_evaluate(data, kind, tmp_path):
    features = FEATURES[kind]() if kind in FEATURES else None
    prior = None if features is None else source_prior(CAR, features, trajectories=2000)
    gpu, cpu = (
        pacrl.evaluate(data, features, prior=prior, device=device, **TASK)
        for device in ("cuda", "cpu")
    )
    assert_agree(gpu, cpu, data.observations[:500])
    gpu.save(tmp_path / "result")
    assert_agree(pacrl.load_result(tmp_path / "result"), cpu, data.observations[:500])


def test_certify(data):
    gpu, cpu = (
        pacrl.certify(lambda states: 5 + 4 * states[:, 0], data.to(device), **TASK)
        for device in ("cuda", "cpu")
    )
    assert_agree(gpu, cpu, data.observations[:500], tolerance=1e-7)


@pytest.mark.parametrize("name", ["Theorem3Loss", "PlugInLoss", "PACBayesLoss"])
@pytest.mark.parametrize("batch_size", [None, 100])
def test_descent(data, name, batch_size):
    prior, ends = source_prior(CAR, CAR.features(), trajectories=2000), []
    for device in ("cuda", "cpu"):
        loss = getattr(pacrl, name)(data.to(device), prior.features, prior, **TASK)
        posterior = pacrl.GaussianPosterior(prior).to(device)
        ends.append(pacrl.descend(loss, posterior, steps=10, batch_size=batch_size).value)
        assert posterior.mean.device.type == device
    assert ends[0] == pytest.approx(ends[1], rel=1e-5)


def test_select(data):
    candidates = [
        lambda states, slope=slope: (5 + slope * states[:, :1]).expand(-1, 3) for slope in range(5)
    ]
    gpu, cpu = (pacrl.select(candidates, data.to(where), gamma=0.9) for where in ("cuda", "cpu"))
    assert gpu.index == cpu.index
    assert list(map(float, gpu.scores)) == pytest.approx(list(map(float, cpu.scores)), rel=1e-3)
