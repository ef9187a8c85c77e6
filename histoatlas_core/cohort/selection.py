"""Cohort selection: cancer type names, one slide per patient, and exclusion reasons."""

from collections import Counter
from collections.abc import Collection

import polars as pl

from histoatlas_core.cohort.barcodes import find_barcode

POOLED_COHORT = "PANCAN"
DEFAULT_CANCER_TYPE = "ALL"
ENDPOINTS = ("os", "pfs", "dss", "dfs")
OUT_OF_DOMAIN = ("KIRC", "KIRP", "KICH", "DLBC", "LAML", "LGG", "GBM", "SKCM", "PCPG")
"""Cancer types whose cells the segmentation models were not designed for."""
MIN_SLIDES_FOR_TUMOR_CHECK = 5
ESCAPED_POOLED_COHORT = f"{POOLED_COHORT} (own)"
"""Replacement for a user's cancer type that has the same name as the pooled cohort."""

TCGA_TYPES = (
    *("ACC", "BLCA", "BRCA", "CESC", "CHOL", "COAD", "DLBC", "ESCA", "GBM", "HNSC", "KICH", "KIRC", "KIRP", "LAML"),
    *("LGG", "LIHC", "LUAD", "LUSC", "MESO", "OV", "PAAD", "PCPG", "PRAD", "READ", "SARC", "SKCM", "STAD", "TGCT"),
    *("THCA", "THYM", "UCEC", "UCS", "UVM"),
)


def normalize_cancer_type(text: str) -> str:
    """Convert a TCGA code such as ``TCGA-BRCA`` or ``brca`` to ``BRCA``, and return any other name unchanged."""
    code = text.upper().removeprefix("TCGA-")
    return code if code in TCGA_TYPES else text


def harmonize_cancer_types(labels: pl.Series) -> pl.Series:
    """Replace each cancer type label by its most frequent spelling, and escape the name of the pooled cohort."""
    counts = Counter(labels)
    names: dict[str, str] = {}
    canonical = {
        label: names.setdefault(normalize_cancer_type(label).casefold(), label)
        for label in sorted(counts, key=lambda label: (-counts[label], label))
    }
    return labels.replace(
        {label: ESCAPED_POOLED_COHORT if name.upper() == POOLED_COHORT else name for label, name in canonical.items()}
    )


def is_in_cancer_types(names: Collection[str]) -> pl.Expr:
    """Return an expression for whether ``cancer_type`` is in ``names``, ignoring case and a ``TCGA-`` prefix."""
    codes = [name.upper().removeprefix("TCGA-") for name in names]
    return pl.col("cancer_type").str.to_uppercase().str.strip_prefix("TCGA-").is_in(codes)


def select_patient_slides(slides: pl.DataFrame, out_of_domain: Collection[str]) -> pl.DataFrame:
    """Add the column ``left_out``: null for the one slide selected per patient, otherwise the exclusion reason.

    ``slides`` has ``slide``, ``patient``, ``cancer_type`` and ``tissue_area_mm2``. Primary tumours are preferred, then
    the largest tissue area, then the first slide name.
    """
    barcodes = [find_barcode(name.rsplit("/", 1)[-1]) for name in slides["slide"]]
    is_normal = pl.Series([bool(barcode and barcode.is_normal) for barcode in barcodes], dtype=pl.Boolean)
    is_frozen = pl.Series([bool(barcode and barcode.is_frozen) for barcode in barcodes], dtype=pl.Boolean)
    is_not_primary = pl.Series([bool(barcode and not barcode.is_primary) for barcode in barcodes], dtype=pl.Boolean)
    reason = (
        pl.when(is_normal)
        .then(pl.lit("normal tissue"))
        .when(is_frozen)
        .then(pl.lit("a frozen section"))
        .when(is_in_cancer_types(out_of_domain))
        .then(pl.lit("its cancer type is listed in [cohort] out_of_domain"))
    )
    return (
        slides.with_columns(left_out=reason, later_sample=is_not_primary)
        .sort(pl.col("left_out").is_not_null(), "later_sample", -pl.col("tissue_area_mm2"), "slide", nulls_last=True)
        .with_columns(
            pl.col("left_out").fill_null(
                pl.when(~pl.col("patient").is_first_distinct()).then(pl.lit("another slide stands for this patient"))
            )
        )
        .drop("later_sample")
        .sort("slide")
    )


def get_exclusion_reason(clinical: pl.DataFrame) -> pl.Expr:
    """Return an expression for why a row joined to ``clinical`` is excluded, or null. A survival time of 0 is valid."""
    is_redacted = pl.col("redacted") if "redacted" in clinical.columns else pl.lit(False)
    is_survival_missing = (
        pl.col("os_days").is_null() | pl.col("os_event").is_null()
        if "os" in get_available_endpoints(clinical)
        else pl.lit(False)
    )
    return (
        pl.when(is_redacted)
        .then(pl.lit("redacted"))
        .when(is_survival_missing)
        .then(pl.lit("no overall-survival time or event"))
    )


def get_available_endpoints(clinical: pl.DataFrame) -> list[str]:
    """Return the endpoints for which at least one patient has both a time and an event indicator."""
    return [
        name
        for name in ENDPOINTS
        if {f"{name}_days", f"{name}_event"} <= set(clinical.columns)
        and clinical.select(f"{name}_days", f"{name}_event").drop_nulls().height
    ]


def exclude_tumor_poor_types(candidates: pl.DataFrame, min_tumor_fraction: float) -> pl.DataFrame:
    """Set ``left_out`` for each cancer type in which the tissue model finds hardly any tumour.

    That usually means that the model does not recognise the cancer, so its features would describe the errors.
    ``candidates`` has ``cancer_type``, ``left_out`` and ``tumor_fraction``, which is null for an imported mask.
    """
    fractions = pl.col("tumor_fraction").filter(pl.col("left_out").is_null())
    has_enough_slides = fractions.count().over("cancer_type") >= MIN_SLIDES_FOR_TUMOR_CHECK
    is_tumor_poor = has_enough_slides & (fractions.median().over("cancer_type") < min_tumor_fraction)
    reason = (
        f"the tissue model finds under {100 * min_tumor_fraction:g}% tumour in most slides of this cancer type; "
        "fine-tune it with `histoatlas train`, import masks, or lower [cohort] min_tumor_fraction"
    )
    is_excluded = is_tumor_poor & pl.col("tumor_fraction").is_not_null()
    return candidates.with_columns(pl.col("left_out").fill_null(pl.when(is_excluded).then(pl.lit(reason))))
