"""Map the class names of other programs to HistoAtlas cell types and tissue classes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from histoatlas_assets.errors import SlideError, format_truncated_list
from histoatlas_assets.sources.tables.parsing.column_names import split_words

UNCLASSIFIED, WILDCARD_CLASS = "unclassified", "*"
_INTENSITY = re.compile(r":\s*(Positive|Negative|[123]\+)$")

CLASS_SYNONYMS = {
    "cells": {
        "tumor": "tumor cancer neoplastic neopla malignant malignantepithelial",
        "lymphocyte": "lymphocyte til stil inflammatory inflam immune",
        "fibroblast": "fibroblast connective connec connectivetissue stroma stromal spindle spindleshaped",
        "plasmocyte": "plasmocyte plasma",
        "neutrophil": "neutrophil",
        "eosinophil": "eosinophil",
        "red_blood_cell": "redblood erythrocyte rbc",
        "apoptotic_body": "apoptoticbody apoptoticbodies apoptotic apoptosis",
        "mitotic_figure": "mitoticfigure mitotic mitosis mitoses",
        "other": "other unclassified unknown nolabe miscellaneous macrophage muscle endothelial minorstromal "
        "epithelial nonneoplasticepithelial noneo dead necros",
    },
    "tissue": {
        "whitespace": "whitespace background glass",
        "tumor": "tumor cancer carcinoma invasivetumor malignant",
        "stroma": "stroma",
        "necrosis": "necrosis necrotic",
        "normal_epithelium": "normalepithelium",
        "tils": "til immune lymphocyte inflammatory",
        "blood": "blood hemorrhage haemorrhage",
        "junk": "junk ignore artefact artifact",
        "other": "other fat adipose",
    },
}
"""The names recognised without a mapping, by section and class: lower case, with no spaces, "cell" or plural s."""

_CLASS_BY_SYNONYM = {
    section: {name: target for target, names in classes.items() for name in names.split()}
    for section, classes in CLASS_SYNONYMS.items()
}


def _lookup_synonym(section: str, name: str) -> str | None:
    normalized = "".join(word for word in split_words(name) if word not in ("cell", "cells")).replace("tumour", "tumor")
    return _CLASS_BY_SYNONYM[section].get(normalized) or _CLASS_BY_SYNONYM[section].get(normalized.removesuffix("s"))


def resolve_class_name(section: str, name: str, class_mapping: Mapping[str, str]) -> str | None:
    """Return the class for ``name`` in ``section`` (``cells`` or ``tissue``), or None if it is unmapped.

    ``class_mapping`` takes precedence over the synonyms, and ``Tumor: Positive`` falls back to ``Tumor``.
    """
    class_mapping = {source.strip().casefold(): target for source, target in class_mapping.items()}
    for candidate in (name, _INTENSITY.sub("", name)):
        if resolved := class_mapping.get(candidate.strip().casefold()) or _lookup_synonym(section, candidate):
            return resolved
    return class_mapping.get(WILDCARD_CLASS)


def build_unmapped_classes_error(path: Path | str, section: str, counts: Mapping[str, int]) -> SlideError:
    """Build the error for unmapped classes, which cannot be ignored because their counts would become false zeros."""
    names = sorted(counts, key=lambda name: (-counts[name], name))
    listing = format_truncated_list((f"{name[:60]!r} ({counts[name]:,})" for name in names), 20)
    key = json.dumps(names[0][:200], ensure_ascii=False)
    return SlideError(
        f"{path} has classes that are not mapped: {listing}. Give each a line under [imports.{section}] in "
        f'histoatlas.toml, such as {key} = "other", or in Python an entry in `classes`. '
        f"Choose from {', '.join(CLASS_SYNONYMS[section])}."
    )
