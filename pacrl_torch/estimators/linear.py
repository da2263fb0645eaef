"""The equations of a policy whose action values are linear in features: LSTD-Q and its dual.

Where states do not recur, these values cancel the noise of importance weights, and value the logger
after a truncation. They extrapolate too badly to be a target policy's estimate on their own.
"""

from functools import cached_property
from operator import attrgetter

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import block_diag
from torch import Tensor

from ..bellman.solver import Matrix, Solve, feature_scales, solver
from ..certificates.sample import Sample
from ..data.transitions import Transitions
from ..features.automatic import choose_features
from ..features.base import FeatureMap
from ..features.discrete import StateAction, as_indices
from ..features.renamed import choose_by_name
from ..features.rows import DenseRows, SparseRows
from ..features.timed import with_clock
from ..models.policy import ContinuousPolicy, Target, TargetPolicy, joined
from .equations import LEAK, PolicyEquations, host

MOST_UNKNOWNS = 512  # of dense features, whose leading principal components are kept
ROWS_PER_UNKNOWN = 20
FEWEST_KEPT, FEWEST_OWN = 32, 8  # of those components; and of them, for each action
MANY_ACTIONS = 16  # beyond which a logged row is stored as a sparse one
RIDGE = 0.01  # in rows, for features of mean squared length 1. It pulls actions toward each other
SPARSE_RIDGE = 0.1
EMPHASIS = (0.05, 5.0)  # the least and the most
LEVEL_RIDGE = 0.01  # as a share of that, toward the constant function


