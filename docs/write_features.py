"""Regenerate the tables of features.md from the feature definitions. `make docs` runs this script."""

import re
from pathlib import Path

from histoatlas_assets.sources.models.registry import find_model
from histoatlas_core.features import HISTOMICS
from histoatlas_core.features.landscape import COMPONENTS, LANDSCAPE
from histoatlas_core.features.nuclear import MEASURES, NUCLEAR
from histoatlas_core.features.registry import group_scores_by_class
from histoatlas_core.features.structural.definitions import STRUCTURAL

PAGE = Path(__file__).with_name("features.md")


def format_table(header, rows):
    """Format a Markdown table, omitting duplicate rows."""
    lines = [header, ["---"] * len(header), *dict.fromkeys(map(tuple, rows))]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_histomics_table():
    models = (find_model("compact", task, Path()) for task in ("cells", "tissue"))
    scores, rows = [group_scores_by_class(model.classes, model.scores) for model in models], []
    for feature in HISTOMICS:
        required_cells, (lowest, _) = ", ".join(map(" or ".join, feature.cells)), feature.get_reliability(*scores)
        reliability = "" if lowest is None else f"{lowest:.2f}"
        rows.append(
            [
                f"`{feature.name}`",
                feature.unit,
                feature.description,
                required_cells,
                "yes" if feature.log else "",
                reliability,
            ]
        )
    return format_table(["feature", "unit", "definition", "cell types needed", "log1p", "reliability"], rows)


def format_landscape_table():
    rows = []
    for feature in LANDSCAPE:
        component, separator, parameter = feature.name.partition("_share_")
        name = f"<map>{separator}{parameter}" if separator else feature.name
        description = (
            feature.description.replace(f" {COMPONENTS[component]} ", " `<map>` ") if separator else feature.description
        )
        rows.append([f"`{name}`", feature.unit, description, "yes" if feature.log else ""])
    maps = ", ".join(f"`{name}`" for name in COMPONENTS)
    return f"`<map>` is each of {maps}.\n\n" + format_table(["feature", "unit", "definition", "log1p"], rows)


def format_nuclear_table():
    rows = []
    for feature in (feature for feature in NUCLEAR if feature.name.startswith("area_")):
        (unit, measure_description), name = (
            MEASURES["area"],
            re.sub(r"\d+$", "<n>", feature.name.replace("area", "<measure>")),
        )
        description = re.sub(r"bin \d+", "bin `<n>`", feature.description.replace(measure_description, "`<measure>`"))
        rows.append([f"`{name}`", "the measure's" if feature.unit == unit else feature.unit, description])
    measures = format_table(
        ["`<measure>`", "unit", "the nuclei's"], ([f"`{name}`", *rest] for name, rest in MEASURES.items())
    )
    return f"{measures}\n" + format_table(["feature", "unit", "definition"], rows)


def format_structural_table():
    return format_table(
        ["feature", "unit", "definition"],
        ([f"`{feature.name}`", feature.unit, feature.description] for feature in STRUCTURAL),
    )


def refresh_page(page):
    formatters = {
        "histomics": format_histomics_table,
        "landscape": format_landscape_table,
        "nuclear": format_nuclear_table,
        "structural": format_structural_table,
    }
    for family, format_family in formatters.items():
        before, marker, rest = page.partition(f"<!-- {family}: written by `make docs` -->\n")
        page = f"{before}{marker}\n{format_family()}\n{rest[rest.index('<!-- end -->') :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(refresh_page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
