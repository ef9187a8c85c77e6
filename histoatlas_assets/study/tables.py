"""A study's tables, which are parsed lazily and at most once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import compute_fingerprint, hash_file
from histoatlas_assets.sources.tables.cache import CACHE_VERSION, MIN_CACHED_BYTES, TableCache
from histoatlas_assets.sources.tables.clinical.reader import (
    CLINICAL_SCHEMA,
    extract_barcode_sites,
    merge_clinical_frames,
    read_clinical,
    read_clinical_column,
    read_purities,
)
from histoatlas_assets.sources.tables.features import read_features
from histoatlas_assets.sources.tables.molecular.expression import read_expression
from histoatlas_assets.sources.tables.molecular.gene_sets import read_gene_sets
from histoatlas_assets.sources.tables.molecular.mutations import read_mutations
from histoatlas_assets.sources.tables.parsing.column_names import format_names, is_outcome, normalize_name
from histoatlas_assets.sources.tables.parsing.limits import check_size
from histoatlas_assets.sources.tables.parsing.matrix import (
    CategoricalMatrix,
    ParsedTables,
    PatientMatrix,
    find_patient_rows,
)
from histoatlas_assets.sources.tables.parsing.samples import open_patient_table
from histoatlas_assets.sources.tables.parsing.spec import ExpressionSpec, MatrixSpec
from histoatlas_assets.sources.tables.parsing.table import ParseReport
from histoatlas_assets.sources.tables.targets import read_categorical, read_continuous
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.settings.tables import TableSettings
from histoatlas_core.cohort.patients import match_patients
from histoatlas_core.features import HISTOMICS
from histoatlas_core.features.landscape import LANDSCAPE
from histoatlas_core.features.nuclear import NUCLEAR
from histoatlas_core.features.structural.definitions import STRUCTURAL

READER_VERSION = 3
"""A fingerprint input. Increment it when valid tables give different values, so that their results are recomputed."""

_FAMILIES = {"histomics": HISTOMICS, "landscape": LANDSCAPE, "nuclear": NUCLEAR, "structural": STRUCTURAL}


class PrecomputedFeatures(NamedTuple):
    values: pl.DataFrame
    """The column ``patient``, then the untransformed features."""
    cancer_types: pl.Series
    """The cancer type of each row of ``values``, or null if neither the feature tables nor their options give one."""
    log_transformed: list[str]


class TableJoin(NamedTuple):
    """The result of matching one table's patients with the study's patients."""

    kind: str
    path: str
    matched: list[str]
    missing: list[str]
    """The study's patients who are not in the table."""
    table_only: list[str]
    """The table's patients who are not in the study."""
    report: ParseReport


