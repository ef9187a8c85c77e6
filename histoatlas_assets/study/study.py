"""A study: a directory with settings, slides, tables, models and results."""

from collections.abc import Collection
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from joblib import cpu_count

from histoatlas_assets.errors import InputError
from histoatlas_assets.results.store import ResultStore
from histoatlas_assets.sources.gdc.remote import get_receipt_path
from histoatlas_assets.sources.models.mini_patches import MiniPatchModel, find_mini_patch_model
from histoatlas_assets.sources.models.registry import ModelSpec, find_model
from histoatlas_assets.strict_toml import read_toml
from histoatlas_assets.study.settings import SETTINGS_FILE, Settings
from histoatlas_assets.study.slides import Slide, list_slides
from histoatlas_assets.study.tables import StudyTables
from histoatlas_core.cohort.selection import DEFAULT_CANCER_TYPE, normalize_cancer_type
from histoatlas_core.cohort.subsample import sample_patients
from histoatlas_core.features.landscape import COMPONENTS


class Study:
    """A study whose inputs are loaded on first access and then cached. Create a new instance to see later changes."""

    def __init__(
        self,
        root: Path,
        threads: int | None = None,
        dry_run: bool = False,
        only: Collection[str] | None = None,
        requested: Collection[str] = (),
    ) -> None:
        """``only`` lists the selected assets (None for all), and ``requested`` holds the raw ``--only`` values."""
        if not root.is_dir():
            raise InputError(f"{root} is not a directory. A study directory contains `slides/` or {SETTINGS_FILE}.")
        self.root, self.dry_run, self.only, self.requested = root.resolve(), dry_run, only, requested
        self.threads: int = threads or cpu_count()
        path = self.root / SETTINGS_FILE
        self.settings = read_toml(path, Settings) if path.exists() else Settings()
        # Reject an unknown results format before anything is cached. Full runs and dry runs read both stores.
        _ = self.store, ResultStore(self.get_results_directory(not dry_run))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the options, the settings and the slide list. A worker reloads everything else."""
        attribute_names = ("root", "dry_run", "only", "requested", "threads", "settings", "slides")
        return {name: getattr(self, name) for name in attribute_names}

    def get_results_directory(self, dry_run: bool) -> Path:
        return self.root / ("results-dry-run" if dry_run else "results")

    @cached_property
    def store(self) -> ResultStore:
        return ResultStore(self.get_results_directory(self.dry_run))

    @cached_property
    def tables(self) -> StudyTables:
        sections = self.settings.classifier, self.settings.transport, self.settings.prognosis
        label_columns = tuple(column for section in sections if section for column in section.columns)
        return StudyTables(self.root, self.settings.tables, label_columns)

    @cached_property
    def slides(self) -> dict[str, Slide]:
        """The slides by partition key, sorted by name. May be empty for a study of precomputed features or patches."""
        settings = self.settings.slides
        is_configured = settings.model_fields_set & {"folder", "manifest"} or (self.root / settings.folder).exists()
        if self._are_slides_optional and not is_configured:
            return {}
        slides = list_slides(self.root, settings)
        return {slide.key: slide for slide in (self._sample_slides(slides) if self.dry_run else slides)}

    @property
    def _are_slides_optional(self) -> bool:
        return bool(self.settings.tables.features or (self.settings.transport and self.settings.transport.patches))

    def _sample_slides(self, slides: list[Slide]) -> list[Slide]:
        """Select the slides of a dry run before any inference, preferring cancer types in the models' domain."""
        out_of_domain_types = {name.upper() for name in self.settings.cohort.out_of_domain}
        pairs = [(slide.patient, name) for slide, name in zip(slides, self.get_cancer_types(slides), strict=True)]
        in_domain_pairs = [(patient, name) for patient, name in pairs if name.upper() not in out_of_domain_types]
        sampled_patients = sample_patients(in_domain_pairs or pairs, self.settings.statistics.seed)
        return [slide for slide in slides if slide.patient in sampled_patients]

    def get_cancer_types(self, slides: Collection[Slide]) -> list[str]:
        """Return each slide's cancer type from the manifest, else the clinical table, else its subdirectory."""
        clinical = self.tables.get_clinical_rows([slide.patient for slide in slides])["cancer_type"]
        return [
            normalize_cancer_type(slide.cancer_type or clinical_type or slide.subdirectory or DEFAULT_CANCER_TYPE)
            for slide, clinical_type in zip(slides, clinical, strict=True)
        ]

    @cached_property
    def tissue_model(self) -> ModelSpec:
        return find_model(self.settings.models.tissue, "tissue", self.root)

    @cached_property
    def cell_model(self) -> ModelSpec:
        return find_model(self.settings.models.cells, "cells", self.root)

    @cached_property
    def mini_patch_model(self) -> MiniPatchModel | None:
        model_directory = self.settings.landscape.model
        if not model_directory or "landscape" not in self.settings.features.families:
            return None
        model = find_mini_patch_model(self.root / model_directory)
        if missing := [name for name in COMPONENTS if name not in model.classes]:
            raise InputError(
                f"{model.path} does not classify {' or '.join(missing)}, which [landscape] model requires. "
                "Train it on labels that have tumour, stroma and immune cells."
            )
        return model

    def validate_slides(self) -> None:
        """Validate the slides, the store and the models. An empty slides directory may be an unmounted share."""
        if not self.slides and not self._are_slides_optional:
            raise InputError(
                f"There are no slides in {self.root / self.settings.slides.folder}. Add some, or set [tables] features."
            )
        if self._are_all_images_absent():
            raise InputError(
                f"None of the slides that have results is in {self.root / self.settings.slides.folder}. Mount or "
                "restore them. `export` and `view` read the stored results without them."
            )
        _ = self.store, self.tissue_model, self.cell_model, self.mini_patch_model

    def _are_all_images_absent(self) -> bool:
        """Return whether results were computed from images, and now none exists. A sample of records is enough."""
        if any(slide.path.exists() or get_receipt_path(slide.path).exists() for slide in self.slides.values()):
            return False
        records = (self.store.read_record("slide_qc", key) for key in islice(self.slides, 100))
        return any(record and record.inputs.get("slide") for record in records)
