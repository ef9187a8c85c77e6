"""Asset declarations: the ``incremental_asset`` decorator, and the context that an asset function receives."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from functools import cached_property
from logging import Logger
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from histoatlas_assets.results.paths import ResultPaths, SlidePaths
from histoatlas_assets.results.records import Record
from histoatlas_assets.study.settings import Settings
from histoatlas_assets.study.slides import Slide
from histoatlas_assets.study.study import Study


class Scope(Enum):
    """The unit that one partition of an asset covers."""

    slide = "slide"
    study = "study"
    cancer_type = "cancer type"


SLIDES = Scope.slide
CANCER_TYPES = Scope.cancer_type


class TaskState(StrEnum):
    done = "done"
    stale = "stale"
    skipped = "skipped"
    failed = "failed"


class AssetContext(Protocol):
    """A read-only view of one partition of one asset.

    Asset functions, fingerprint functions and checks receive it. Upstream partitions have the same type.
    """

    @property
    def asset(self) -> AssetDefinition: ...

    @property
    def key(self) -> str:
        """The partition key. It is empty for an unpartitioned asset."""

    @property
    def slide(self) -> Slide:
        """The slide of a slide partition."""

    @property
    def cancer_type(self) -> str:
        """The cancer type of a cancer type partition."""

    @property
    def study(self) -> Study:
        """The source tables, the models and the thread count."""

    @property
    def settings(self) -> Settings: ...

    @property
    def log(self) -> Logger: ...

    @property
    def paths(self) -> ResultPaths:
        """The paths of the committed results, for reading upstream outputs."""

    @property
    def slide_paths(self) -> SlidePaths:
        """The paths of the committed results of a slide partition."""

    @property
    def inputs(self) -> dict[str, Any]:
        """The value of the asset's ``fingerprint_inputs``."""

    @property
    def checkpoint_directory(self) -> Path:
        """A directory for partial results, which survives a killed run while the fingerprint is unchanged."""

    @property
    def state(self) -> TaskState: ...

    @property
    def reason(self) -> str | None:
        """Why the state is not ``done``."""

    @property
    def is_pending(self) -> bool:
        """Whether the state is ``stale`` or ``failed``."""

    @property
    def record(self) -> Record | None:
        """The record if the state is ``done``, else None."""

    @property
    def measures(self) -> dict[str, Any]:
        """The measures of ``record``, or an empty dict."""

    @property
    def stored_record(self) -> Record | None:
        """The record of the last success, even if it is stale."""

    def get_upstream(self, asset: AssetDefinition, key: str | None = None) -> AssetContext:
        """Return one partition of a direct or indirect dependency. ``key`` defaults to this partition's key."""

    def list_upstream(self, asset: AssetDefinition) -> Sequence[AssetContext]:
        """Return every partition of a direct or indirect dependency."""


@dataclass(frozen=True)
class AssetOutput:
    """The return value of an asset function."""

    outputs: list[str]
    """The files and directories that were written, relative to the output directory."""
    measures: dict[str, Any] = field(default_factory=dict)
    """JSON values to store in the record. Dagster displays the numbers and strings."""
    digest: str | None = None
    """A hash of the output. If it is given, downstream assets are recomputed only when it changes."""


class CheckResult(NamedTuple):
    passed: bool
    message: str


class CheckSeverity(StrEnum):
    """ERROR marks an integrity check, whose failure means that a result is wrong. WARN marks a quality check."""

    WARN = "WARN"
    ERROR = "ERROR"


@dataclass(frozen=True)
class AssetCheck:
    name: str
    description: str
    evaluate: Callable[[AssetContext], CheckResult]
    severity: CheckSeverity = CheckSeverity.WARN


@dataclass(frozen=True)
class ExternalInput:
    """A source that no asset computes, such as the slide files. It is an external asset in the lineage."""

    name: str
    description: str
    kinds: frozenset[str]
    group_name: str = "sources"
    model_setting: str | None = None
    """For model weights, the key under ``[models]`` that selects them."""


type ComputeFunction = Callable[[AssetContext, Path], AssetOutput]