class Linear(PolicyEquations):
    """Discrete actions each have a copy of the features. Continuous ones are more coordinates.

    A state's coordinates are the mean of its pairs' under the policy, so v is q.
    """

    def __init__(
        self, sample: Sample, policy: Target | None, features: FeatureMap | None, *, timed: bool
    ) -> None:
        super().__init__(sample, timed=timed)
        self.policy, points = policy, sample.states(entries=2**16)
        self.actions = policy.actions if isinstance(policy, TargetPolicy) else 1
        if isinstance(policy, ContinuousPolicy):
            actions = sample.states(entries=2**16, of=attrgetter("actions"))
            points = joined(self.visible(points), actions)
            features = choose_features(points).to(sample.device)
        else:
            names = sample.source.vocabulary
            features = features or choose_by_name(sample.untimed(points), names).to(sample.device)
            features = with_clock(features, sample.clock) if timed else features
            points = self.visible(points)
        self.features, rows = features, features.encode(points[:4096])
        self._scales = feature_scales(features, [rows])
        self._shared = 0
        if isinstance(rows, DenseRows):
            unknowns = min(MOST_UNKNOWNS, sample.census.rows // ROWS_PER_UNKNOWN)
            self._project(rows.in_units(self._scales).matrix, unknowns)
            self.block = 4096
        else:
            self.block = max(2**21 // (features.entries * self.actions), 1024)
        self.read()
        if sparse.issparse(self.gram) and not features.sparse:
            self.gram, self.early_gram = self.gram.toarray(), self.early_gram.toarray()

    def pairs(self, states: Tensor, actions: Tensor | None) -> Matrix:
        if isinstance(self.policy, ContinuousPolicy):
            assert actions is not None
            return self._encode(joined(self.visible(states), actions), None)
        if self.policy is None or actions is None:
            return self._encode(self.visible(states), None)
        taken = torch.nn.functional.one_hot(
            as_indices(actions, self.actions, "action"), self.actions
        )
        pairs = self._encode(self.visible(states), taken.double())
        return sparse.csr_array(pairs) if self.actions > MANY_ACTIONS else pairs

    def states(self, states: Tensor) -> Matrix:
        if isinstance(self.policy, ContinuousPolicy):
            draws = self.policy.draws(states)
            return sum(self.pairs(states, actions) for actions in draws) / len(draws)
        return self._encode(self.visible(states), self.policy(states) if self.policy else None)

    def every_action(self, states: Tensor, q: np.ndarray) -> np.ndarray:
        own = q[self._shared :].reshape(self.actions, -1).T
        weights = np.vstack([np.tile(q[: self._shared, None], self.actions), own])
        return self._encode(self.visible(states), None) @ weights

    def emphasis(self, data: Transitions) -> np.ndarray:
        """Rows count by how like the policy's their action is.

        Fitting the logger's actions equally well would spread their errors over the policy's
        values, where each is multiplied by the horizon.
        """
        policy, logged = self.policy, data.logged_probabilities()
        if policy is None or data.actions is None:
            return np.ones(len(data))
        likely = policy.likelihood(data.observations, data.actions)
        ratios = likely * self.actions if logged is None else likely / logged
        return host(ratios).clip(*EMPHASIS)

    def mix(self, vector: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        return vector

    def regress(self, vector: np.ndarray, *, early: bool, transposed: bool = False) -> np.ndarray:
        return self._regressions[early](vector)

    def fixed_point(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gram, near = self.gram + self._penalty, self._regressions[0]
        system = gram - (1 - LEAK) * self.onward
        values = solver(system, near=near)(gram @ rewards)
        return values, gram @ solver(system.T, near=near)(self.first)

    def inflation(self, pairs: Matrix, emphasis: np.ndarray) -> np.ndarray:
        if self.features.sparse:  # roughly: between features that are alike and that are apart
            rarity = pairs.power(2) @ (1 / (self.gram + self._penalty).diagonal())
            leverage = rarity / self.features.entries**0.5
        else:
            leverage = (pairs * (pairs @ self._inverse)).sum(1)
        return 1 / (1 - emphasis * leverage).clip(min=0.25)  # the residual if it were left out

    @cached_property
    def _regressions(self) -> list[Solve]:
        whole = solver(self.gram + self._penalty)
        return [whole, whole if self.steps is None else solver(self.early_gram + self._penalty)]

    @cached_property
    def _inverse(self) -> np.ndarray:
        return self.regress(np.eye(self.gram.shape[0]), early=False)

    @cached_property
    def _penalty(self) -> Matrix:
        """On each action's distance from their mean, and a little on all but the constant."""
        size = (self.gram.shape[0] - self._shared) // self.actions
        apart = sparse.kron(np.eye(self.actions) - 1 / self.actions, sparse.eye_array(size))
        level = np.tile(np.append(np.full(size - 1, LEVEL_RIDGE), 1e-8), self.actions)
        penalty = apart + sparse.diags_array(level)
        if self.features.sparse:
            return (SPARSE_RIDGE * self.features.entries * penalty).tocsr()
        return RIDGE * block_diag(LEVEL_RIDGE * np.eye(self._shared), penalty.toarray())

    def _project(self, matrix: Tensor, unknowns: int) -> None:
        """Keep the leading principal components. Those that no action has room for are shared."""
        own = max(unknowns // self.actions, min(FEWEST_OWN, 2 * MOST_UNKNOWNS // self.actions), 1)
        self._centre = matrix.mean(0)
        variances, axes = torch.linalg.eigh(
            torch.cov(matrix.T, correction=0).reshape(-1, len(matrix.T))
        )
        wanted = max(own, min(FEWEST_KEPT, unknowns)) - 1
        kept = min(wanted, int((variances > 1e-10 * variances[-1]).sum()))
        self._axes = axes[:, len(axes) - kept :] / variances.sum().clamp(min=1e-300).sqrt()
        self._shared = max(kept + 1 - own, 0)

    def _encode(self, points: Tensor, shares: Tensor | None) -> Matrix:
        """The features and a constant, copied for each action in proportion to ``shares``."""
        rows = self.features.encode(points).in_units(self._scales)
        ones = self._scales.new_ones(len(rows), 1)
        if isinstance(rows, DenseRows):
            matrix = torch.cat([(rows.matrix - self._centre) @ self._axes, ones], 1)
            if shares is not None:
                copies = (shares[:, :, None] * matrix[:, None, self._shared :]).flatten(1)
                matrix = torch.cat([matrix[:, : self._shared], copies], 1)
            return host(matrix)
        indices = torch.cat([rows.indices, ones.long() * rows.size], 1)
        rows = SparseRows(indices, torch.cat([rows.filled, ones], 1), rows.size + 1)
        rows = rows if shares is None else StateAction.spread(rows, shares)
        assert isinstance(rows, SparseRows)
        parts = (host(rows.filled).flatten(), host(rows.indices).flatten())
        matrix = sparse.csr_array(
            (*parts, np.arange(len(rows) + 1) * rows.entries), shape=(len(rows), rows.size)
        )
        matrix.eliminate_zeros()
        return matrix
