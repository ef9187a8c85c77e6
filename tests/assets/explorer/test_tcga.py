"""The explorer in a browser, on TCGA-LUSC's real tables, restricted to a few of PathAI's features."""

import polars as pl

from tests.support.browser import download_svg_texts, follow_link, open_explorer_page, wait_for_figures
from tests.support.segmentation_files import materialize_in_process
from tests.support.special_character_study import FAST_SETTINGS
from tests.support.studies import create_imported_study

LYMPHOCYTES = "DENSITY [LYMPHOCYTE CELLS] IN [TUMOR]_FFPE"
PATIENT = "TCGA-18-3406"
SETTINGS = r"""[tables]
features.path = "data/features/lusc.hifs.csv.gz"
features.id = "bcr_patient_barcode"
features.columns = '^DENSITY \[\w+ CELLS\] IN \[TUMOR\]'
clinical = "data/clinical/TCGA-CDR-SupplementalTableS1.xlsx"
expression = "data/expression/lusc_htseq_counts.subset.tsv.gz"
"""


def test_known_finding_links_to_patients_and_slide(shared_data, tmp_path):
    """The tables have no slides, so one patient gets a synthetic segmentation."""
    study = create_imported_study(
        tmp_path, slides=1, settings=SETTINGS + FAST_SETTINGS.replace('"all"', '["CD3E", "TP53"]')
    )
    pl.read_csv(study / "slides.csv").with_columns(slide=pl.lit(f"{PATIENT}-01Z-00-DX1.svs")).write_csv(
        study / "slides.csv"
    )
    (study / "data").symlink_to(shared_data / "tcga")
    materialize_in_process(study, "spearman")
    with open_explorer_page(study) as page:
        page.goto("/genes")
        follow_link(wait_for_figures(page), "tr:has-text('CD3E')")
        follow_link(page, f".plot a:has-text('{LYMPHOCYTES}')")
        assert "ρ 0.45" in page.locator("#models td b").first.inner_text()
        assert {LYMPHOCYTES, "CD3E expression"} <= set(download_svg_texts(page, "The patients"))
        assert PATIENT in follow_link(page, "#extremes a").title()
