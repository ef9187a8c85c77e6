"""Display labels, and the formatting of numbers, names and test results."""

import math
import re
from collections.abc import Mapping
from typing import Any

from histoatlas_core.cohort.selection import DEFAULT_CANCER_TYPE, POOLED_COHORT
from histoatlas_core.statistics.inference.evidence import EffectMeasure
from histoatlas_core.statistics.inference.findings import EFFECT_LABELS, ENDPOINT_LABELS

MISSING = "–"
SYNTHETIC_MARKER = "SYNTHETIC.txt"
"""If the study directory contains this file, the report and the explorer label the study as synthetic."""
ANALYSIS_LABELS = {
    "cox": "Survival",
    "rmst": "Restricted mean survival",
    "spearman": "Expression and numbers",
    "categorical": "Mutations and groups",
    "cluster_survival": "Cluster survival",
    "cluster_enrichment": "Cluster enrichment",
    "gsea": "Gene sets",
}
FEATURE_ANALYSES = tuple(ANALYSIS_LABELS)[:4]
"""The analyses that test features. The other analyses test clusters."""
EFFECT_INTERPRETATIONS = {
    "cox": "The hazard ratio is per standard deviation. Below 1, patients with more of the feature fare better.",
    "rmst": "The effect is the event-free days of the patients above the feature’s median, less those of the rest.",
    "spearman": "The correlation is of ranks. Above 0, the feature and the target rise together.",
    "categorical": "η² and ε² are the share of the variance in the feature’s ranks that the groups explain; "
    "δ is how often one group lies above the other, less the reverse.",
    "cluster_survival": "Below 1, the cluster’s members fare better than the rest.",
    "cluster_enrichment": "Above 1, the trait is commoner among the cluster’s members.",
    "gsea": "Above 0, the set’s genes are higher among the cluster’s members.",
}
"""The explanation of the effect, by analysis."""
RATIO_EFFECTS = (EffectMeasure.hazard_ratio, EffectMeasure.odds_ratio)
UNUSABLE_STATUS_LABELS = {"excluded": "excluded by quality control", "failed": "could not be processed"}
"""The label of each slide status that excludes a slide from the analysis."""
MODEL_LABELS = {"unadjusted": "Unadjusted", "minimal": "Minimal", "full": "Full"}
CLASSIFIER_LABELS = {
    "logistic": "Lasso logistic",
    "svm_linear": "Linear SVM",
    "svm_rbf": "Gaussian SVM",
    "forest": "Random forest",
}
OUTCOME_LABELS = ENDPOINT_LABELS | {"n_stage": "Nodal spread", "m_stage": "Distant metastasis"}
METRIC_LABELS = {"c_index": "C-index", "auc": "AUC", "accuracy": "Accuracy"}
SPLIT_LABELS = {
    "cv": "Cross-validation",
    "test": "Held-out patients",
    "external": "External cohort",
    "random": "Random fields",
    "region": "Held-out regions",
    "slide": "Held-out slides",
    "patient": "Held-out patients",
    "site": "Held-out sites",
}
_EFFECT_SYMBOLS: dict[str, str] = {
    EffectMeasure.hazard_ratio: "HR",
    EffectMeasure.odds_ratio: "OR",
    EffectMeasure.rmst_difference: "days",
    EffectMeasure.rho: "ρ",
    EffectMeasure.delta: "δ",
    EffectMeasure.epsilon_squared: "ε²",
    EffectMeasure.eta_squared: "η²",
    "nes": "NES",
}


def format_number(value: float | None, digits: int = 3) -> str:
    """Format ``value`` to ``digits`` significant digits, with a Unicode minus sign."""
    if value is None or math.isnan(value):
        return MISSING
    if value == 0 or not 1e-4 <= abs(value) < 1e7:
        text = f"{value:.{digits - 1}g}"
    else:
        if abs(value) < 10**digits:
            value = float(f"{value:.{digits}g}")  # rounding can change the exponent, as in 0.00996 to 0.010
        text = f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"
    return text.replace("-", "−")