@dataclass(frozen=True, eq=False)
class AssetDefinition:
    """A declared asset. ``incremental_asset`` documents the fields."""

    name: str
    description: str
    group_name: str
    scope: Scope
    code_version: int
    compute: ComputeFunction
    fingerprint_inputs: Callable[[AssetContext], dict[str, Any]] = lambda context: {}
    deps: tuple[AssetDefinition, ...] = ()
    """Every direct dependency, including ``fan_in_deps``."""
    allow_missing_dependencies: bool = False
    get_disabled_reason: Callable[[Study], str | None] = lambda study: None
    skip_if: Callable[[AssetContext], str | None] = lambda context: None
    checks: tuple[AssetCheck, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    kinds: frozenset[str] = frozenset()
    external_inputs: tuple[ExternalInput, ...] = ()

    @cached_property
    def stage(self) -> int:
        """The execution stage: 0 for slides, 1 for the cohort. A stage has one scope and one run per partition."""
        minimum_stages = (dep.stage if dep.scope is self.scope else dep.stage + 1 for dep in self.deps)
        return max([list(Scope).index(self.scope), *minimum_stages])

    @cached_property
    def fan_in_deps(self) -> tuple[AssetDefinition, ...]:
        """The dependencies that are partitioned differently, of which every current partition is read."""
        return tuple(dep for dep in self.deps if dep.scope not in (self.scope, Scope.study))

    @cached_property
    def ancestors(self) -> frozenset[AssetDefinition]:
        """The direct and indirect dependencies."""
        return frozenset(self.deps).union(*(dep.ancestors for dep in self.deps))


def incremental_asset(
    *,
    group_name: str,
    kinds: Collection[str],
    code_version: int,
    partitions: Scope = Scope.study,
    deps: Sequence[AssetDefinition] = (),
    fan_in_deps: Sequence[AssetDefinition] = (),
    external_inputs: Sequence[ExternalInput] = (),
    fingerprint_inputs: Callable[[AssetContext], dict[str, Any]] = lambda context: {},
    get_disabled_reason: Callable[[Study], str | None] = lambda study: None,
    skip_if: Callable[[AssetContext], str | None] = lambda context: None,
    allow_missing_dependencies: bool = False,
    checks: Sequence[AssetCheck] = (),
    columns: Mapping[str, str] | None = None,
) -> Callable[[ComputeFunction], AssetDefinition]:
    """Declare an asset that is recomputed only when its fingerprint changes or its files are damaged.

    The decorated function reads upstream results through its ``AssetContext`` and writes into an empty output
    directory that has the layout of the results directory. Its name is the asset key. Its docstring is the
    description, and states what one row or pixel is.

    Parameters
    ----------
    group_name, kinds
        The group and the kinds that Dagster displays.
    code_version
        Increment it when the output changes, so that an upgrade recomputes only the affected assets.
    partitions
        ``SLIDES`` or ``CANCER_TYPES``. By default the asset is unpartitioned.
    deps
        Assets with the same partitions, or with none. They must be current first. Their order is part of the
        fingerprint.
    fan_in_deps
        Assets with other partitions. Every partition that is current is an input, and none is required.
    external_inputs
        The sources that the function reads, for the lineage.
    fingerprint_inputs
        Returns the JSON values, other than the dependencies, that determine the output: settings and file hashes.
    get_disabled_reason
        Returns why the settings disable the asset, or None. Downstream assets run without a disabled dependency.
    skip_if
        Returns why a partition has nothing to compute, or None. It is called once ``deps`` are current.
    allow_missing_dependencies
        Whether to run even if some of ``deps`` were skipped or failed.
    checks
        Checks that are evaluated on a current result.
    columns
        Descriptions of the main output columns.
    """

    def build_definition(compute: ComputeFunction) -> AssetDefinition:
        definition = AssetDefinition(
            name=compute.__name__,
            description=" ".join((inspect.getdoc(compute) or "").split()),
            group_name=group_name,
            scope=partitions,
            code_version=code_version,
            compute=compute,
            fingerprint_inputs=fingerprint_inputs,
            deps=(*deps, *fan_in_deps),
            allow_missing_dependencies=allow_missing_dependencies,
            get_disabled_reason=get_disabled_reason,
            skip_if=skip_if,
            checks=tuple(checks),
            columns=columns or {},
            kinds=frozenset(kinds),
            external_inputs=tuple(external_inputs),
        )
        if definition.fan_in_deps != tuple(fan_in_deps):
            expected_names = [dep.name for dep in definition.fan_in_deps]
            raise ValueError(
                f"{definition.name}: fan_in_deps must list exactly the dependencies that have other partitions, "
                f"which are {expected_names}."
            )
        return definition

    return build_definition
