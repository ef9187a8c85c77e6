"""Random forest: fitted by scikit-learn, and stored as plain arrays so that a saved classifier contains no pickle."""

import warnings
from typing import NamedTuple

import numpy as np

from histoatlas_core.array_types import BoolArray, Float64Array, IndexArray


class Forest(NamedTuple):
    """The nodes of all trees, concatenated. The field names are tensor names in a saved classifier."""

    roots: IndexArray
    """Index of each tree's root node."""
    children: IndexArray
    """Shape (nodes, 2): the child for values up to the node's threshold, then for larger ones. A leaf lists itself."""
    split_columns: IndexArray
    thresholds: Float64Array
    votes: Float64Array
    """Fraction of each node's training cases that are positive."""

    def predict_scores(self, values: Float64Array) -> Float64Array:
        """Return the mean leaf vote over all trees for each row of ``values`` (cases, features)."""
        values_float32 = values.astype(np.float32)  # scikit-learn's trees compare in float32
        rows = np.arange(len(values))
        nodes = self.roots[:, None].repeat(len(rows), axis=1)
        while True:
            is_above = values_float32[rows, self.split_columns[nodes]] > self.thresholds[nodes]
            next_nodes = self.children[nodes, is_above.astype(np.intp)]
            if (next_nodes == nodes).all():
                return np.asarray(self.votes[nodes].mean(axis=0))
            nodes = next_nodes


def fit_forest(
    values: Float64Array, positive: BoolArray, tree_count: int, seed: int, threads: int = 1
) -> tuple[Forest, Float64Array]:
    """Fit a forest, and return it with each case's out-of-bag score, which is 0 if every tree sampled the case."""
    from sklearn.ensemble import RandomForestRegressor

    # On 0/1 labels, squared error is proportional to Gini impurity, and the regressor is faster than the classifier.
    model = RandomForestRegressor(tree_count, max_features="sqrt", oob_score=True, n_jobs=threads, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some inputs do not have OOB scores")
        model.fit(values, positive.astype(float))
    trees = [estimator.tree_ for estimator in model.estimators_]
    node_counts = np.array([tree.node_count for tree in trees])
    roots = node_counts.cumsum() - node_counts
    children = np.vstack([np.column_stack([tree.children_left, tree.children_right]) for tree in trees])
    forest = Forest(
        roots,
        np.where(children < 0, np.arange(len(children))[:, None], children + roots.repeat(node_counts)[:, None]),
        np.concatenate([tree.feature for tree in trees]).clip(0),
        np.concatenate([tree.threshold for tree in trees]),
        np.concatenate([tree.value.ravel() for tree in trees]),
    )
    return forest, model.oob_prediction_
