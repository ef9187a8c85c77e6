"""``histoatlas init``: infer settings from the files in a study directory, and list the remaining problems."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
import tomlkit
from rich.progress import track

from histoatlas_assets.atomic_io import write_atomically
from histoatlas_assets.cli.terminal import console
from histoatlas_assets.errors import InputError, SlideError, format_truncated_list
from histoatlas_assets.sources.gdc.remote import get_receipt_path
from histoatlas_assets.sources.slides.discovery import find_slides
from histoatlas_assets.sources.slides.reader import MissingResolutionError, open_slide
from histoatlas_assets.sources.tables.detection import NUMERIC_KIND, SURVIVAL_KIND, detect_table_kinds
from histoatlas_assets.study.scaffold import detection
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.settings.slides import SlideSettings
from histoatlas_assets.study.settings.tables import TableSettings
from histoatlas_assets.study.slides import Slide, describe_unused_inputs, list_slides
from histoatlas_assets.study.tables import StudyTables
from histoatlas_core.cohort.patients import match_patients
from histoatlas_core.cohort.selection import DEFAULT_CANCER_TYPE

_TABLE_FILE = re.compile(r"\.(csv|tsv|tab|txt|xlsx|xls|ods|parquet|maf|gmt|gct)(\.(gz|bz2|xz))?$|_xena_sp(\.gz)?$")
_MAX_SEARCH_DEPTH = 3
_MAX_TABLES_PER_DIRECTORY = 40
"""A subdirectory with more tables than this is assumed to hold one per slide, and is ignored."""
_MAX_LISTED_NAMES = 10
_SLIDE_KEYS = {
    "folder": ("slides", "searched recursively; a first-level subdirectory names the cancer type"),
    "manifest": ("slides.csv", "one row per slide: patient, cancer type, µm/px, imported segmentations"),
    "patient": ("^[^ _]+", "a regular expression that finds the patient in a file's name"),
    "cancer_type": ("BRCA", "overrides the names of the subdirectories"),
    "mpp": (0.5, "µm per pixel, only for files that state none or an impossible one"),
}
_TABLE_KEYS = {
    "clinical": ("clinical.csv", "patient, os_days, os_event, age, sex, stage, ..."),
    "purity": ("absolute.txt", "tumour purity, if the clinical table has none"),
    "features": ("features.csv", "precomputed features; with them, no slides are needed"),
    "expression": ("expression.tsv.gz", "genes as rows or as columns"),
    "mutations": ("mutations.maf.gz", "a MAF, or 0, 1 and blank with one column per gene"),
    "continuous": ("cibersort.tsv", "any numeric targets"),
    "categorical": ("subtypes.csv", "any groupings"),
    "gene_sets": ("hallmark.gmt", "a GMT file"),
}

_HEADING = "# HistoAtlas settings. Paths are relative to this file. Every key is optional.\n"
_SLIDE_SECTIONS = """
[slides]
{slides}

[qc]
min_tissue_mm2 = 1.0  # a slide with less viable tissue is excluded
artefacts = true  # look for pen and blur

[models]
tissue = "compact"  # the embedded model; or "bcss", or a directory written by `histoatlas train`
cells = "compact"  # or "histoplus", "hovernet", "threshold"

[features]
families = ["histomics"]  # also "landscape", "nuclear", "structural"
"""
_TABLE_SECTIONS = """
[tables]  # each is a path, a table of options, or a list of either
# clinical = {{ path = "ours.xlsx", id = "Case", rename = {{ "Follow-up" = "os_months", "Died" = "os_event" }} }}
{tables}