def format_p_value(value: float | None) -> str:
    if value is None or value >= 0.001 or value == 0:
        return format_number(value, 2)
    mantissa, exponent = f"{value:.0e}".split("e")
    return f"{mantissa}×10" + str(int(exponent)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def format_count(value: int | None, noun: str = "", plural: str = "") -> str:
    if value is None:
        return MISSING
    return f"{value:,} {noun if value == 1 or not noun else plural or noun + 's'}".strip()


def format_percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{fraction:.{1 if 0 < fraction < 0.095 else 0}%}"


def to_sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_feature_name(name: str) -> str:
    """Convert a snake_case column name to words. Return any other name unchanged."""
    if not re.fullmatch(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)+", name):
        return name
    spaced = re.sub(r"\b(nn|iqr|til|sd|cv)\b", lambda match: match[0].upper(), name.replace("_", " "))
    return to_sentence_case(spaced) if name.islower() else spaced


def format_cohort_name(cancer_type: str) -> str:
    return {POOLED_COHORT: "All types, pooled", DEFAULT_CANCER_TYPE: "All patients"}.get(cancer_type, cancer_type)


def format_target(test: Mapping[str, Any]) -> str:
    name: str = test["target"]
    if test["target_set"] == "survival":
        return ENDPOINT_LABELS.get(name, name)
    if suffix := {"expression": "expression", "mutations": "mutation", "pathways": "score"}.get(test["target_set"]):
        return f"{name} {suffix}"
    return f"{name}: {test['group']}" if test.get("cluster") and test.get("group") else name


def format_direction(test: Mapping[str, Any]) -> str:
    """Format the direction of a group difference, because a proportion of explained variance has no sign."""
    return f"{'higher' if test['direction'] > 0 else 'lower'} in {test['group']}" if test.get("direction") else ""


def split_cluster_name(cluster_name: str) -> list[str]:
    """Split a cluster name into its traits, for display on separate lines."""
    return [to_sentence_case(part) for part in re.split(", (?=high |low )", cluster_name)]


def get_effect_label(name: str | None) -> str:
    return (EFFECT_LABELS | {"nes": "Normalised enrichment score"}).get(name or "", "Effect")


def get_effect_symbol(name: str | None) -> str:
    return _EFFECT_SYMBOLS.get(name or "", "")


def format_estimate(value: float | None) -> str:
    """Format an effect, with two decimals from 0.1 to 10 so that a column of effects is aligned."""
    value = value and round(value, 12)  # remove the floating-point error of a difference that is 0
    if value is None or not 0.001 <= abs(value) < 10:
        return format_number(value, 1 if value and abs(value) < 1 else 3)
    return f"{value:.{2 if abs(value) >= 0.0995 else 3}f}".replace("-", "−")


def format_effect(test: Mapping[str, Any]) -> str:
    """Format a test's effect with its symbol or unit, such as "HR 0.45" or "−328 days"."""
    parts = get_effect_symbol(test["effect_name"]), format_estimate(test["effect"])
    return " ".join(parts[::-1] if test["effect_name"] == EffectMeasure.rmst_difference else parts)


def format_interval(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"{format_estimate(low)} to {format_estimate(high)}"


def format_estimate_with_interval(value: float | None, low: float | None, high: float | None) -> str:
    interval = format_interval(low, high)
    return f"{format_estimate(value)} ({interval})" if interval else format_estimate(value)


def format_estimate_or_status(test: Mapping[str, Any]) -> str:
    """Format a test's estimate and interval, or its status if it has no estimate."""
    if test["effect"] is None:
        return str(test["status"])
    return format_estimate_with_interval(test["effect"], test["ci_low"], test["ci_high"])


def format_family_name(name: str) -> str:
    return to_sentence_case(name.replace("_", "-"))


def append_convergence_warning(text: str, metric: Mapping[str, Any]) -> str:
    """Append a warning if the elastic net reached its iteration limit. Results of earlier releases have no flag."""
    return f"{text} · did not converge" if metric.get("converged") is False else text
