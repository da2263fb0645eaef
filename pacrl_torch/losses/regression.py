"""The objective that trains a feature network: a regression on every visited state's target."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ..certificates.sample import Sample
from ..features.base import FeatureMap
from ..features.constant import WithConstant
from ..features.discrete import StateAction, as_indices
from ..features.network import evaluating
from ..features.rows import DenseRows, Rows
from ..models.base import Gaussian, PrecisionForm
from ..models.policy import ContinuousPolicy
from ..models.prior import GaussianPrior
from ..models.value import with_actions
from .first_layer import FirstLayer
from .visits import Visits

PRECISION = 20.0  # of the prior on each weight after the first layer
BLOCK = 1024  # rows that pass through a network at a time
PROBE_ROWS, SPREAD_ROWS = 4096, 64
MOST_SOLVED_ROWS, MOST_SOLVED_WEIGHTS = 2**16, 1024


class Predictions(NamedTuple):
    """The values of some rows' states, and of stopping a window after each of those rows."""

    now: Tensor
    after: Tensor


class Regression:
    """(Σ -ln N(target; value, σ²) + the weights' cost)/n, over the n rows of `Visits`.

    No gradient passes through a target. σ² follows the recent minibatches' squared errors.

    Under a target policy the values are action values, and a window goes on only as often as the
    policy would take the next logged action (the tree backup of Precup, Sutton and Singh, 2000).

    Attributes:
        probe: some rows, spread over all of them.
        first_layer: the network's, if it is linear and trainable.
    """

    def __init__(
        self, sample: Sample, features: FeatureMap, policy: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.visits, self.features = Visits(sample), features
        self.generator = torch.Generator().manual_seed(0)
        data, self._noise = self.visits.data, self.visits.spread**2
        self._inputs = data.observations
        self._shares: Tensor | None = None  # (n, actions) with which a window stops in each action
        self._draws: Tensor | None = None  # (draws, n, k) continuous actions at the next states
        if isinstance(policy, ContinuousPolicy):
            self._follow_continuous(policy)
        elif policy is not None:
            self._follow_discrete(policy)
        self.probe = torch.randperm(len(data), generator=self.generator)[:PROBE_ROWS]
        self.probe = self.probe.to(sample.device)
        self.first_layer = FirstLayer.of(
            features, lambda: self._encode_states(self.probe[:BLOCK], False)
        )
        first = self.first_layer and self.first_layer.layer.weight
        self._later = [
            part for part in features.parameters() if part.ndim > 1 and part is not first
        ]
        inner = [part for part in features.modules() if isinstance(part, WithConstant)]
        numbers = torch.arange(1, features.size + 1, device=sample.device).double()
        intercepts = (numbers % inner[0].size == 0).double() if inner else 0 * numbers
        self._constant = self.visits.level * intercepts

    def terms(
        self, weights: Tensor, rows: Tensor | None, targets: Tensor | None = None
    ) -> dict[str, Tensor]:
        """``total``, the mean squared error ``empirical``, and the weights' cost ``scales``.

        On a minibatch each row gets one random window, unless its `targets` are given. Without a
        minibatch each row gets its λ-return.
        """
        visits, whole = self.visits, rows is None
        if rows is None:
            rows, targets = self._from(0), visits.mean_targets(0, self.predict(weights, 0).after)
        elif targets is None:
            targets = self.targets(weights, rows)
        error = mse_loss(self._values(rows, weights), targets)
        found = max(error.item(), 1e-12 * visits.spread**2)
        # A minibatch that set its own σ² would play down rare large errors.
        noise = self._noise = found if whole else self._noise
        if torch.is_grad_enabled():
            self._noise += (found - self._noise) / 10
        cost = self._later_layers_cost(weights)
        if self.first_layer is not None:
            cost = cost + self.first_layer.cost(whole)
        total = error / (2 * noise) + (math.log(noise / visits.spread**2) - 1) / 2
        return {"total": total.add(cost, alpha=1 / len(visits)), "empirical": error, "scales": cost}

    @torch.no_grad()
    def targets(self, weights: Tensor, rows: Tensor) -> Tensor:
        """The target of a random window from each row."""
        stops = self.visits.stops(rows, self.generator)
        with evaluating(self.features):
            values = self._values(stops, weights, after=True)
        return self.visits.targets(rows, stops, values)

    def spread_cost(self, posterior: Gaussian, rows: Tensor | None) -> Tensor:
        """What a posterior's spread adds to ``total``. It teaches the network nothing."""
        some = (self.probe if rows is None else rows)[:SPREAD_ROWS]
        with evaluating(self.features), torch.no_grad():
            encoded = self._fitted(self.encode(some), posterior.size)
        return posterior.row_variance(encoded).mean() / (2 * self._noise)

    def encode(self, rows: Tensor, *, after: bool = False) -> Rows:
        """The features of some rows' states and logged actions, or of stopping ``after`` them."""
        encoded = self._encode_states(rows, after)
        if self._shares is None:
            return encoded
        assert isinstance(self.features, StateAction)
        if after:
            return self.features.spread(encoded, self._shares[rows])
        return self.features.place(encoded, self._actions[rows])

    @torch.no_grad()
    def predict(self, weights: Tensor, first: int) -> Predictions:
        """At all the rows from ``first`` on."""
        if not len(rows := self._from(first)):
            return Predictions(weights[:0], weights[:0])
        with evaluating(self.features):
            return Predictions(self._values(rows, weights), self._values(rows, weights, after=True))

    @torch.no_grad()
    def predictions_of(self, function: Callable[[Tensor], Tensor], first: int) -> Predictions:
        """The same for another function, which gives a column for each discrete action."""
        data = self.visits.data[first:]
        now, after = function(data.observations), function(data.next_observations)
        if self._shares is None:
            return Predictions(now, after)
        after = (after[:, : self._shares.shape[1]] * self._shares[first:]).sum(1)
        return Predictions(now.gather(1, self._actions[first:, None])[:, 0], after)

    def prefers(self, new: Predictions, old: Predictions) -> bool:
        """Whether the last rows, on which neither function was trained, favour the new one.

        The difference between the functions' squared errors is 2·E[(new - old)·(middle - V)], where
        V is the true value. The targets of the middle function stand in for V. Comparing each
        function with its own targets would instead favour flat functions wherever steps are random.
        """
        first = len(self.visits) - len(new.now)
        targets = self.visits.mean_targets(first, (new.after + old.after) / 2)
        return bool((new.now - old.now) @ (targets - (new.now + old.now) / 2) >= 0)

    @torch.no_grad()
    def errors(self, weights: Tensor) -> Tensor:
        """(2,) the squared errors of this last layer and of the best one, on some rows' targets."""
        with evaluating(self.features):
            gaps = self.targets(weights, self.probe) - self._values(self.probe, weights)
            parts = [self._encode_states(part, False).dense() for part in self.probe.split(BLOCK)]
        matrix = torch.cat(parts) - torch.cat(parts).mean(0)
        explained = matrix @ (torch.linalg.pinv(matrix.T @ matrix, rtol=1e-8) @ (gaps @ matrix))
        return torch.stack([gaps, gaps - gaps.mean() - explained]).square().mean(1)

    @torch.no_grad()
    def around(self, weights: Tensor, prior: GaussianPrior) -> PrecisionForm:
        """The Gaussian with this mean, and the variances that minimise the loss."""
        rows = self.probe[: min(BLOCK, max(2**22 // prior.size, 1))]
        with evaluating(self.features):
            squares = self._fitted(self.encode(rows), prior.size).dense().square().mean(0)
        precision = prior.precision_diagonal.to(squares) + len(self.visits) * squares / self._noise
        return PrecisionForm(weights, precision)

    @torch.no_grad()
    def solved(self, weights: Tensor, rows: int) -> Tensor:
        """The last layer by LSTD on the first so many rows, with a slight pull toward ``weights``.

        Gradient steps are slow to settle the level of the values and other broad trends, since the
        target of a short window inherits most of such an error.
        """
        visits, size = self.visits, len(weights)
        if size > MOST_SOLVED_WEIGHTS:
            return weights
        gram, ahead = weights.new_zeros(2, size, size)
        residuals = torch.zeros_like(weights)
        for part in self._from(0)[: min(rows, MOST_SOLVED_ROWS)].split(BLOCK):
            stops = visits.stops(part, self.generator)
            with evaluating(self.features):
                now, after = self.encode(part), self.encode(stops, after=True)
            now, after = self._fitted(now, size), self._fitted(after, size)
            gram += now.cross(now)
            ahead += now.cross(after, visits.discounts(part, stops))
            gaps = visits.targets(part, stops, after @ weights) - now @ weights
            residuals += now.transposed_times(gaps)
        squares = gram.diagonal() / min(rows, MOST_SOLVED_ROWS)  # the pull is worth about one row
        system = gram - ahead + (squares + squares.median() + 1e-100).diag()
        return weights + torch.linalg.solve_ex(system, residuals)[0].nan_to_num(0, 0, 0)

    def wide_prior(self) -> GaussianPrior:
        """Around the best constant function, with the spread of the returns on every weight.

        A network with a single output is a critic already. Its weight does not start at 0, where
        no gradient would reach it before the priors had flattened it.
        """
        mean, spread = self._constant.clone(), self.visits.spread
        if isinstance(self.features, WithConstant) and self.features.size == 2:
            with evaluating(self.features), torch.no_grad():
                outputs = self.encode(self.probe[:BLOCK]).dense()[:, 0]
            mean[0] = spread / outputs.std(correction=0).clamp(min=1)
            mean[1] -= mean[0] * outputs.mean()
        return GaussianPrior(mean, std=spread, features=self.features)

    def _later_layers_cost(self, weights: Tensor) -> Tensor:
        """In nats, under a prior that keeps them about as small as a network's first weights.

        Discrete actions are drawn toward the logged mixture of them, so that a rare action gets
        about the value of its own state.
        """
        gaps = weights - self._constant[: len(weights)]
        if self._shares is not None:
            each = gaps.view(len(self._frequencies), -1)
            usual = self._frequencies @ each
            gaps = torch.cat([usual, (each - usual).flatten()])
        last = torch.dot(gaps, gaps)
        squares = [torch.dot(part.flatten(), part.flatten()) for part in self._later]
        return sum(squares, last / self.visits.spread**2) * (PRECISION / 2)

    def _from(self, first: int) -> Tensor:
        return torch.arange(first, len(self.visits), device=self.probe.device)

    def _values(self, rows: Tensor, weights: Tensor, *, after: bool = False) -> Tensor:
        """`encode` times the weights, without a copy of the features for each action."""
        if len(rows) >= 2 * BLOCK:
            blocks = rows.tensor_split(len(rows) // BLOCK)  # none so small as to trouble batch norm
            return torch.cat([self._values(part, weights, after=after) for part in blocks])
        encoded = self._encode_states(rows, after)
        if self._shares is None:
            return self._fitted(encoded, len(weights)) @ weights
        table = encoded @ weights.view(len(self._frequencies), -1).T
        if after:
            return (table * self._shares[rows]).sum(1)
        return table.gather(1, self._actions[rows, None])[:, 0]

    @staticmethod
    def _fitted(rows: Rows, size: int) -> Rows:
        """Without the added intercept, for a posterior that lacks it."""
        return rows if rows.size == size else DenseRows(rows.dense()[:, :size])

    def _encode_states(self, rows: Tensor, after: bool) -> Rows:
        """Continuous actions count as part of the state."""
        states = (self.visits.data.next_observations if after else self._inputs)[rows]
        if after and self._draws is not None:
            picks = torch.randint(len(self._draws), rows.shape, generator=self.generator)
            states = with_actions(states, self._draws[picks.to(rows.device), rows], self._clock)
        if self._shares is None:
            return self.features.encode(states)
        assert isinstance(self.features, StateAction)
        return self.features.features.encode(states)

    def _follow_discrete(self, policy: Callable[[Tensor], Tensor]) -> None:
        """A window that stops does so in one of the actions that it did not follow."""
        visits, data = self.visits, self.visits.data
        assert data.actions is not None
        shares = torch.cat([policy(part) for part in data.next_observations.split(8 * BLOCK)])
        self._actions = as_indices(data.actions, shares.shape[1], "action")
        self._frequencies = self._actions.bincount(minlength=shares.shape[1]).double() / len(data)
        following = self._actions.roll(-1)[:, None]
        visits.cut_short(shares.gather(1, following)[:, 0])
        onward = visits.onward[:, None]
        self._shares = shares.scatter_add(1, following, -onward) / (1 - onward)

    def _follow_continuous(self, policy: ContinuousPolicy) -> None:
        visits, data, self._clock = self.visits, self.visits.data, policy.clock
        assert data.actions is not None
        logged = data.actions.reshape(len(data), -1).double()
        self._inputs = with_actions(data.observations, logged, policy.clock)
        parts = data.next_observations.split(8 * BLOCK)
        self._draws = torch.cat([policy.draws(part) for part in parts], 1)
        same = (self._draws[0] - logged.roll(-1, 0)).abs() <= 1e-5 * logged.abs().amax(0)
        visits.cut_short(same.all(1))