class StudyTables:
    """The tables under ``[tables]``. A kind is one of that section's keys, such as ``clinical``."""

    def __init__(self, root: Path, specs: TableSettings, label_columns: Sequence[str] = ()) -> None:
        """``label_columns`` are the clinical columns used as labels or groups. They are excluded from the features."""
        self.root, self.specs, self.label_columns = root, specs, label_columns
        self._clinical_columns: dict[str, pl.DataFrame | None] = {}
        self._cache = TableCache(root / ".cache" / "tables")
        self._fingerprint_inputs: dict[str, list[dict[str, Any]]] = {}
        self._parsed: dict[str, ParsedTables] = {}

    @cached_property
    def clinical(self) -> pl.DataFrame:
        """The merged clinical data. Purity tables fill in missing purities, and barcodes fill in missing sites."""
        clinical = self._read_tables("clinical").frames.get("patients", pl.DataFrame(schema=CLINICAL_SCHEMA))
        if self.specs.purity:
            clinical, _ = merge_clinical_frames(clinical, self._read_tables("purity").frames["patients"])
        return clinical.with_columns(pl.col("site").fill_null(extract_barcode_sites(clinical["patient"])))

    def get_clinical_rows(self, patients: Sequence[str]) -> pl.DataFrame:
        """Return one row per patient, in this order and spelling, with nulls for patients who are in no table."""
        rows = find_patient_rows(patients, self.clinical["patient"].to_list())
        return self.clinical.select(pl.all().gather(rows)).with_columns(patient=pl.Series(patients, dtype=pl.String))

    def get_clinical_column(self, name: str, patients: Sequence[str] | None, setting: str) -> pl.Series:
        """Return a clinical column as text for ``patients``, or all its non-null values if ``patients`` is None.

        A column of the files with that name is preferred to a column of ``CLINICAL_SCHEMA``. If neither exists, raise
        an InputError that names ``setting``, such as ``[classifier] label``.
        """
        if name not in self._clinical_columns:
            self._clinical_columns[name] = read_clinical_column(self.root, self.specs.clinical, name)
        column = self._clinical_columns[name]
        if column is None and name in CLINICAL_SCHEMA and self.clinical[name].is_not_null().any():
            column = self.clinical.select("patient", value=pl.col(name).cast(pl.String)).drop_nulls()
        if column is None:
            raise InputError(f"{SETTINGS_FILE}: {setting} = {name!r}, but {self._describe_missing_column(name)}")
        values = column["value"].alias(name)
        return values if patients is None else values.gather(find_patient_rows(patients, column["patient"].to_list()))

    def _describe_missing_column(self, name: str) -> str:
        if not self.specs.clinical:
            return "there is no clinical table. Set `clinical` under [tables]."
        names = [name for spec in self.specs.clinical for name in open_patient_table(self.root, spec).names if name]
        suggestion = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, names, 1))
        paths = " or ".join(str(self.root / spec.path) for spec in self.specs.clinical)
        return f"there is no such column in {paths}.{suggestion} Choose from {format_names(names, 20)}."

    def load_features(self) -> PrecomputedFeatures | None:
        if not (frames := self._read_tables("features").frames):
            return None
        return PrecomputedFeatures(frames["values"], frames["types"]["cancer_type"], frames["logged"]["name"].to_list())

    def load_expression(self) -> PatientMatrix | None:
        """Return expression by gene symbol on a log scale, or None if there is no table."""
        return next(iter(self._read_tables("expression").matrices), None)

    def load_mutations(self) -> PatientMatrix | None:
        """Return mutations as 1 (mutated), 0 (wild type) and NaN (not sequenced), or None if there is no table."""
        return next(iter(self._read_tables("mutations").matrices), None)

    def load_continuous_targets(self) -> list[PatientMatrix]:
        """Return one matrix per target set."""
        return self._read_tables("continuous").matrices

    def load_categorical_targets(self) -> list[CategoricalMatrix]:
        """Return one matrix per target set."""
        frames = self._read_tables("categorical").frames
        return [CategoricalMatrix(name, frame["patient"].to_list(), frame[:, 1:]) for name, frame in frames.items()]

    def load_gene_sets(self) -> dict[str, list[str]]:
        frames = self._read_tables("gene_sets").frames
        return dict(frames["sets"].iter_rows()) if frames else {}

    def set_cache_read_only(self) -> None:
        """Disable cache writes, for callers that must not modify the study directory."""
        self._cache = TableCache(self._cache.directory, read_only=True)

    def get_fingerprint_inputs(self, kind: str) -> list[dict[str, Any]]:
        """Return the content hash and the options of each table of this kind, for the fingerprint of an asset."""
        if kind not in self._fingerprint_inputs:
            inputs_per_table = []
            for spec in getattr(self.specs, kind):
                inputs = spec.model_dump(exclude={"path"}, exclude_defaults=True, mode="json")
                inputs |= {"content": self._hash_content(kind, spec.path), "reader": READER_VERSION}
                if isinstance(spec, ExpressionSpec) and spec.gene_ids:
                    inputs["gene_ids"] = self._hash_content(kind, spec.gene_ids)
                if kind in ("continuous", "categorical"):
                    inputs["file"] = Path(spec.path).name  # The file name may become the name of the target set.
                if kind == "features":
                    inputs["outcomes"] = self._list_outcome_columns()
                inputs_per_table.append(inputs)
            self._fingerprint_inputs[kind] = inputs_per_table
        return self._fingerprint_inputs[kind]

    def validate_tables(self, patients: Collection[str], families: Collection[str] = ("histomics",)) -> None:
        """Parse every table and raise InputError for the first problem. No result is modified.

        ``patients`` are the patients with slides, and ``families`` are the feature families measured on those slides.
        """
        for kind, _ in self.specs:
            self.get_fingerprint_inputs(kind)
        for kind, _ in self.specs:
            joins = list(self._iter_joins(kind, patients))
            if joins and joins[0].missing and not any(join.matched for join in joins):
                # A matrix's orientation can depend on other tables that the user may now correct, so discard its entry.
                self._cache.prune_entries([self._get_cache_key(other) for other, _ in self.specs if other != kind])
                is_matrix = isinstance(getattr(self.specs, kind)[0], MatrixSpec)
                orientation_advice = ', set patients = "columns" if patients are the columns' if is_matrix else ""
                raise InputError(
                    f"{', '.join(str(self.root / join.path) for join in joins)}: no patient matches. The table has "
                    f"{format_names(joins[0].table_only)}; the study has {format_names(joins[0].missing)}. "
                    f'Correct the IDs, select the ID column with id = "..."{orientation_advice}, '
                    f"or remove `{kind}` from [tables]."
                )
        if patients:
            self._validate_feature_names(families)
        self._validate_gene_sets()
        self._cache.prune_entries([self._get_cache_key(kind) for kind, _ in self.specs])

    def _validate_feature_names(self, families: Collection[str]) -> None:
        precomputed = self.load_features()
        imported_names = precomputed.values.columns if precomputed else []
        measured_names = [feature.name for family in families for feature in _FAMILIES[family]]
        if duplicates := [name for name in measured_names if name in imported_names]:
            raise InputError(
                f"{SETTINGS_FILE}: [tables] features has {format_names(duplicates)}, which is also measured on the "
                "slides. Exclude such columns with `columns`, or change their names with `rename`."
            )

    def _validate_gene_sets(self) -> None:
        if (gene_sets := self.load_gene_sets()) and (expression := self.load_expression()):
            genes = sorted({gene for members in gene_sets.values() for gene in members})
            if not expression.filter_present_names(genes):
                raise InputError(
                    f"{self.root / self.specs.gene_sets[0].path}: no gene is in {self.specs.expression[0].path}. The "
                    f"sets have {format_names(genes)}; the expression table has {format_names(expression.names)}. "
                    'Use gene symbols in both, or set gene_ids = "..." for the expression table.'
                )

    def list_joins(self, patients: Collection[str]) -> list[TableJoin]:
        """Match each table with ``patients`` and with the patients who have precomputed features."""
        return [join for kind, _ in self.specs for join in self._iter_joins(kind, patients)]

    def describe_coverage(self, patients: Collection[str]) -> list[str]:
        """Return lines that list, for each table, the matched patients and the exclusions with their reasons."""
        lines = []
        for join in self.list_joins(patients):
            total = len(join.matched) + len(join.missing)
            summary = (
                f"matches {len(join.matched)} of {total} patients" if total else f"{len(join.table_only)} patients"
            )
            lines.append(f"Table {join.kind}, {join.path}: {summary}")
            if join.missing:
                lines.append(f"  not in the table ({len(join.missing)}): {format_names(join.missing, 3)}")
            if join.table_only and total:
                lines.append(f"  only in the table ({len(join.table_only)}): {format_names(join.table_only, 3)}")
            lines += _format_report_details(join.report)
        for spec, report in zip(self.specs.gene_sets, self._read_tables("gene_sets").reports, strict=True):
            lines += [f"Table gene_sets, {spec.path}", *_format_report_details(report)]
        return lines

    def _iter_joins(self, kind: str, slide_patients: Collection[str]) -> Iterator[TableJoin]:
        if kind == "gene_sets" or not getattr(self.specs, kind):
            return
        patients = sorted(slide_patients)
        if kind != "features" and (precomputed := self.load_features()):
            imported_ids = precomputed.values["patient"]
            patients += imported_ids.filter(match_patients(imported_ids.to_list(), patients) < 0).to_list()
        for spec, report in zip(getattr(self.specs, kind), self._read_tables(kind).reports, strict=True):
            rows = match_patients(patients, report.patients).tolist()
            matched = [patient for patient, row in zip(patients, rows, strict=True) if row >= 0]
            missing = [patient for patient, row in zip(patients, rows, strict=True) if row < 0]
            table_only = [report.patients[row] for row in sorted(set(range(len(report.patients))) - set(rows))]
            yield TableJoin(kind, spec.path, matched, missing, table_only, report)

    def _hash_content(self, kind: str, path: str) -> str:
        try:
            check_size(self.root / path, "bytes", (self.root / path).stat().st_size)
            return hash_file(self.root / path)
        except OSError as error:
            problem = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
            raise InputError(
                f"{SETTINGS_FILE}: [tables] {kind} refers to {self.root / path}, which {problem}. Correct the path."
            ) from error

    def _list_outcome_columns(self) -> list[str]:
        """Return the label columns, and the original names of columns that are renamed to an outcome or a label."""
        label_keys = {normalize_name(name) for name in self.label_columns}
        renamed = [pair for spec in self.specs.clinical for pair in spec.rename.items()]
        return sorted(
            [
                *self.label_columns,
                *(old for old, new in renamed if is_outcome(new) or normalize_name(new) in label_keys),
            ]
        )

    def _get_known_patients(self) -> set[str]:
        """Return the patients of the clinical and feature tables, which determine the orientation of a matrix."""
        reports = self._read_tables("clinical").reports + self._read_tables("features").reports
        return {patient for report in reports for patient in report.patients}

    def _get_cache_key(self, kind: str) -> str:
        label_columns = self.label_columns if kind == "clinical" else ()
        return f"{kind}-{compute_fingerprint(self.get_fingerprint_inputs(kind), CACHE_VERSION, *label_columns)}"

    def _read_tables(self, kind: str) -> ParsedTables:
        if kind not in self._parsed:
            root, specs = self.root, getattr(self.specs, kind)
            readers: dict[str, Callable[[], ParsedTables]] = {
                "clinical": lambda: read_clinical(root, specs, self.label_columns),
                "purity": lambda: read_purities(root, specs),
                "features": lambda: read_features(root, specs, self._list_outcome_columns()),
                "expression": lambda: read_expression(root, specs, self._get_known_patients),
                "mutations": lambda: read_mutations(root, specs, self._get_known_patients),
                "continuous": lambda: read_continuous(root, specs, self._get_known_patients),
                "categorical": lambda: read_categorical(root, specs),
                "gene_sets": lambda: read_gene_sets(root, specs),
            }
            parse, cache_key = readers[kind], self._get_cache_key(kind)
            if not specs:
                self._parsed[kind] = ParsedTables()
            elif sum((root / spec.path).stat().st_size for spec in specs) < MIN_CACHED_BYTES:
                self._parsed[kind] = parse()
            else:
                self._parsed[kind] = self._cache.get_or_parse(cache_key, lambda: self._verify_unchanged(kind, parse()))
        return self._parsed[kind]

    def _verify_unchanged(self, kind: str, parsed: ParsedTables) -> ParsedTables:
        """Raise InputError if a file changed during parsing, so that no entry is cached under the wrong hash."""
        for spec, inputs in zip(getattr(self.specs, kind), self.get_fingerprint_inputs(kind), strict=True):
            if self._hash_content(kind, spec.path) != inputs["content"]:
                raise InputError(f"{self.root / spec.path} changed while it was read. Run again once it is complete.")
        return parsed


def _format_report_details(report: ParseReport) -> list[str]:
    exclusions = [
        f"  excluded {reason} ({len(names)}): {format_names(names, 3)}"
        for reason, names in report.excluded_by_reason.items()
    ]
    return [f"  {note}" for note in report.notes] + exclusions
