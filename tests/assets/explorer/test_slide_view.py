"""The explorer's slide viewer: tile contents, label masking, and the page in a browser."""

import base64
import html
import io
import re
import shutil
from urllib.parse import parse_qs, urlsplit

import cv2
import numpy as np
import polars as pl
import pytest
import tifffile
import zarr
from defusedxml import ElementTree
from PIL import Image

from histoatlas_assets.assets.registry import select_assets
from histoatlas_assets.explorer.slides.nuclei import NucleiLayer
from histoatlas_assets.incremental.executor import execute_task, record_task_crash
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.results.ome_zarr import read_labels
from histoatlas_assets.sources.gdc.remote import RemoteFile, write_receipt
from histoatlas_assets.study.slides import make_partition_key
from histoatlas_assets.study.study import Study
from histoatlas_core.imaging.privacy import DISPLAY_MASK_UM, compute_display_mask
from histoatlas_core.imaging.tiles import Box
from histoatlas_core.labels import CELL_COLORS, OUT_OF_DOMAIN_COLOR, TISSUE_COLORS, Surface, Tissue
from histoatlas_core.segmentation.nuclei.cell_table import build_cell_table
from tests.support.browser import create_client, open_explorer_page
from tests.support.operations import replace_in_file
from tests.support.slide_files import generate_image, write_dicom, write_mrxs, write_tiff
from tests.support.studies import build_disc_mask

SPECIAL_NAME = '<b>"far" & away.svs'
SPOT_PX, SPOT_RADIUS_PX = np.array([300, 200]), 16
# For each slide, µm/px along x and y, and the offset of the image on level 0.
LAYOUTS = {
    "plain.svs": ((0.5, 0.5), (0, 0)),
    "overruled.tiff": ((0.7, 0.7), (0, 0)),
    "offset.mrxs": ((0.5, 0.5), (384, 256)),
    "oblong.ome.tif": ((0.4, 0.6), (0, 0)),
    "dicom": ((0.5, 0.5), (0, 0)),
}


def get_spot_um(name):
    mpp, corner = LAYOUTS[name]
    return (SPOT_PX + corner) * mpp


