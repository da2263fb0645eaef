"""A small neural network with one output for each target."""

from itertools import pairwise

import torch
from torch import Tensor

from .base import TableRegressor


class Perceptron(torch.nn.Module):
    """A float32 multilayer perceptron that draws its first weights from its own generator."""

    def __init__(self, widths: list[int], generator: torch.Generator) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.randn(wide, narrow, generator=generator, dtype=torch.float32) / wide**0.5
            for wide, narrow in pairwise(widths)
        )
        self.biases = torch.nn.ParameterList(
            torch.zeros(width, dtype=torch.float32) for width in widths[1:]
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (n, widths[0]) to (n, widths[-1])."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            inputs = torch.addmm(
                bias, torch.nn.functional.silu(inputs) if layer else inputs, weight
            )
        return inputs


class MLP(TableRegressor):
    """Two hidden layers on the observations, actions and candidates' values, trained by Adam.

    A fifth of the rows is held back, and the weights that did best on it are kept.

    Args:
        width: Units in each hidden layer.
        steps: Gradient steps.
        batch_size: Rows in each step.
        learning_rate: Adam's step size.
    """

    def __init__(
        self,
        *,
        width: int = 64,
        steps: int = 600,
        batch_size: int = 256,
        learning_rate: float = 3e-3,
    ) -> None:
        if min(width, steps, batch_size) < 1 or not learning_rate > 0:
            raise ValueError("width, steps, batch_size and learning_rate must be positive.")
        self.width, self.steps = width, steps
        self.batch_size, self.learning_rate = batch_size, learning_rate

    @torch.enable_grad()
    def train(self, inputs: Tensor, targets: Tensor, seed: int) -> Perceptron:
        generator = torch.Generator().manual_seed(seed)
        widths = [inputs.shape[1], self.width, self.width, targets.shape[1]]
        network = Perceptron(widths, generator).to(inputs.device)
        optimizer = torch.optim.Adam(network.parameters(), lr=self.learning_rate)
        order = torch.randperm(len(inputs), generator=generator)
        held, training = order[: max(len(order) // 5, 1)], order[len(order) // 5 :]

        def error(rows: Tensor) -> Tensor:
            return (network(inputs[rows]) - targets[rows]).square().mean()

        least, best = torch.inf, network.state_dict()
        for step in range(1, self.steps + 1):
            batch = training[torch.randint(len(training), (self.batch_size,), generator=generator)]
            optimizer.zero_grad()
            error(batch).backward()
            optimizer.step()
            if (step % 20 == 0 or step == self.steps) and (now := error(held).item()) < least:
                least, best = now, {k: v.clone() for k, v in network.state_dict().items()}
        network.load_state_dict(best)
        return network.requires_grad_(False)
