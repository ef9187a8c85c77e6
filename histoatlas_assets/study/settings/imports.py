"""The ``[imports]`` settings section, which maps other programs' class names and type numbers to HistoAtlas classes."""

from pydantic import Field, ValidationInfo, field_validator

from histoatlas_assets.sources.segmentations.class_mapping import CLASS_SYNONYMS
from histoatlas_assets.strict_toml import StrictModel


class ImportSettings(StrictModel):
    cells: dict[str, str] = Field(default_factory=dict)
    tissue: dict[str, str] = Field(default_factory=dict)

    @field_validator("cells", "tissue")
    @classmethod
    def _validate_class_mapping(cls, mapping: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        valid_classes = CLASS_SYNONYMS[str(info.field_name)]
        for source_class, target_class in mapping.items():
            if target_class not in valid_classes:
                raise ValueError(
                    f"{source_class!r} is mapped to {target_class!r}; choose from {', '.join(valid_classes)}"
                )
        return mapping
