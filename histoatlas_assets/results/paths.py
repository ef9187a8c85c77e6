"""The path of every result file. The names are part of the stored format."""

from pathlib import Path

CLASSIFIER_FILE_NAME = "classifier.safetensors"
PREVIEW_SUFFIX = ".preview.jpg"
UNREADABLE_MASK_SUFFIX = ".unreadable.png"

OVERVIEW_NAME = "overview.jpg"
MASKS_NAME = "masks.ome.zarr"
NESTED_OUTPUTS = (f"{MASKS_NAME}/labels/bands", f"{MASKS_NAME}/labels/zarr.json")
"""Outputs of ``bands`` that are inside an output directory of ``tissue_mask``."""

_TRANSPORT_TABLES = ("metrics", "contrasts", "conditions", "controls", "sites", "roc", "predictions", "amendments")


class _OutputPaths:
    def __init__(self, results_directory: Path) -> None:
        self.results_directory = results_directory

    def to_relative_paths(self, *paths: Path) -> list[str]:
        """Convert paths to the form that ``AssetOutput.outputs`` takes."""
        return [path.relative_to(self.results_directory).as_posix() for path in paths]


class ResultPaths(_OutputPaths):
    """Paths under a results directory, or under a staging directory with the same layout."""

    def __init__(self, results_directory: Path) -> None:
        super().__init__(results_directory)
        self.slides_directory = results_directory / "slides"
        self.slide_table = results_directory / "slides.parquet"
        self.nuclear_bins = results_directory / "nuclear_bins.parquet"
        self.features = results_directory / "features.parquet"
        self.null_features = results_directory / "null_features.parquet"
        self.regions = results_directory / "regions.parquet"
        self.feature_definitions = results_directory / "feature_definitions.parquet"
        self.patch_features = results_directory / "patch_features.parquet"

        self.cohort_directory = results_directory / "cohort"
        self.cohort_patients = self.cohort_directory / "patients.parquet"
        self.cohort_features = self.cohort_directory / "features.parquet"
        self.cohort_raw_features = self.cohort_directory / "raw_features.parquet"
        self.cohort_left_out = self.cohort_directory / "left_out.parquet"

        self.associations_directory = results_directory / "associations"
        self.kaplan_meier_directory = results_directory / "kaplan_meier"
        self.targets_directory = results_directory / "targets"
        self.target_patients = self.targets_directory / "patients.parquet"
        self.target_values = self.targets_directory / "values.parquet"

        self.site_effects = results_directory / "site_effects.parquet"
        self.clusters = results_directory / "clusters.parquet"
        self.cluster_summary = results_directory / "cluster_summary.parquet"
        self.cluster_profiles = results_directory / "cluster_profiles.parquet"
        self.cluster_scores = results_directory / "cluster_scores.parquet"

        self.prognosis_directory = results_directory / "prognosis"
        self.classifier_directory = results_directory / "classifier"
        self.classifier_model = self.classifier_directory / CLASSIFIER_FILE_NAME
        self.transport_directory = results_directory / "transport"
        self.transport_verdict = self.transport_directory / "verdict.json"
        self.report = results_directory / "report.html"

    def get_slide_paths(self, key: str) -> SlidePaths:
        return SlidePaths(self.results_directory, key)

    def get_association_directory(self, analysis: str) -> Path:
        return self.associations_directory / analysis

    def get_association_table(self, analysis: str, key: str) -> Path:
        return self.get_association_directory(analysis) / f"{key}.parquet"

    def get_kaplan_meier_table(self, key: str) -> Path:
        return self.kaplan_meier_directory / f"{key}.parquet"

    def get_prognosis_directory(self, table_name: str) -> Path:
        return self.prognosis_directory / table_name

    def get_prognosis_table(self, table_name: str, key: str) -> Path:
        return self.get_prognosis_directory(table_name) / f"{key}.parquet"

    def get_classifier_table(self, table_name: str) -> Path:
        return self.classifier_directory / f"{table_name}.parquet"

    def get_transport_table(self, table_name: str) -> Path:
        return self.transport_directory / f"{table_name}.parquet"

    def list_format_1_files(self, output: Path) -> list[Path]:
        """Return the files that a format 1 output consists of. Its record names only their directory."""
        cohort_files = [self.cohort_patients, self.cohort_features, self.cohort_raw_features, self.cohort_left_out]
        classifier_tables = map(self.get_classifier_table, ("predictions", "metrics", "roc", "features"))
        files_by_directory = {
            self.cohort_directory: cohort_files,
            self.targets_directory: [self.target_patients, self.target_values],
            self.classifier_directory: [self.classifier_model, *classifier_tables],
            self.transport_directory: [self.transport_verdict, *map(self.get_transport_table, _TRANSPORT_TABLES)],
        }
        return files_by_directory.get(output, [output])


class SlidePaths(_OutputPaths):
    """The paths of one slide's results, in ``slides/<key>``."""

    def __init__(self, results_directory: Path, key: str) -> None:
        super().__init__(results_directory)
        self.path = results_directory / "slides" / key
        self.overview = self.path / OVERVIEW_NAME
        self.qc_mask = self.path / "qc_mask.png"
        self.masks = self.path / MASKS_NAME
        self.band_outputs = [self.path / output for output in NESTED_OUTPUTS]
        self.landscape = self.path / "landscape.ome.zarr"
        self.cells = self.path / "cells.parquet"
        self.fields = self.path / "fields.parquet"
        self.nuclear_values = self.path / "nuclear.parquet"
        self.nuclear_histograms = self.path / "nuclear_tally.npz"

    @classmethod
    def create_directory(cls, output_directory: Path, key: str) -> SlidePaths:
        paths = cls(output_directory, key)
        paths.path.mkdir(parents=True)
        return paths

    def get_preview_path(self, asset_name: str) -> Path:
        return self.path / f"{asset_name}{PREVIEW_SUFFIX}"

    def get_unreadable_mask_path(self, asset_name: str) -> Path:
        """Return the path of the mask of what an asset could not decode. Assets read different pyramid levels."""
        return self.path / f"{asset_name}{UNREADABLE_MASK_SUFFIX}"

    def list_outputs(self) -> list[str]:
        return self.to_relative_paths(*sorted(self.path.iterdir()))
