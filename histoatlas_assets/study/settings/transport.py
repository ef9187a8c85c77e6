"""The ``[transport]`` settings section."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from histoatlas_assets.sources.tables.parsing.spec import NonEmptyString, ensure_list
from histoatlas_assets.strict_toml import StrictModel
from histoatlas_assets.study.settings.labels import ColumnValues
from histoatlas_core.features.structural.definitions import FIELD_BLOCKS
from histoatlas_core.prediction.transport.config import PassRuleConfig

FAMILY_BLOCKS = "histomics", "landscape", "nuclear", "ready_made"
Names = Annotated[tuple[NonEmptyString, ...], BeforeValidator(ensure_list)]


class TransportSettings(StrictModel, PassRuleConfig):
    """The label, the samples and the feature blocks to test, and the core's pass rule."""

    label: NonEmptyString = "label"
    """A column of the clinical table, or of the patch table."""
    positive: Annotated[ColumnValues, Field(min_length=1)]
    negative: ColumnValues = ()
    """Required if the column has more than one other value. ``*`` selects all of them."""
    patches: NonEmptyString | None = None
    """A directory of labelled patches, or their table. If it is not set, the cohort is tested."""
    patches_per_class: PositiveInt | None = None
    """The maximum number of patches per class and slide."""
    cancer_types: Names = ()
    block: Annotated[Names, Field(min_length=1)] = ("structural",)
    baseline: Names = ()
    strong_block: Names = ()
    strong_baseline: Names = ()
    blocks: dict[NonEmptyString, NonEmptyString] = Field(default_factory=dict)
    """User-defined blocks: maps each name to a regular expression that selects the block's columns."""

    @model_validator(mode="before")
    @classmethod
    def _apply_default_baselines(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        block, defaults = list(ensure_list(values.get("block", "structural"))), {}
        if all(isinstance(name, str) and name in FIELD_BLOCKS and name != "colour" for name in block):
            defaults["baseline"] = ["colour"]
        if block == ["structural"]:
            defaults |= {
                "strong_baseline": ["colour", "texture", "optical"],
                "strong_block": ["geometry", "relational"],
            }
        return defaults | values

    @field_validator("blocks")
    @classmethod
    def _validate_block_patterns(cls, blocks: dict[str, str]) -> dict[str, str]:
        for name, pattern in blocks.items():
            if name in (*FIELD_BLOCKS, *FAMILY_BLOCKS, "chance") or " + " in name:
                raise ValueError(f"the name {name!r} is reserved. Choose another")
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from error
        return blocks

    @model_validator(mode="after")
    def _validate_option_combination(self) -> Self:
        valid_names = [*FIELD_BLOCKS, *(() if self.patches else FAMILY_BLOCKS), *self.blocks]
        if unknown := [name for name in self.required_blocks if name not in valid_names]:
            raise ValueError(
                f"there is no block {unknown[0]!r}. Choose from {', '.join(valid_names)}, or add it to `blocks`"
            )
        if self.patches and self.cancer_types:
            raise ValueError("`cancer_types` filters the cohort's patients and does not apply to `patches`. Remove one")
        if self.patches_per_class and not self.patches:
            raise ValueError("`patches_per_class` needs `patches`")
        return self

    @property
    def required_blocks(self) -> list[str]:
        """The blocks that the contrasts use."""
        strong_names = self.strong_baseline + self.strong_block if self.strong_block else ()
        return list(dict.fromkeys(self.baseline + self.block + strong_names))

    @property
    def columns(self) -> tuple[str, ...]:
        """The clinical columns that this section uses."""
        return () if self.patches else (self.label,)
