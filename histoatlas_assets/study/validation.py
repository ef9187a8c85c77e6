"""Validate a study's inputs."""

from histoatlas_assets.study.classifier_request import build_classifier_request
from histoatlas_assets.study.labels import validate_external_cohort
from histoatlas_assets.study.study import Study
from histoatlas_assets.study.transport_plan import validate_transport


def validate_study(study: Study) -> None:
    """Raise InputError for the first problem in the settings, slides, tables or models. No result is modified."""
    study.validate_slides()
    study.tables.validate_tables({slide.patient for slide in study.slides.values()}, study.settings.features.families)
    if study.settings.prognosis and (external := study.settings.prognosis.external):
        validate_external_cohort(study, external, "[prognosis]")
    if study.settings.classifier:
        build_classifier_request(study)
    validate_transport(study)