# [classifier]  # classify two groups of a clinical column from their features
# label = "subtype"
# positive = "TFE3"
"""


@dataclass
class _SettingsDraft:
    root: Path
    settings: dict[str, Any] = field(default_factory=dict)
    """The keys of ``[slides]`` and ``[tables]``."""
    findings: list[str] = field(default_factory=list)
    """What was inferred, for the user to confirm."""
    problems: list[str] = field(default_factory=list)

    @property
    def slide_settings(self) -> SlideSettings:
        return SlideSettings(**{name: value for name, value in self.settings.items() if name in _SLIDE_KEYS})

    def format_settings(self, examples: dict[str, Any]) -> str:
        return "\n".join(
            f"{'' if name in self.settings else '# '}{name} = {_format_toml_value(self.settings.get(name, example))}  "
            f"# {comment}"
            for name, (example, comment) in examples.items()
        )

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problems.append(str(error))


def _format_toml_value(value: Any) -> str:
    """Format ``value`` as inline TOML. ``{path = x}`` and ``[x]`` are shortened to ``x``."""
    if isinstance(value, list):
        return _format_toml_value(value[0]) if len(value) == 1 else f"[{', '.join(map(_format_toml_value, value))}]"
    if not isinstance(value, dict):
        return str(tomlkit.item(value).as_string())
    pairs = (f"{tomlkit.key(name).as_string()} = {_format_toml_value(item)}" for name, item in value.items())
    return _format_toml_value(value["path"]) if list(value) == ["path"] else f"{{ {', '.join(pairs)} }}"


def _iter_table_files(directory: Path, depth: int = _MAX_SEARCH_DEPTH) -> Iterator[Path]:
    entries = sorted(path for path in directory.glob("[!.~]*") if path.name not in ("results", "results-dry-run"))
    files = [path for path in entries if _TABLE_FILE.search(path.name.lower()) and path.is_file()]
    if depth == _MAX_SEARCH_DEPTH or len(files) <= _MAX_TABLES_PER_DIRECTORY:
        yield from files
    for path in entries:
        if depth > 1 and path.is_dir():
            yield from _iter_table_files(path, depth - 1)


def _find_tables(draft: _SettingsDraft, slides: list[str]) -> None:
    """Detect the kind of each table in the study directory, and add the manifest and the tables to the draft."""
    root, unused_reasons = draft.root, {}
    tables_by_kind: dict[str, list[Any]] = {
        kind: [] for kind in ("manifest", *_TABLE_KEYS, NUMERIC_KIND, SURVIVAL_KIND)
    }
    for path in _iter_table_files(root):
        name = path.relative_to(root).as_posix()
        try:
            for kind in detect_table_kinds(root, name):
                tables_by_kind[kind].append(name)
        except InputError as error:
            unused_reasons[name] = " ".join(str(error).replace(str(path), "it").split())
    manifests, numeric_tables, survival_tables = (
        tables_by_kind.pop("manifest"),
        tables_by_kind.pop(NUMERIC_KIND),
        tables_by_kind.pop(SURVIVAL_KIND),
    )
    candidates = manifests or [*tables_by_kind["clinical"], *tables_by_kind["categorical"], *unused_reasons]
    manifest = (
        detection.find_manifest(root, candidates, slides) if manifests or detection.requires_manifest(slides) else None
    )
    if manifest := manifest or ({"path": manifests[0]} if manifests else None):
        name = manifest["path"]
        draft.settings["manifest"] = manifest
        unused_reasons = {other: reason for other, reason in unused_reasons.items() if other != name}
        unused_reasons |= {other: "a study has one manifest" for other in manifests if other != name}
        for names in (*tables_by_kind.values(), numeric_tables, survival_tables):
            names[:] = [other for other in names if other != name]
        with draft.collect_errors():
            tables_by_kind["clinical"] += filter(None, [detection.find_clinical_table(root, manifest)])
    # Unclassified numeric tables are targets, unless the study has no other source of features.
    tables_by_kind["continuous" if slides or tables_by_kind["features"] or manifest else "features"] += numeric_tables
    # Other tables with survival columns are used only if there is no clinical table. The first table takes
    # precedence, so TCGA-CDR, whose endpoints are curated, goes first.
    tables_by_kind["clinical"] = sorted(
        tables_by_kind["clinical"] or survival_tables, key=lambda name: "tcga-cdr" not in str(name).lower()
    )
    draft.settings |= {kind: tables for kind, tables in tables_by_kind.items() if tables}
    draft.findings += [
        f"{kind} = {_format_toml_value(value)}" for kind, value in draft.settings.items() if kind != "folder"
    ]
    draft.findings += [f"not used: {name}: {reason}" for name, reason in unused_reasons.items()]


def _read_clinical(draft: _SettingsDraft) -> pl.DataFrame:
    """Read the clinical table. Return an empty one if it is absent or invalid."""
    tables = StudyTables(draft.root, TableSettings(clinical=draft.settings.get("clinical", ())))
    tables.set_cache_read_only()
    with draft.collect_errors():
        return tables.clinical
    return StudyTables(draft.root, TableSettings()).clinical


def _find_unmatched_slides(slides: list[Slide], patients: pl.Series) -> list[Slide]:
    rows = match_patients([slide.patient for slide in slides], patients.to_list())
    return [slide for slide, row in zip(slides, rows, strict=True) if row < 0]


def _match_slide_patients(draft: _SettingsDraft, slides: list[Slide], patients: pl.Series) -> list[Slide]:
    """Match slides to ``patients``, inferring a file name pattern if few match. Return the updated slides."""
    unmatched_slides = _find_unmatched_slides(slides, patients) if len(patients) else []
    has_few_matches = 2 * (len(slides) - len(unmatched_slides)) < min(len(slides), len(patients))
    pattern = detection.find_patient_pattern([s.name for s in slides], patients.to_list()) if has_few_matches else None
    if pattern == detection.FIRST_NUMBER_PATTERN:  # the number could equally be a scan number
        draft.problems.append(
            f"If the first number in a file's name is its patient, set patient = '{pattern}' in [slides]."
        )
    elif pattern:
        draft.settings["patient"] = pattern
        slides = list_slides(draft.root, draft.slide_settings)
        unmatched_slides = _find_unmatched_slides(slides, patients)
        example = next(slide for slide in slides if slide not in unmatched_slides)
        draft.findings.append(
            f"patient = {_format_toml_value(pattern)}, so {example.name} is assigned to patient {example.patient}"
        )
    if len(unmatched_slides) == len(slides):
        draft.problems.append(
            f"No slide's patient ({format_truncated_list((s.patient for s in slides), 3)}) is in the clinical table "
            f"({format_truncated_list(patients, 3)}). Set `patient` or `manifest` in [slides] to link them."
        )
    elif unmatched_slides:
        draft.problems.append(
            f"The clinical table has no row for the patients of "
            f"{format_truncated_list(s.name for s in unmatched_slides)}."
        )
    if repeated_patients := [
        patient for patient, count in Counter(slide.patient for slide in slides).items() if count > 1
    ]:
        draft.findings.append(
            f"the slide with the most tissue will represent each of {format_truncated_list(repeated_patients)}"
        )
    return slides


def _infer_cancer_types(draft: _SettingsDraft, slides: list[Slide], clinical: pl.DataFrame) -> None:
    untyped_slides = _find_unmatched_slides(slides, clinical.drop_nulls("cancer_type")["patient"])
    subdirectories = sorted(
        {slide.subdirectory for slide in untyped_slides if slide.subdirectory and not slide.cancer_type}
    )
    if detection.has_batch_names(subdirectories):
        draft.settings["cancer_type"] = DEFAULT_CANCER_TYPE
        draft.findings.append(
            f'cancer_type = "{DEFAULT_CANCER_TYPE}", since the subdirectories look like batches: '
            f"{format_truncated_list(subdirectories)}"
        )
    elif subdirectories:
        draft.findings.append(
            f"cancer types, from the subdirectories: {format_truncated_list(subdirectories, _MAX_LISTED_NAMES)}. "
            "If they are something else, set `cancer_type` in [slides]."
        )


def _check_slide_headers(draft: _SettingsDraft, slides: list[Slide]) -> None:
    """Read each slide's header, to find in seconds the errors that would otherwise occur hours into a run."""
    slides_without_mpp, errors = [], []
    local_slides = [slide for slide in slides if slide.has_image and not get_receipt_path(slide.path).exists()]
    for slide in track(
        local_slides, "Opening the slides", console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            with open_slide(slide.path, slide.mpp, header_only=True):
                pass
        except MissingResolutionError:
            slides_without_mpp.append(slide.name)
        except SlideError as error:
            errors.append(str(error))
    if slides_without_mpp:
        manifest_name = draft.settings["manifest"]["path"] if "manifest" in draft.settings else "a manifest"
        draft.problems.append(
            f"These state no µm/px, or an impossible one: "
            f"{format_truncated_list(slides_without_mpp, _MAX_LISTED_NAMES)}. "
            f"Add a column `mpp` to {manifest_name}, or set `mpp` in [slides] if they all have the same resolution."
        )
    if errors:
        draft.problems.append(format_truncated_list(errors, _MAX_LISTED_NAMES, "\n  - "))


def write_settings(root: Path) -> None:
    """Write ``histoatlas.toml`` in ``root``, and print what was inferred and what the user must still correct."""
    settings_path = root / SETTINGS_FILE
    if settings_path.exists():
        raise InputError(f"{settings_path} already exists. Edit it, or delete it to start again.")
    if root.is_file():
        raise InputError(f"{root} is a file. Pass the study directory.")
    draft, names = _SettingsDraft(root), [name for name in find_slides(root) if not name.startswith("results/")]
    if top_directories := {name.partition("/")[0] if "/" in name else "." for name in names}:
        only_directory = next(iter(top_directories)) if len(top_directories) == 1 else "."
        directory = draft.settings["folder"] = "slides" if "slides" in top_directories else only_directory
        names = [Path(name).relative_to(directory).as_posix() for name in names if Path(name).is_relative_to(directory)]
    _find_tables(draft, names)
    clinical = _read_clinical(draft)
    with draft.collect_errors():
        if slides := list_slides(root, draft.slide_settings) if names or "manifest" in draft.settings else []:
            slides = _match_slide_patients(draft, slides, clinical["patient"])
            _infer_cancer_types(draft, slides, clinical)
            draft.findings += describe_unused_inputs(root, draft.slide_settings)
            _check_slide_headers(draft, slides)
        elif "features" not in draft.settings:
            draft.problems.append(f"Put slides in {root / 'slides'}, or name a table of `features` in [tables].")
    only_tables = "features" in draft.settings and draft.settings.keys().isdisjoint(_SLIDE_KEYS)
    template = _HEADING + ("" if only_tables else _SLIDE_SECTIONS) + _TABLE_SECTIONS
    with write_atomically(settings_path) as staging_path:
        staging_path.write_text(
            template.format(slides=draft.format_settings(_SLIDE_KEYS), tables=draft.format_settings(_TABLE_KEYS)),
            encoding="utf-8",
        )
    slide_noun = "slide" if len(names) == 1 else "slides"
    scope = "for a study of tables alone" if only_tables else f"for {len(names):,} {slide_noun}"
    console.print(f"Wrote {settings_path}, {scope}.", *draft.findings, sep="\n  ")
    if draft.problems:
        console.print("Left to do:", *draft.problems, sep="\n  - ")
    console.print(f"Check it, then: histoatlas run {root}")
