"""Explain why the fingerprint of a stored result differs from the current one."""

import json
from typing import Any

from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.incremental.definition import AssetContext
from histoatlas_assets.results.records import Record
from histoatlas_assets.sources.models.registry import EMBEDDED_MODELS
from histoatlas_assets.study.settings.tables import TableSettings

_HASHED_INPUT_DESCRIPTIONS = {
    "slide": "the slide file",
    "region": "the region annotation",
    "mask": "the imported tissue mask",
    "cells": "the imported cells",
    "weights": "the model's weights",
    "slides": "the list or status of the slides",
    "patches": "the patch images",
    "labels": "the patch labels",
    "saved": "the saved classifier",
    "results": "the results that it reports",
    "tables": "the input tables",
    "settings": "the settings",
    **{kind: f"[tables] {kind}" for kind in TableSettings.model_fields},
}
"""Fingerprint inputs whose values are hashes, and so are not worth printing."""

_MAX_VALUE_LENGTH = 30


def get_upgraded_model_name(context: AssetContext, inputs: dict[str, Any], record: Record) -> str | None:
    """Return the name of the embedded model that computed ``record``, if an upgrade has since replaced its weights."""
    name = record.measures.get("model")
    if name not in EMBEDDED_MODELS or inputs.get("weights") in (None, record.inputs.get("weights")):
        return None
    setting_names = [source.model_setting for source in context.asset.external_inputs if source.model_setting]
    return name if any(getattr(context.settings.models, setting) == name for setting in setting_names) else None


def describe_stale_reason(context: AssetContext, record: Record) -> str:
    """Name what has changed since ``record`` was written. The dependencies of ``context`` must be current."""
    if not record.fingerprint:
        return "interrupted"
    changes = [
        _describe_input_change(context, record, name)
        for name in context.inputs | record.inputs
        if compute_fingerprint(context.inputs.get(name)) != compute_fingerprint(record.inputs.get(name))
    ]
    if record.code_version != context.asset.code_version:
        changes.insert(0, f"the method (code version {record.code_version} to {context.asset.code_version})")
    return f"changed: {', '.join(changes) or _describe_upstream_change(context, record)}"


def _describe_input_change(context: AssetContext, record: Record, name: str) -> str:
    if name == "weights" and (model_name := get_upgraded_model_name(context, context.inputs, record)):
        return f"the weights of the embedded model {model_name!r}, which this version of HistoAtlas replaces"
    if name in _HASHED_INPUT_DESCRIPTIONS:
        return _HASHED_INPUT_DESCRIPTIONS[name]
    return _describe_value_change(name, record.inputs.get(name), context.inputs.get(name))


def _describe_value_change(name: str, stored: Any, current: Any) -> str:
    if isinstance(stored, dict) and isinstance(current, dict):
        return ", ".join(
            _describe_value_change(f"{name}.{key}", stored.get(key), current.get(key))
            for key in current | stored
            if compute_fingerprint(stored.get(key)) != compute_fingerprint(current.get(key))
        )
    stored_text, current_text = json.dumps(stored), json.dumps(current)
    if max(len(stored_text), len(current_text)) > _MAX_VALUE_LENGTH:
        return name
    return f"{name} ({stored_text} to {current_text})"


def _describe_upstream_change(context: AssetContext, record: Record) -> str:
    """Name the dependencies that were computed later than ``record``."""
    names = []
    for dep in context.asset.deps:
        partitions = context.list_upstream(dep) if dep in context.asset.fan_in_deps else [context.get_upstream(dep)]
        if any(upstream.record and upstream.record.finished_at > record.finished_at for upstream in partitions):
            names.append(dep.name)
    return f"the result of {', '.join(names)}" if names else "its input data"
