"""The transport test: register the pass rule, then evaluate a block of features against it."""

from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.assets.cohort.features import features
from histoatlas_assets.assets.external_inputs import CLINICAL_TABLE, PATCH_FILES
from histoatlas_assets.assets.prediction.cases import find_label_leaking_features
from histoatlas_assets.assets.prediction.transport_samples import load_samples, patch_features
from histoatlas_assets.assets.slides.families.structural import structural
from histoatlas_assets.atomic_io import write_json
from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import hash_file
from histoatlas_assets.incremental.definition import AssetContext, AssetOutput, incremental_asset
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.sources.tables.parsing.column_names import format_names
from histoatlas_assets.study.rule_registry import RULES_DIRECTORY, RuleRegistry
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.transport_plan import get_transport_plan
from histoatlas_core.features.structural.definitions import FIELD_COLUMNS


def _uses_slide_fields(study: Study) -> bool:
    return not (get_transport_plan(study).patches or structural.get_disabled_reason(study))


def _build_pass_rule(study: Study) -> dict[str, Any]:
    """Return every setting that could be tuned to obtain a result: the comparison as well as the thresholds."""
    field_settings = study.settings.structural.model_dump() if _uses_slide_fields(study) else {}
    transport_settings = get_transport_plan(study).settings.model_dump(mode="json")
    return transport_settings | field_settings | {"seed": study.settings.statistics.seed}


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    rule, patches = _build_pass_rule(context.study), get_transport_plan(context.study).patches
    if patches:
        return rule | {"labels": hash_file(patches.source) if patches.source.is_file() else None}
    return rule | {
        "clinical": context.study.tables.get_fingerprint_inputs("clinical"),
        "out_of_domain": context.settings.cohort.out_of_domain,
    }


def _describe_outcome(passed: bool | None, conditions: pl.DataFrame) -> str:
    rule_conditions = conditions.filter("in_rule")
    if passed:
        return f"Passed, by {', '.join(rule_conditions.filter('met')['condition'])}."
    if passed is not None:
        return "Not passed: no condition of the rule was met."
    if undecided := ", ".join(rule_conditions.filter(pl.col("met").is_null())["condition"]):
        return f"Undecided: {undecided} could not be judged."
    return "Undecided: no condition of the rule could be judged."


def _describe_rule(outcome: dict[str, Any]) -> str:
    text, amendment_count = f"The rule is SHA-256 {outcome['rule_sha256']}", outcome["amendments"]
    if amendment_count:
        text += f", amended {amendment_count} {'time' if amendment_count == 1 else 'times'}"
    if outcome["amended_after_results"]:
        text += " after results had been seen"
    return f"{text}."


def _format_summary(outcome: dict[str, Any], conditions: pl.DataFrame, leakage_note: str) -> str:
    gain_outcomes = {True: "is shown", False: "is not shown", None: "could not be judged"}
    gain_outcome = gain_outcomes[conditions.filter(condition="gain")["met"].item()]
    site_outcomes = {
        True: "It survives a held-out site.",
        False: "It is not shown on held-out sites.",
        None: f"No site was held out: {outcome['splits_not_run'].get('site')}.",
    }
    return (
        f"{_describe_outcome(outcome['passed'], conditions)} "
        f"The gain of {outcome['block']} over {outcome['baseline']} {gain_outcome}. "
        f"{site_outcomes[outcome['survives_site']]} {leakage_note}{_describe_rule(outcome)}"
    )


@incremental_asset(
    deps=[features, patch_features],
    external_inputs=[CLINICAL_TABLE, PATCH_FILES],
    group_name="prediction",
    kinds={"numpy", "parquet"},
    code_version=2,
    fingerprint_inputs=_get_fingerprint_inputs,
    get_disabled_reason=lambda study: None if study.settings.transport else "no [transport] settings",
    columns={
        "split": "random, region, slide, patient or site: what training and test samples do not share",
        "representation": "The blocks of features that the classifier was given",
        "auc": "On held-out samples: averaged over slides, or among patients",
        "ci_low": "The bootstrap interval, at the rule's confidence level; likewise ci_high",
    },
)
def transport(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a representation's AUROC on a split, from random patches to held-out sites."""
    from histoatlas_core.prediction.transport.analysis import (
        BlockComparison,
        InsufficientSamplesError,
        run_transport_test,
    )

    study = context.study
    registry, plan = RuleRegistry(study.root), get_transport_plan(study)
    rule_digest, settings = registry.register_rule(_build_pass_rule(study)), plan.settings
    context.log.info("Registered the pass rule %s.", rule_digest)
    samples, values = load_samples(context)
    leaking_names = find_label_leaking_features(values.drop(FIELD_COLUMNS, strict=False), samples["label"])
    values = values.with_columns(values[name].clear(values.height) for name in leaking_names)
    leakage_note = f"Left out, as they only restate the label: {format_names(leaking_names)}. " if leaking_names else ""
    comparison = BlockComparison(
        plan.blocks, settings.baseline, settings.block, settings.strong_baseline, settings.strong_block
    )
    try:
        outcome, tables = run_transport_test(samples, values, comparison, settings, context.inputs["seed"])
    except InsufficientSamplesError as error:
        advice = "Label more, or lower [structural] min_fields." if _uses_slide_fields(study) else "Label more."
        raise InputError(f"{SETTINGS_FILE}: [transport] cannot be run: {error}. {leakage_note}{advice}") from error

    registry.record_outcome(outcome["passed"], study.dry_run)
    amendments = tables["amendments"] = registry.list_amendments()
    outcome |= {
        "label": settings.label,
        "positive": settings.positive,
        "rule_sha256": rule_digest,
        "rule_file": f"{RULES_DIRECTORY}/{rule_digest}.json",
        "amendments": amendments.height - 1,
        "amended_after_results": amendments["after_results"].any(),
    }
    outcome["summary"] = _format_summary(outcome, tables["conditions"], leakage_note)
    outputs = ResultPaths(output_directory)
    write_json(outputs.transport_verdict, outcome)
    for name, table in tables.items():
        table.write_parquet(outputs.get_transport_table(name))
    return AssetOutput(outputs.to_relative_paths(outputs.transport_directory), outcome)