def draw_label(height, width, colour):
    """Draw a slide label. Its text is the only black on any of these slides."""
    label = np.full((height, width, 3), colour, np.uint8)
    return cv2.putText(label, "DOE", (width // 8, height * 2 // 3), 0, width / 90, (0, 0, 0), width // 25)


def write_slides(slides):
    rgb = np.maximum(generate_image(512, 640), (170, 100, 170)).astype(np.uint8)
    rgb[np.hypot(*(np.indices((512, 640))[::-1] + 0.5 - SPOT_PX[:, None, None])) < SPOT_RADIUS_PX] = 60, 20, 110
    write_tiff(slides / "plain.svs", rgb, svs=True, downsamples=(4,))
    with tifffile.TiffWriter(slides / "plain.svs", append=True) as tiff:  # each is larger than the scan
        for kind, image in (
            ("label", draw_label(700, 700, (250, 180, 210))),
            ("macro", draw_label(600, 1400, (250, 180, 210))),
        ):
            tiff.write(image, description=f"Aperio Image Library\n{kind} 1x1", metadata=None, subfiletype=1)
    write_tiff(slides / "overruled.tiff", rgb, mpp=0.25)
    write_mrxs(slides / "offset.mrxs", rgb)
    with tifffile.TiffWriter(slides / "oblong.ome.tif") as tiff:
        tiff.write(rgb, metadata={"PhysicalSizeX": 0.4, "PhysicalSizeY": 0.6})
        tiff.write(draw_label(600, 1400, (250, 180, 210)), metadata={"Name": "macro image"})
    write_dicom(slides / "dicom", rgb)
    glass = np.full((512, 2560, 3), 244, np.uint8)
    glass[:, :640], glass[:, -900:] = rgb, draw_label(512, 900, (245, 238, 215))
    write_tiff(slides / "labelled.tiff", glass, mpp=1.2)
    write_tiff(slides / "photo.tiff", draw_label(256, 512, (250, 180, 210)), mpp=40)
    (slides / "broken.svs").write_bytes(b"II*\0")


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """On each slide, the first nucleus and the only tumour region are centred on the dark spot."""
    root = tmp_path_factory.mktemp("slides")
    write_slides(root / "slides")
    rows, rng = [], np.random.default_rng(0)
    for index, name in enumerate([*LAYOUTS, "labelled.tiff", "photo.tiff", "broken.svs", SPECIAL_NAME]):
        centre = get_spot_um(name if name in LAYOUTS else "plain.svs")
        inside = np.hypot(*((np.indices((60, 62))[::-1] + 0.5) * 8 - centre[:, None, None])) < 30
        mask = (
            build_disc_mask()
            if name == SPECIAL_NAME
            else np.where(inside, Tissue.tumor, Tissue.stroma).astype(np.uint8)
        )
        Image.fromarray(mask).save(root / f"{index}.png")
        x, y = np.vstack([centre, centre + rng.uniform(-20, 20, (3 * index, 2))]).T
        types = ["tumor"] + ["lymphocyte"] * 3 * index
        pl.DataFrame({"x_um": x, "y_um": y, "cell_type": types}).write_csv(root / f"{index}.csv")
        rows.append((name, 0.7 if name == "overruled.tiff" else None, f"{index}.csv", f"{index}.png", 8))
    pl.DataFrame(rows, ["slide", "mpp", "cells", "tissue", "tissue_mpp"], orient="row").write_csv(root / "slides.csv")
    (root / "histoatlas.toml").write_text(
        '[slides]\nmanifest = "slides.csv"\n[qc]\nmin_tissue_mm2 = 0.01\nartefacts = false\n'
        '[features]\nfamilies = ["histomics", "landscape"]\n'
    )
    plan = Plan(Study(root, threads=1))
    for asset in select_assets(["features"]):
        for task in plan.list_tasks(asset):
            if "broken" in task.key:
                record_task_crash(task, "it is unreadable")
            else:
                execute_task(task)
    return root


@pytest.fixture(scope="module")
def client(finished_study):
    return create_client(finished_study)


def fetch_tile(client, name, layer, zoom, column=0, row=0, **query):
    response = client.get(f"/api/slides/{make_partition_key(name)}/{layer}/{zoom}/{column}/{row}", params=query)
    return np.array(Image.open(io.BytesIO(response.content))) if response.is_success else None


def fetch_mosaic(client, name, layer, zoom, columns, rows, **query):
    return np.vstack([np.hstack([fetch_tile(client, name, layer, zoom, x, y, **query) for x in columns]) for y in rows])


def compute_centroid_um(mask, zoom):
    return (np.argwhere(mask).mean(axis=0)[::-1] + 0.5) / 2**zoom


def fetch_page_text(client, name):
    return " ".join(re.sub("<[^>]*>", " ", client.get(f"/slide/{make_partition_key(name)}").text).split())


@pytest.mark.parametrize("name", LAYOUTS)
def test_overlays_align_with_image(client, name):
    for zoom, indices in ((1, range(3)), (-1, [0])):
        image, nuclei, tissue = (
            fetch_mosaic(client, name, layer, zoom, indices, indices[:2], hide="lymphocyte stroma")
            for layer in ("image", "nuclei", "tissue")
        )
        tolerance_um = 0.6 / 2**zoom
        assert compute_centroid_um(image[..., 0] < 115, zoom) == pytest.approx(get_spot_um(name), abs=tolerance_um)
        assert compute_centroid_um(nuclei[..., 3] > 127, zoom) == pytest.approx(get_spot_um(name), abs=tolerance_um)
        assert compute_centroid_um(tissue[..., 3] > 0, zoom) == pytest.approx(get_spot_um(name), abs=2)
        assert {tuple(rgb) for rgb in tissue[tissue[..., 3] > 0, :3].tolist()} == {TISSUE_COLORS[Tissue.tumor]}
    x, y = (get_spot_um(name) // 16).astype(int)
    zoomed_out = fetch_tile(client, name, "nuclei", -4, hide="lymphocyte")
    assert (np.argwhere(zoomed_out[..., 3]).tolist(), tuple(zoomed_out[y, x, :3])) == ([[y, x]], CELL_COLORS["tumor"])


def test_outlines_are_drawn_from_any_row_group_and_across_tile_edges(tmp_path):
    square = np.array([[-10.0, -10], [10, -10], [10, 10], [-10, 10]])
    centres, types = np.array([[900.0, 40], [128, 60], [900, 90], [40, 100]]), np.array([0, 1, 0, 2], np.uint8)
    cells = build_cell_table(centres, np.array([square / 2, square, square / 2, square]), types, np.ones(4))
    cells.with_columns(pl.when(pl.col("x_um") != 40).then("outline")).write_parquet(tmp_path / "c", row_group_size=1)
    nuclei = NucleiLayer(tmp_path / "c")
    rgba = np.hstack([nuclei.draw_nuclei(Box(left, 0, left + 256, 256), 0.5, ()) for left in (0, 256)])
    outline, dot = (rgba[rows, :, 3] > 60 for rows in (slice(150), slice(None)))
    assert cv2.boundingRect(outline.view(np.uint8)) == pytest.approx((235, 99, 42, 42), abs=1)
    assert (dot[200, 80], outline[120, 256]) == (True, False)
    assert rgba[120, 276, :3] == pytest.approx(CELL_COLORS["lymphocyte"], abs=4)


def test_outlines_of_unsorted_nuclei_are_prefetched(tmp_path):
    rng, square = np.random.default_rng(0), np.array([[-3.0, -3], [3, -3], [3, 3], [-3, 3]])
    cells = build_cell_table(rng.uniform(0, 256, (90, 2)), np.array([square] * 90), np.zeros(90, np.uint8), np.ones(90))
    cells.write_parquet(tmp_path / "c", row_group_size=30)
    nuclei = NucleiLayer(tmp_path / "c")
    nuclei.warm_cache()
    expected = NucleiLayer(tmp_path / "c").draw_nuclei(Box(0, 0, 256, 256), 1, ())
    (tmp_path / "c").write_bytes(b"")
    assert expected.any()
    assert (nuclei.draw_nuclei(Box(0, 0, 256, 256), 1, ()) == expected).all()


def test_no_label_or_macro_image_is_served(finished_study, client):
    for name in ("plain.svs", "oblong.ome.tif", "labelled.tiff"):
        thumbnail = Image.open(io.BytesIO(client.get(f"/api/slides/{make_partition_key(name)}/thumbnail.jpg").content))
        views = [fetch_mosaic(client, name, "image", zoom, range(4), range(2)) for zoom in (-5, -3, -2)]
        for rgb in (np.array(thumbnail), *views):
            assert 200 > rgb[..., 2].min() > 70  # tissue is visible, and the label text is not
        for url in ("label/0/0/0", "macro/0/0/0", "overview.jpg", "masks.ome.zarr/0/c/0", "image/-40/0/0"):
            assert client.get(f"/api/slides/{make_partition_key(name)}/{url}").status_code == 404
    overview = finished_study / "results" / "slides" / make_partition_key("labelled.tiff") / "overview.jpg"
    assert np.array(Image.open(overview))[..., 2].min() < 30  # the label text is in the scanned pixels
    assert not fetch_mosaic(client, "labelled.tiff", "quality", -2, range(2, 4), [0])[..., 3].any()
    assert fetch_tile(client, "photo.tiff", "image", -5) is None
    assert client.get(f"/api/slides/{make_partition_key('photo.tiff')}/thumbnail.jpg").status_code == 404


def test_display_mask_hides_pink_label_and_keeps_tissue_and_fat():
    overview = np.full((600, 9000, 3), 244, np.uint8)
    overview[50:550, 100:1500] = overview[50:550, 7800:8400] = 240, 160, 205
    overview[100:500, 7850:8350] = 244
    surface = np.where(overview[..., 1] < 200, Surface.tissue, Surface.glass).astype(np.uint8)
    visible = compute_display_mask(overview, surface, lambda: (np.full(5000, 7820 * 8.0), np.full(5000, 300 * 8.0)))
    assert not visible[:, : round(7700 * 8 / DISPLAY_MASK_UM)].any()
    assert visible[
        round(50 * 8 / DISPLAY_MASK_UM) : round(550 * 8 / DISPLAY_MASK_UM), round(8100 * 8 / DISPLAY_MASK_UM)
    ].all()


def test_slide_list_thumbnails_show_selected_overlay(client):
    page = client.get("/slides", params={"layer": "tissue", "q": "plain"}).text
    (url,) = re.findall('<img src="(/api[^"]*)"', page)
    rgb = np.array(Image.open(io.BytesIO(client.get(html.unescape(url)).content))).astype(int)
    x, y = get_spot_um("plain.svs").astype(int)  # a slide of 320 µm is visible at 1 µm/px
    for tint, tissue in ((rgb[y + 20, x], Tissue.tumor), (rgb[y, x + 100], Tissue.stroma)):
        assert np.corrcoef(tint, TISSUE_COLORS[tissue])[0, 1] > 0.98


def test_unknown_slide_keys_return_404(finished_study, tmp_path):
    study = shutil.copytree(finished_study, tmp_path / "study")
    shutil.copytree(
        study / "results" / "slides" / make_partition_key("plain.svs"), study / "results" / "slides" / "other"
    )
    client = create_client(study)
    for key in ("other", "..", "%2E%2E%2Fslides%2Fother"):
        assert client.get(f"/api/slides/{key}/image/0/0/0").status_code == 404
        assert client.get(f"/api/slides/{key}/thumbnail.jpg").status_code == 404


def test_missing_or_changed_slide_falls_back_to_overview_with_reason(finished_study, client, tmp_path):
    study = shutil.copytree(finished_study, tmp_path / "study")
    (study / "slides" / "plain.svs").unlink()
    write_receipt(study / "slides" / "plain.svs", RemoteFile("no url"))
    write_tiff(study / "slides" / "labelled.tiff", draw_label(512, 2560, (250, 180, 210)), mpp=1.2)
    replace_in_file(study / "slides.csv", ",0.7,", ",0.3,")
    changed_client = create_client(study)
    for name, reason in (
        ("plain.svs", "Its download was deleted"),
        ("labelled.tiff", "have changed since the analysis"),
        ("overruled.tiff", "have changed since the analysis"),
    ):
        assert reason in fetch_page_text(changed_client, name)
        assert "Only the slide’s overview" not in fetch_page_text(client, name)
        blurred, sharp = (fetch_tile(each, name, "image", 0).astype(int) for each in (changed_client, client))
        assert 0 < np.abs(blurred - sharp).mean() < 15


def test_study_without_slide_files_shows_stored_overviews(finished_study, tmp_path):
    study = shutil.copytree(finished_study, tmp_path / "study")
    shutil.rmtree(study / "slides")
    (study / "slides.csv").unlink()
    client = create_client(study)
    assert "Its file has been moved or deleted" in fetch_page_text(client, "plain.svs")
    assert fetch_tile(client, "plain.svs", "image", 0)[..., 1].min() < 200  # tissue, not only background


def test_slide_without_image_shows_reason(client):
    assert "could not be processed It is unreadable" in fetch_page_text(client, "broken.svs")
    assert re.search("No H&amp;E tissue to show.*Excluded.*Too coarse", fetch_page_text(client, "photo.tiff"))
    assert "its segmentation is shown alone" in fetch_page_text(client, SPECIAL_NAME)
    assert client.get(f"/api/slides/{make_partition_key(SPECIAL_NAME)}/thumbnail.jpg").is_success
    listing = client.get("/slides", params={"status": "excluded", "q": "COARSE"}).text
    assert re.findall('href="/slide/([^"]*)"', listing) == [make_partition_key("photo.tiff")]


def test_slide_page_shows_percentiles_and_nearest_slides(finished_study, client):
    features = pl.read_parquet(finished_study / "results" / "features.parquet")
    column = features["intratumoral_lymphocyte_density"]
    value = column[features["slide"].index_of("dicom")]
    percentile = 100 * ((column < value).sum() + 0.5) / features.height
    text = fetch_page_text(client, "dicom")
    assert f"Intratumoral lymphocyte density {value:,.0f} cells/mm² {percentile:.0f} " in text
    assert "Mitotic index tumor The segmentation cannot tell mitotic_figure" in text
    similar = re.findall('href="/slide/([^"]*)"', client.get(f"/slide/{make_partition_key('dicom')}").text)
    assert len(similar) == features.height - 1
    assert (make_partition_key("dicom") in similar, similar[-1]) == (False, make_partition_key(SPECIAL_NAME))


def test_out_of_domain_tissue_is_shown_only_where_it_was_stored(finished_study, client, tmp_path):
    study, key = shutil.copytree(finished_study, tmp_path / "study"), make_partition_key("plain.svs")
    masks = study / "results" / "slides" / key / "masks.ome.zarr"
    out_of_domain = np.zeros_like(read_labels(masks, "tissue"))
    out_of_domain[4:10, 8:20] = 1
    zarr.create_array(masks / "labels" / "out_of_domain" / "0", data=out_of_domain)
    slides = pl.read_parquet(study / "results" / "slides.parquet")
    fraction = pl.when(key=key).then(0.25)
    slides.with_columns(out_of_domain_fraction=fraction).write_parquet(study / "results" / "slides.parquet")
    changed_client, legend_entry = create_client(study), "Unfamiliar to the model (not counted)"
    is_marked = (fetch_tile(changed_client, "plain.svs", "tissue", -3)[..., :3] == OUT_OF_DOMAIN_COLOR).all(axis=2)
    assert np.argwhere(is_marked).tolist() == np.argwhere(out_of_domain).tolist()
    assert legend_entry in fetch_page_text(changed_client, "plain.svs")
    assert "Unfamiliar to the model 25%" in fetch_page_text(changed_client, "plain.svs")
    assert legend_entry in changed_client.get("/slides?layer=tissue").text
    assert "Unfamiliar" not in fetch_page_text(changed_client, "dicom") + client.get("/slides?layer=tissue").text


@pytest.fixture(scope="module")
def page(finished_study):
    with open_explorer_page(finished_study) as page:
        yield page


def get_url_parameters(page):
    return {name: value for name, (value,) in parse_qs(urlsplit(page.evaluate("location.href")).query).items()}


def test_viewer_switches_layers(page):
    page.goto("/slides")
    page.click(f"a:has(strong:text-is('{SPECIAL_NAME}'))")
    page.wait_for_selector(".leaflet-tile-loaded[src*='/tissue/']")
    assert page.inner_text("h1") == SPECIAL_NAME
    page.get_by_label("Tumour share").check()
    page.wait_for_selector(".leaflet-tile-loaded[src*='/tumor/']")
    assert page.is_visible("#legend .colour-bar")


def test_viewer_state_survives_reload(page):
    page.goto(f"/slide/{make_partition_key('offset.mrxs')}?x=342&y=228&mpp=0.5&layer=bands&hide_cells=lymphocyte")
    page.click("#zoom-in")
    page.wait_for_function("() => location.search.includes('mpp=0.25')")
    page.get_by_label("Tissue", exact=True).check()
    page.uncheck("#legend [value=stroma]")
    before = get_url_parameters(page)
    assert (before["layer"], before["hide_classes"], before["hide_cells"]) == ("tissue", "stroma", "lymphocyte")
    page.reload()
    assert page.inner_text("#scale") == "20 µm"
    assert get_url_parameters(page) == before
    assert not page.is_checked("#legend [value=lymphocyte]")


def test_viewer_exports_visible_layers_as_svg(page):
    state = "x=342&y=228&mpp=0.25&layer=tissue&hide_classes=stroma&hide_cells=lymphocyte"
    page.goto(f"/slide/{make_partition_key('offset.mrxs')}?{state}")
    with page.expect_download() as download:
        page.click("#save")
    svg = ElementTree.parse(download.value.path()).getroot()
    assert svg.find("{*}rect[@id='scale']").get("width") == "80"
    labels = {text.text for text in svg.iterfind("{*}text")}
    assert {"offset.mrxs", "20 µm", "Tumour", "Necrosis"} <= labels
    assert not {"Stroma", "Lymphocyte"} & labels
    image, _, nuclei = (
        np.array(
            Image.open(io.BytesIO(base64.b64decode(layer.get("{http://www.w3.org/1999/xlink}href").partition(",")[2])))
        )
        for layer in svg.iterfind("{*}image")
    )
    middle = np.array(image.shape[1::-1]) / 2
    assert compute_centroid_um((image[..., 0] < 115) & (image[..., 3] > 0), 0) == pytest.approx(middle, abs=2)
    assert compute_centroid_um(nuclei[..., 3] > 127, 0) == pytest.approx(middle, abs=2)
