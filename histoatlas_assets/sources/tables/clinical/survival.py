"""Find and parse the survival endpoints of a clinical table: their columns, time units and event codes."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.clinical.cells import DASHES, MAX_YEARS, ClinicalCells
from histoatlas_assets.sources.tables.parsing.cells import parse_numbers
from histoatlas_assets.sources.tables.parsing.column_names import (
    format_names,
    is_outcome,
    is_time,
    normalize_name,
    normalize_names,
    split_words,
)
from histoatlas_assets.sources.tables.parsing.samples import find_barcode_columns
from histoatlas_assets.sources.tables.parsing.table import TableReader

_DAYS_PER_UNIT = {"days": 1.0, "months": 365.25 / 12, "years": 365.25}
_ENDPOINT_STEMS = {
    "os": normalize_names("os overall_survival survival"),
    "pfs": normalize_names("pfs pfi progression_free_survival progress_free_survival progression_free"),
    "dss": normalize_names("dss disease_specific_survival"),
    "dfs": normalize_names("dfs dfi disease_free_survival disease_free"),
}
_TCGA_STEMS = {"os": "os", "pfs": "pfi", "dss": "dss", "dfs": "dfi"}
_VITAL_STATUS_COLUMNS = normalize_names("vital_status death death_event dead deceased died status event")
_FOLLOW_UP_STEMS = normalize_names("follow_up fu follow_up_duration")


def _build_date_column_names(event_names: str) -> tuple[str, ...]:
    return tuple(name for key in normalize_names(event_names) for name in (f"{key}date", f"dateof{key}"))


_START_DATE_COLUMNS = _build_date_column_names(
    "diagnosis surgery operation resection biopsy enrolment enrollment randomisation randomization"
)
DEATH_DATE_COLUMNS = _build_date_column_names("death")
_CONTACT_DATE_COLUMNS = _build_date_column_names(
    "last_follow_up last_contact last_seen last_visit last_known_alive follow_up"
)
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y", "%d %b %Y")

_EVENT_CODES = dict.fromkeys(normalize_names("true t yes y event dead deceased died death"), True) | dict.fromkeys(
    normalize_names("false f no n no_event censored alive living lost_to_follow_up"), False
)
_RELAPSE_CODES = dict.fromkeys(
    normalize_names("progressed progression recurred recurrence relapse relapsed recurred_progressed"), True
) | dict.fromkeys(normalize_names("disease_free progression_free no_progression no_recurrence no_relapse"), False)
_CAUSE_OF_DEATH_CODES = {"deadwithtumor": True, "aliveordeadtumorfree": False}


class EndpointColumns(NamedTuple):
    """The column indices and the time unit of one endpoint."""

    event: int | None
    """None if the presence of a date of death indicates the event."""
    time: int
    time_if_event: int
    """Differs from ``time`` if the table has separate time columns for deceased and living patients."""
    days_per_unit: float
    is_from_tcga: bool
    start: int | None = None
    """The column of start dates, if the time columns hold dates."""

    @property
    def column_indices(self) -> list[int]:
        return [
            column_index
            for column_index in (self.event, self.time, self.time_if_event, self.start)
            if column_index is not None
        ]


def _parse_event(text: str, endpoint: str) -> bool:
    """Return True for an event and False for censoring. Raise KeyError for an unknown code."""
    if code := re.fullmatch(r"([01])(?:[.,]0+|\s*:\s*\D.*)?", text):
        return code[1] == "1"
    event_codes = _EVENT_CODES | {"os": {}, "dss": _CAUSE_OF_DEATH_CODES}.get(endpoint, _RELAPSE_CODES)
    return event_codes[normalize_name(text) if text[0].isalpha() else text]


def find_endpoints(table: TableReader) -> dict[str, EndpointColumns]:
    """Return the columns of each endpoint that the table has. Raise InputError if an endpoint is ambiguous."""
    is_tcga = bool(find_barcode_columns(table))
    endpoints = {
        endpoint: source for endpoint in _ENDPOINT_STEMS if (source := _find_endpoint(table, endpoint, is_tcga))
    }
    if not endpoints and (times := [name for name in table.names if is_outcome(name) and is_time(name)]):
        event = table.find_column(_VITAL_STATUS_COLUMNS)
        event_name = "..." if event is None else table.names[event]
        raise InputError(
            f"{table.path}: {format_names(times)} may be a survival time, but its endpoint and unit are unknown. "
            f'Map it, as in rename = {{ "{times[0]}" = "os_months", "{event_name}" = "os_event" }}, '
            "or exclude it with `columns`."
        )
    event = endpoints["os"].event if "os" in endpoints else None
    if event is not None and normalize_name(table.names[event]) in normalize_names("status vital_status"):
        name = table.names[event]
        codes = table.read_text_column(table.first_block, event)
        if codes.is_in(["0", "1"]).any() and not table.spec.values:
            raise InputError(
                f"{table.path}, column {name!r}: '1' could be alive or dead. If it means dead, set "
                f'rename = {{ "{name}" = "os_event" }}. Otherwise, use the values Alive and Dead.'
            )
    return endpoints


def read_endpoint(cells: ClinicalCells, endpoint: str, source: EndpointColumns) -> dict[str, pl.Series]:
    """Return the columns ``{endpoint}_days`` and ``{endpoint}_event``."""
    if source.start is None:
        time, time_if_event = cells.parse_numeric_column(source.time), cells.parse_numeric_column(source.time_if_event)
    else:
        start, time, time_if_event = _parse_date_columns(cells, [source.start, source.time, source.time_if_event])
        has_died = time_if_event.is_not_null()
        time, time_if_event = time - start, time_if_event - start
    if source.event is None:
        events = has_died
    else:
        parse = partial(_parse_event, endpoint=endpoint)
        events = cells.parse_coded_column(source.event, pl.Boolean(), parse, "an event (1) or censoring (0)", "1")
        if source.start is not None and source.time != source.time_if_event:
            cells.reject_invalid_rows(
                source.time_if_event, has_died & ~events, "the date of death of a patient who is alive"
            )
    has_event = events.fill_null(False)
    days = time_if_event.zip_with(has_event, time) * source.days_per_unit
    if source.is_from_tcga:  # TCGA's files contain a few negative times, which users cannot correct.
        cells.table.report.record_exclusions(
            f"negative {endpoint} times", cells.ids.filter(days < 0).unique(maintain_order=True)
        )
        days = days.set((days < 0).fill_null(False), None)
    expected = "a follow-up time in this column's unit" if source.start is None else "the end of follow-up"
    for column_index, rows in ((source.time_if_event, has_event), (source.time, ~has_event)):
        cells.reject_invalid_rows(column_index, rows & ~(days / 365.25).is_between(0, MAX_YEARS), expected)
    return {f"{endpoint}_days": days, f"{endpoint}_event": events}


def _parse_date_columns(cells: ClinicalCells, column_indices: Sequence[int]) -> list[pl.Series]:
    """Parse these date columns as day numbers, using one format for all. Reject dates on which formats disagree."""
    text = pl.concat([cells.columns[column_index] for column_index in column_indices]).replace(DASHES, None)
    text = text.str.replace(r"[ T]\d\d?:\d\d.*", "")
    candidates = [text.str.to_date(date_format, strict=False) for date_format in _DATE_FORMATS]
    candidates = [dates.set((dates.dt.year() < 1900).fill_null(False), None) for dates in candidates]
    best, *alternatives = sorted(candidates, key=pl.Series.null_count)
    is_ambiguous = best.is_null() & text.is_not_null()
    for other in alternatives:
        if other.null_count() == best.null_count():
            is_ambiguous |= other.ne_missing(best)
    row_count = len(cells.ids)
    for position, column_index in enumerate(column_indices):
        cells.reject_invalid_rows(
            column_index,
            is_ambiguous.slice(position * row_count, row_count),
            "parsed as an unambiguous date, such as 2024-01-31",
        )
    return [best.cast(pl.Float64).slice(position * row_count, row_count) for position in range(len(column_indices))]


def _find_date_endpoint(table: TableReader) -> EndpointColumns | None:
    """Find overall survival given as a start date, a date of death and a date of last contact."""
    death, contact = table.find_column(DEATH_DATE_COLUMNS), table.find_column(_CONTACT_DATE_COLUMNS)
    end = contact if death is None else death
    if end is None:
        return None
    event = _find_death_column(table)
    starts = list(table.find_columns(normalize_names("start_date"))) or list(table.find_columns(_START_DATE_COLUMNS))
    if len(starts) != 1:
        raise InputError(
            f"{table.path} has {table.names[end]!r}, but the start date of survival is unknown. Set rename = "
            f'{{ "{table.names[starts[0]] if starts else "..."}" = "start_date" }}, or exclude it with `columns`.'
        )
    if contact is None or (death is None and event is None):
        missing = "last_contact_date" if contact is None else "death_date"
        raise InputError(
            f"{table.path} has {table.names[end]!r} but no {missing!r}. Add it, map a column with "
            f'rename = {{ "..." = "{missing}" }}, or exclude the dates with `columns`.'
        )
    return EndpointColumns(event, contact, end, 1.0, False, starts[0])


def _find_death_column(table: TableReader) -> int | None:
    """Find the vital status column. One named ``status`` or ``event`` must contain words such as Alive or Dead."""
    column_index = table.find_column(_get_event_column_names("os") + _VITAL_STATUS_COLUMNS)
    if column_index is None or normalize_name(table.names[column_index]) not in normalize_names("status event"):
        return column_index
    values = table.read_text_column(table.first_block, column_index)
    return column_index if values.str.contains("(?i)alive|living|dead|died|deceased").any() else None


def _get_event_column_names(endpoint: str) -> tuple[str, ...]:
    return tuple(stem + suffix for stem in _ENDPOINT_STEMS[endpoint] for suffix in ("event", "status"))


def _find_time_column(table: TableReader, stems: Sequence[str]) -> tuple[int, float] | None:
    """Find a column named by one of ``stems`` and a time unit. Return its index and the days per unit."""
    for unit, days in _DAYS_PER_UNIT.items():
        infixes, suffixes = ("", "time", "in"), (unit, unit[:-1])
        if (column_index := table.find_column(map("".join, product(stems, infixes, suffixes)))) is not None:
            return column_index, days
    return None


def _is_mostly_integer(table: TableReader, column_index: int) -> bool:
    values = parse_numbers(table.read_text_column(table.first_block, column_index), table.decimal_mark)[0].drop_nulls()
    return 10 * int((values % 1 != 0).sum()) <= len(values)


def _find_endpoint(table: TableReader, endpoint: str, is_tcga: bool) -> EndpointColumns | None:
    stems, event_keys = _ENDPOINT_STEMS[endpoint], _get_event_column_names(endpoint)
    event = table.find_column([*event_keys, *stems, *(_VITAL_STATUS_COLUMNS if endpoint == "os" else ())])
    if time_with_unit := _find_time_column(table, stems):
        column_index, days = time_with_unit
        if event is None:
            raise InputError(
                f"{table.path} has {table.names[column_index]!r} but no '{endpoint}_event'. Add it, with 1 for an "
                f'event and 0 for censoring, or map a column: rename = {{ "..." = "{endpoint}_event" }}.'
            )
        return EndpointColumns(
            event, column_index, column_index, days, is_tcga and normalize_name(table.names[event]).endswith("status")
        )

    # TCGA-CDR and tables derived from it give days without a unit. Fractional values indicate a rescaled column.
    stem = _TCGA_STEMS[endpoint]
    tcga_event, time = table.find_column([stem]), table.find_column([stem + "time"])
    if is_tcga and tcga_event is not None and time is not None and _is_mostly_integer(table, time):
        return EndpointColumns(tcga_event, time, time, 1.0, True)
    death = table.find_column(normalize_names("days_to_death death_days_to"))
    contact = table.find_column(normalize_names("days_to_last_follow_up last_contact_days_to days_last_followup"))
    if endpoint == "os" and event is not None and death is not None and contact is not None:
        return EndpointColumns(event, contact, death, 1.0, is_tcga)

    # No complete endpoint was found. Columns that look like part of one raise an error instead of being ignored.
    explicit_event = table.find_column(event_keys)
    unitless_keys = {stem + suffix for stem in stems for suffix in ("", "time", "weeks", "hours", "duration")}
    partial_names = [
        name
        for column_index, name in enumerate(table.names)
        if normalize_name(name) in unitless_keys
        or (explicit_event not in (None, column_index) and split_words(name)[:1] == [endpoint])
    ]
    if endpoint == "os" and not partial_names:
        follow_up = _find_time_column(table, _FOLLOW_UP_STEMS)
        if follow_up and (event := _find_death_column(table)) is not None:
            time, days = follow_up
            return EndpointColumns(event, time, time, days, False)
        if source := _find_date_endpoint(table):
            return source
    valid_names = f"{endpoint}_days, {endpoint}_months or {endpoint}_years"
    if partial_names and (explicit_event is not None or any(map(is_time, partial_names))):
        name = max(partial_names, key=is_time)
        raise InputError(
            f"{table.path}, column {name!r}: its time unit is unknown. Name it {valid_names}, in the file or with "
            f'rename = {{ "{name}" = "{endpoint}_months" }}.'
        )
    if explicit_event is not None or partial_names:
        name = partial_names[0] if explicit_event is None else table.names[explicit_event]
        raise InputError(
            f"{table.path} has {name!r}, but an endpoint needs both {endpoint}_event and a time with its unit: "
            f"{valid_names}. "
            f'Add the missing column, or map a column: rename = {{ "..." = "{endpoint}_days" }}.'
        )
    return None
