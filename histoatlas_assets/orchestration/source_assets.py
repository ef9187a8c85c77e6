"""External assets: the slide files, tables and weights that the graph reads and never writes."""

import dagster as dg

from histoatlas_assets.assets.registry import EXTERNAL_INPUTS

SOURCE_ASSETS = [
    dg.AssetSpec(source.name, description=source.description, group_name=source.group_name, kinds=set(source.kinds))
    for source in EXTERNAL_INPUTS
]
