"""Map Ensembl and Entrez IDs to gene symbols."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.parsing.cells import mask_missing_values
from histoatlas_assets.sources.tables.parsing.column_names import GENE_COLUMNS, format_names
from histoatlas_assets.sources.tables.parsing.formats import open_table
from histoatlas_assets.sources.tables.parsing.spec import TableSpec

_ENSEMBL_ID = re.compile(r"(ENS[A-Z]*[GT]\d{11})(\.\d+)?(_PAR_Y)?", re.IGNORECASE)


@cache
def load_human_genes() -> dict[str, str]:
    """Return the symbol for each human Ensembl ID, Entrez ID and upper-case symbol."""
    genes = pl.read_csv(Path(__file__).with_name("human_genes.tsv.gz"), separator="\t", infer_schema=False, glob=False)
    ids = pl.concat_list(pl.col("symbol").str.to_uppercase(), "entrez", pl.col("ensembl").fill_null("").str.split(" "))
    pairs = genes.select(id=ids, symbol="symbol").explode("id").filter(pl.col("id") != "")
    return dict(zip(pairs["id"].to_list(), pairs["symbol"].to_list(), strict=True))


def _normalize_gene_id(text: str) -> str:
    match = _ENSEMBL_ID.fullmatch(text)
    return (match[1] if match else text).upper()


def is_gene_id(text: str) -> bool:
    """Return whether ``text`` is an Entrez or Ensembl ID rather than a symbol."""
    return text.isdigit() or _ENSEMBL_ID.fullmatch(text) is not None


def to_symbols(names: Sequence[str], custom_mapping: dict[str, str] | None = None) -> list[str | None]:
    """Return the symbol for each name, or None for an unmapped ID. An unknown symbol is returned unchanged."""
    genes = load_human_genes() | custom_mapping if custom_mapping else load_human_genes()
    symbols: list[str | None] = []
    for name in names:
        # A name may have the form SYMBOL|ENTREZ or ENSEMBL|SYMBOL. The symbol is preferred.
        parts = sorted((part.strip() for part in name.split("|") if part.strip() not in ("", "?")), key=is_gene_id)
        if not parts:
            symbols.append(None)
        else:
            symbols.append(genes.get(_normalize_gene_id(parts[0]), None if is_gene_id(parts[0]) else parts[0]))
    return symbols


def read_gene_ids(path: Path) -> dict[str, str]:
    """Read a table of gene IDs and symbols, and return the symbol for each normalized ID."""
    table = open_table(path, TableSpec(path=path.name), GENE_COLUMNS)
    symbol_column = table.find_column(GENE_COLUMNS[:5])
    other_columns = [index for index in range(len(table.names)) if index != symbol_column]
    if len(table.names) < 2:
        raise InputError(
            f"{path} has only {format_names(table.names)}. It needs a column of IDs and a column 'symbol'."
        )
    symbol_column = other_columns[1] if symbol_column is None else symbol_column
    return {
        _normalize_gene_id(gene_id): symbol
        for block in table.iter_blocks()
        for gene_id, symbol in zip(
            table.read_text_column(block, other_columns[0]),
            mask_missing_values(table.read_text_column(block, symbol_column)),
            strict=True,
        )
        if gene_id and symbol
    }
