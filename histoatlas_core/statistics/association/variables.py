"""Integer encoding of categorical variables for group comparisons."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from histoatlas_core.array_types import Float64Array

_REFERENCE_LEVEL = re.compile(
    r"wt|wild.?type|low|none|normal|control|benign|other|neg.*|non.*|not? .*|no|un(mutated|treated)"
)


class CategoricalVariables(NamedTuple):
    names: Sequence[str]
    codes: Float64Array
    """Shape (patients, variables): the index into the variable's ``levels``, or NaN where missing."""
    levels: Sequence[Sequence[str]]
    """Level names of each variable. With two levels, the first is the reference and the second is reported."""


def encode_categorical_variables(groupings: pl.DataFrame) -> CategoricalVariables:
    """Encode each column with its levels sorted by name, except that a reference level such as "wild type" is first."""
    levels = [
        sorted(
            column.drop_nulls().unique(), key=lambda level: (not _REFERENCE_LEVEL.fullmatch(level.casefold()), level)
        )
        for column in groupings
    ]
    codes = [
        column.cast(pl.Enum(names)).to_physical().to_numpy() for column, names in zip(groupings, levels, strict=True)
    ]
    return CategoricalVariables(groupings.columns, np.array(codes, float).reshape(groupings.shape[::-1]).T, levels)
