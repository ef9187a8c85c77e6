"""Normalize and classify column names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from histoatlas_assets.errors import InputError, format_truncated_list

_GDC_ENTITY_PREFIX = re.compile(r"^(cases|project|demographic|diagnoses)\.")


def split_words(name: str) -> list[str]:
    """Return the lower-case alphanumeric words of ``name``."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold().replace("μ", "u"))


@lru_cache(1 << 12)
def normalize_name(name: str) -> str:
    """Return a comparison key that is equal for ``os_days``, ``OS (days)`` and ``osDays``."""
    return "".join(split_words(_GDC_ENTITY_PREFIX.sub("", name)))


def normalize_names(names: str) -> tuple[str, ...]:
    """Return the comparison key of each whitespace-separated name."""
    return tuple(normalize_name(name) for name in names.split())


def format_names(names: Iterable[str], max_count: int = 5) -> str:
    """Return a quoted, truncated list of names for a message."""
    return format_truncated_list((repr(name[:60]) for name in names), max_count)


# Each tuple lists synonyms in order of precedence.
PATIENT_COLUMNS = normalize_names(
    "patient patient_id bcr_patient_barcode tcga_participant_barcode case_submitter_id submitter_id patient_barcode "
    "patient_identifier patient_number patient_no participant participant_id subject subject_id case_id case "
    "tumor_sample_barcode sample_id sample sample_barcode sample_name barcode array id"
)
GENE_COLUMNS = normalize_names(
    "hugo_symbol gene_symbol hgnc_symbol gene_name symbol gene genes gene_id ensembl_id ensembl_gene_id ensembl "
    "entrez_gene_id entrez_id entrez"
)
CANCER_TYPE_COLUMNS = normalize_names("cancer_type cancer_type_acronym cancer_type_abbreviation tcga_study project_id")
SAMPLE_TYPE_COLUMNS = normalize_names("sample_type sample_type_description tissue_type")
CLINICAL_SYNONYMS = {
    "cancer_type": CANCER_TYPE_COLUMNS,
    "age": normalize_names(
        "age age_years age_y age_yrs age_in_years age_at_initial_pathologic_diagnosis age_at_index diagnosis_age "
        "age_at_diagnosis age_at_diagnosis_years"
    ),
    "sex": normalize_names("sex gender sex_at_birth"),
    "stage": normalize_names(
        "stage ajcc_pathologic_tumor_stage ajcc_pathologic_stage pathologic_stage pathological_stage path_stage "
        "ajcc_stage tumor_stage tumour_stage clinical_stage ajcc_clinical_stage figo_stage"
    ),
    "site": normalize_names("site tissue_source_site tissue_source_site_code tss"),
    "purity": normalize_names("purity tumor_purity tumour_purity"),
    **{
        f"{axis}_stage": normalize_names(
            f"{axis}_stage path_{axis}_stage ajcc_pathologic_{axis} pathologic_{axis} ajcc_clinical_{axis}"
        )
        for axis in "tnm"
    },
    "msi": normalize_names("msi msi_status"),
    "redacted": normalize_names("redacted redaction"),
}
CLINICAL_KEYS = frozenset(name for names in CLINICAL_SYNONYMS.values() for name in names)
_IDENTIFIER_KEYS = frozenset(
    PATIENT_COLUMNS
    + SAMPLE_TYPE_COLUMNS
    + normalize_names("slide file filename index row no nr unnamed_0 index_level_0")
)

_ENDPOINT_WORDS = frozenset(
    split_words(
        "os pfs pfi dss dfs dfi rfs dmfs css survival surv vital futime fustat deceased censored censoring censor "
        "followup"
    )
)
_EVENT_WORDS = frozenset(
    split_words(
        "death dead died alive mortality event events status outcome recurrence recurred relapse relapsed progression "
        "progressed metastasis follow fu contact time duration days months years weeks efs ttp ttr tte"
    )
)
_FILLER_WORDS = frozenset(
    split_words(
        "to of in at since from until is has up last first new tumor tumour dx diagnosis disease free specific overall "
        "cause date year yr month day flag indicator observed known patient distant local birth cr d y m"
    )
)
_TIME_WORDS = frozenset(split_words("time futime duration days months years weeks"))


def _split_camel_case(name: str) -> list[str]:
    return split_words(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", name))


def is_outcome(name: str) -> bool:
    """Return whether a column is a patient outcome, as ``days_to_death`` is and ``cell_death_density`` is not."""
    words = _split_camel_case(name)
    if _ENDPOINT_WORDS.intersection(words) or re.fullmatch(
        r"(os|pfs|pfi|dss|dfs|dfi|rfs|surv|survival)(time|days|months|years|event|status)|vitalstatus",
        normalize_name(name),
    ):
        return True
    keywords = [word for word in words if word not in _FILLER_WORDS and not re.fullmatch(r"\d+(y|yr|m)?", word)]
    return bool(keywords) and _EVENT_WORDS.issuperset(keywords)


def is_time(name: str) -> bool:
    """Return whether a column name denotes a duration, other than one that refers to birth or diagnosis."""
    words = _split_camel_case(name)
    return not _TIME_WORDS.isdisjoint(words) and {"birth", "diagnosis"}.isdisjoint(words)


def is_identifier_column(name: str) -> bool:
    """Return whether a column identifies or numbers the rows, and is therefore not a measurement."""
    words = _split_camel_case(name)
    return not words or normalize_name(name) in _IDENTIFIER_KEYS or words[-1] in ("id", "barcode", "uuid")


def select_by_pattern(path: Path, pattern: str | None, *spellings: Sequence[str]) -> list[int]:
    """Return the indices of the names that match ``pattern`` (the ``columns`` option), or all indices if it is None.

    ``spellings`` are alternative lists of the same names. They are tried in order, first case-sensitively and then
    case-insensitively, until one matches.
    """
    if pattern is None:
        return list(range(len(spellings[0])))
    for flags in (re.NOFLAG, re.IGNORECASE):
        search = re.compile(pattern, flags).search
        for names in spellings:
            if indices := [index for index, name in enumerate(names) if search(name)]:
                return indices
    raise InputError(f"{path}: columns = {pattern!r} matches none of {format_names(spellings[0], 10)}. Correct it.")
