"""Feature definitions, from which the docs, the null reasons and the log transforms are derived."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from histoatlas_core.features.context import CellTypes, FeatureContext

ClassScores = Mapping[str, Sequence[float]]
"""For each class that a model predicts, its score on each held-out dataset that labels the class."""


def group_scores_by_class(classes: Iterable[str], scores: Mapping[str, float]) -> ClassScores:
    """Group a model's F1 and IoU scores, keyed ``<set>/<class>_<measure>``, by class."""
    class_scores = [(key.rpartition("/")[2], value) for key, value in scores.items()]
    return {name: [value for key, value in class_scores if key in (f"{name}_f1", f"{name}_iou")] for name in classes}


@dataclass(frozen=True)
class FeatureDefinition:
    """The name, unit and description of a feature, and the classes that it requires."""

    name: str
    unit: str
    description: str
    _: KW_ONLY
    cells: tuple[CellTypes, ...] = ()
    """The cell model must predict at least one type from each group."""
    tissue: tuple[str, ...] = ("tumor",)
    """The tissue model must predict all of these classes."""
    log: bool = False
    """Whether the statistics use the log1p of the feature."""

    def get_unsupported_reason(self, cell_types: Collection[str], tissue_classes: Collection[str]) -> str | None:
        """Return why models that predict these classes cannot produce the feature, or None if they can."""
        missing = [" or ".join(group) for group in self.cells if not set(group) & set(cell_types)]
        missing += [f"{name} tissue" for name in self.tissue if name not in tissue_classes]
        return f"the segmentation cannot tell {', '.join(missing)}" if missing else None

    def get_reliability(self, cells: ClassScores, tissue: ClassScores) -> tuple[float | None, str | None]:
        """Return the lowest held-out score of the required classes, and a description of each class's scores.

        The score is None if any required class has no score.
        """
        unsupported_reason = self.get_unsupported_reason(cells, tissue)
        if unsupported_reason:
            return None, unsupported_reason
        scores_by_class = {f"{name} cells, F1": cells[name] for group in self.cells for name in group if name in cells}
        scores_by_class |= {f"{name} tissue, IoU": tissue[name] for name in self.tissue}
        description = "; ".join(f"{name} {_format_score_range(scores)}" for name, scores in scores_by_class.items())
        is_fully_scored = bool(scores_by_class) and all(scores_by_class.values())
        lowest_score = min(map(min, scores_by_class.values())) if is_fully_scored else None
        return lowest_score, description or None


def _format_score_range(scores: Sequence[float]) -> str:
    return "–".join(dict.fromkeys(f"{extreme(scores):.2f}" for extreme in (min, max))) if scores else "not measured"


@dataclass(frozen=True)
class HistomicFeature(FeatureDefinition):
    """A feature with its own function, which computes it from the masks and nuclei."""

    measure: Callable[[FeatureContext], float]
