"""Extremely randomised trees, by scikit-learn."""

from collections.abc import Callable

from torch import Tensor

from .base import TableRegressor


class Trees(TableRegressor):
    """A forest whose splits are the best of a few random ones. It needs the ``trees`` extra.

    It splits on observations, actions and the candidates' values. The targets share each tree's
    structure, and count equally in it whatever their scale.

    Args:
        trees: The number of trees.
        depth: The most splits between a root and a leaf.
        leaf_size: The fewest rows in a leaf.
        tries: Random splits compared at each node.
    """

    def __init__(
        self, *, trees: int = 16, depth: int = 14, leaf_size: int = 10, tries: int = 6
    ) -> None:
        if min(trees, depth, leaf_size, tries) < 1:
            raise ValueError("trees, depth, leaf_size and tries must each be at least 1.")
        try:
            from sklearn.ensemble import ExtraTreesRegressor
        except ImportError as error:
            raise ValueError("Trees needs the trees extra: pip install scikit-learn") from error
        self.forest, self.tries = ExtraTreesRegressor, tries
        self.options = {"n_estimators": trees, "max_depth": depth, "min_samples_leaf": leaf_size}

    def train(self, inputs: Tensor, targets: Tensor, seed: int) -> Callable[[Tensor], Tensor]:
        tries = min(self.tries, inputs.shape[1])
        forest = self.forest(max_features=tries, random_state=seed % 2**32, **self.options)
        forest.fit(inputs.cpu().numpy(), targets.squeeze(1).cpu().numpy())
        return lambda x: inputs.new_tensor(forest.predict(x.cpu().numpy())).reshape(len(x), -1)
