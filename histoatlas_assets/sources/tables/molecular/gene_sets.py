"""Read gene sets from GMT files, in which each line has a name, a description and the genes."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.molecular.genes import to_symbols
from histoatlas_assets.sources.tables.parsing.cells import WHITESPACE
from histoatlas_assets.sources.tables.parsing.column_names import format_names, select_by_pattern
from histoatlas_assets.sources.tables.parsing.delimited import read_rows
from histoatlas_assets.sources.tables.parsing.limits import check_size
from histoatlas_assets.sources.tables.parsing.matrix import ParsedTables
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.sources.tables.parsing.table import ParseReport


def read_gene_sets(root: Path, specs: Sequence[TableSpec]) -> ParsedTables:
    """Return the frame ``sets``, with the columns ``name`` and ``genes`` (a list of symbols)."""
    sets: dict[str, list[str]] = {}
    reports = []
    for spec in specs:
        path, report = root / spec.path, ParseReport()
        check_size(path, "bytes in gene sets", path.stat().st_size)
        batches = read_rows(path, spec.encoding, separator="\t")
        lines = [[cell.strip(WHITESPACE) for cell in row] for batch in batches for row in batch.block.list_rows()]
        lines = [line for line in lines if not line[0].startswith("#")]
        report.record_exclusions(
            "lines with no name or no genes", (line[0] for line in lines if not _is_gene_set(line))
        )
        lines = [line for line in lines if _is_gene_set(line)]
        if not lines:
            raise InputError(
                f"{path} has no gene set. Each line must have a tab-separated name, description and genes."
            )
        lines = [lines[index] for index in select_by_pattern(path, spec.columns, [line[0] for line in lines])]
        gene_names = sorted({gene for line in lines for gene in line[2:] if gene})
        symbols = {name: symbol for name, symbol in zip(gene_names, to_symbols(gene_names), strict=True) if symbol}
        if not symbols:
            raise InputError(
                f"{path}: IDs such as {format_names(gene_names, 3)} cannot be mapped to symbols. Use a GMT of symbols."
            )
        report.record_exclusions("gene IDs with no symbol", (gene for gene in gene_names if gene not in symbols))
        for name, _, *members in lines:
            genes = list(dict.fromkeys(symbols[gene] for gene in members if gene in symbols))
            if set(sets.setdefault(name, genes)) != set(genes):
                raise InputError(f"{path}: the set {name!r} is defined twice with different genes. Rename one.")
        report.notes.append(f"{len(lines)} sets")
        reports.append(report)
    frame = pl.DataFrame(
        [list(sets), list(sets.values())], {"name": pl.String, "genes": pl.List(pl.String)}, orient="col"
    )
    return ParsedTables(reports, frames={"sets": frame})


def _is_gene_set(line: list[str]) -> bool:
    return bool(line[0]) and any(line[2:])
