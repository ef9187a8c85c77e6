"""The Python API, including the examples in docs/python.md."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

from histoatlas_assets import api
from histoatlas_core.labels import CELL_COLORS
from tests.support.segmentation_files import CORNERS, materialize_in_process, write_json
from tests.support.studies import build_disc_mask

DOCS_PAGE = Path(__file__).parents[3] / "docs" / "python.md"
TWO_CELLS = pd.DataFrame({"x_um": [800, 810], "y_um": 800, "cell_type": pd.Categorical(["tumor", "lymphocyte"])})
DISC_MASK = api.read_tissue(build_disc_mask(), mpp=8)


def get_feature_values(features):
    return dict(features["feature", "value"].rows())


def build_instance_image():
    instances = np.zeros((60, 80), np.uint16)
    instances[8:24, 16:48], instances[32:48, 40:56] = 7, 60_000
    return instances


def test_documented_examples_run_and_match_a_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HISTOATLAS_IN_PROCESS", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")  # as a notebook kernel does
    for directory in ("hovernet", "masks"):
        Path(directory).mkdir()
    for seed, name in enumerate("ab"):
        nuclei = {
            str(n): {
                "centroid": center.tolist(),
                "contour": (center + CORNERS * (8 + n % 7, 9)).tolist(),
                "type": n % 3 + 1,
            }
            for n, center in enumerate(np.random.default_rng(seed).uniform(20, 6380, (1500, 2)))
        }
        write_json(Path(f"hovernet/{name}.json"), {"mag": None, "nuc": nuclei})
        Image.fromarray(build_disc_mask()).save(f"masks/{name}.png")
    Path("detections.csv").write_text("cx,cy,label\n40,80,CK+\n8,4,CD68+\n")
    Image.fromarray(build_instance_image()).save("instances.png")
    Image.fromarray(np.minimum(build_instance_image() // 7, 3).astype(np.uint8)).save("types.png")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", DOCS_PAGE.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)

    features, again, cohort = get_feature_values(names["features"]), get_feature_values(names["again"]), names["cohort"]
    assert cohort.shape == (2, 3 + 40 + 32 + 150)
    assert features == cohort.select(*features).row(0, named=True)
    assert features["tumor_nuclear_area_median"] == pytest.approx(4 * 11 * 9 / 16)
    assert again["tumor_area_fraction"] == features["tumor_area_fraction"]
    assert again != features
    assert names["study"].cells("a").equals(names["cells"])
    assert set(names["survival"]["status"]) == {"too few patients"}
    assert names["from_frame"]["x_um", "y_um", "cell_type"].rows() == [(10, 20, "tumor"), (2, 1, "other")]
    assert names["from_image"]["cell_type"].to_list() == ["tumor", "fibroblast"]
    printed = capsys.readouterr().out
    assert ("Finished" in printed, "\x1b" in printed) == (True, False)

    with Path("study/histoatlas.toml").open("a") as file:
        file.write('[imports.cells]\nfibroblast = "other"\n')
    with pytest.raises(api.InputError, match=r"cells of a is stale \(changed: types.fibroblast"):
        api.open_study("study").cells("a")
    with pytest.raises(api.InputError, match="is not a directory"):
        api.run("absent")


def test_absent_cell_type_is_null_unless_declared():
    def get_neutrophil_row(**options):
        return api.features(TWO_CELLS, DISC_MASK, **options).filter(feature="intratumoral_neutrophil_density").row(0)

    assert get_neutrophil_row()[1::2] == (None, "the segmentation cannot tell neutrophil")
    assert get_neutrophil_row(cell_types=["tumor", "neutrophil"])[1::2] == (0, None)
    with pytest.warns(UserWarning, match="Only 0% of the nuclei lie on tissue"):
        api.features(TWO_CELLS.assign(x_um=9000), DISC_MASK)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.features(TWO_CELLS), "estimate_tissue"),
        (lambda: api.features(TWO_CELLS.assign(cell_type="T cell"), DISC_MASK), r"not mapped: 'T cell' \(2\)"),
        (lambda: api.features(TWO_CELLS.assign(x_um=[1, np.nan]), DISC_MASK), "1 cells have no x_um"),
        (lambda: api.features(TWO_CELLS, DISC_MASK, bands={"front": 100}), "Did you mean 'front_um'"),
        (lambda: api.features(TWO_CELLS, DISC_MASK, parameters={"families": ["nuclear"]}), "write_study"),
        (lambda: api.read_cells(TWO_CELLS.rename(columns={"x_um": "x"})), "x_px and y_px.*It has 'x'"),
        (lambda: api.read_cells(TWO_CELLS.set_axis(["x_px", "y_px", "cell_type"], axis=1)), "`mpp`"),
        (lambda: api.read_cells(TWO_CELLS, classes={1: "tumour"}), "choose from tumor"),
        (lambda: api.read_cells(build_instance_image()), "read_instances"),
        (lambda: api.read_instances(build_instance_image(), {7: "tumor"}, mpp=1), "60000 have no class"),
        (lambda: api.read_instances(np.indices((9, 9)).prod(0) % 2, {1: "tumor"}, mpp=1), "share a number"),
        (lambda: api.read_tissue(build_disc_mask() * 50, mpp=8), "not a tissue code"),
        (lambda: api.read_tissue(build_disc_mask(), mpp=8, classes={1: "tumor"}), "not mapped: '2'"),
        (lambda: api.write_study("absent", clinical=TWO_CELLS), "tables="),
        (lambda: api.picture(TWO_CELLS, box=(5, 5, 1, 9)), "left, top, right and bottom"),
    ],
)
def test_invalid_input_is_explained(call, message):
    with pytest.raises((api.InputError, api.SlideError), match=message):
        call()


def test_pixel_frame_is_scaled_and_numeric_classes_are_mapped():
    frame = pd.DataFrame({"X (px)": [10], "Y (px)": [30], "Area px": [100], "Cell type": [2.0]})
    cells = api.read_cells(frame, mpp=0.5, classes={2: "tumor"})
    assert cells["x_um", "y_um", "cell_type", "area_um2"].rows() == [(5, 15, "tumor", 25)]


def test_instances_have_centroids_and_areas_of_their_pixels():
    cells = api.read_instances(build_instance_image(), pd.Series({60_000: "Inflammatory", 7: "Neoplastic"}), mpp=0.5)
    assert cells["cell_type"].to_list() == ["tumor", "lymphocyte"]
    np.testing.assert_allclose(cells["x_um", "y_um"], [(16, 8), (24, 20)], atol=0.05)
    np.testing.assert_allclose(cells["area_um2"], [128, 64])


def test_estimated_mask_recovers_tumour_disc():
    x, y = np.random.default_rng(0).uniform(0, 1600, (2, 20_000))
    inside = np.hypot(x - 800, y - 800) < 500
    cells = pl.DataFrame({"x_um": x, "y_um": y, "cell_type": np.where(inside & (x % 1 < 0.7), "tumor", "lymphocyte")})
    tissue = api.estimate_tissue(cells)
    assert (tissue.codes == DISC_MASK.codes).mean() > 0.97
    assert get_feature_values(api.features(cells, tissue))["normal_epithelium_area_fraction"] is None
    assert api.estimate_tissue(cells.filter(cell_type="lymphocyte")).classes == ["stroma"]


def test_picture_aligns_cells_with_image(tmp_path):
    rgb = np.full((200, 400, 3), 255, np.uint8)
    rgb[40:60, 300:320] = 0, 0, 255
    Image.fromarray(rgb).save(tmp_path / "a.png")
    cell = pl.DataFrame({"x_um": [155], "y_um": [25], "cell_type": "tumor"})
    with pytest.raises(api.InputError, match="Give `mpp`"):
        api.picture(cell, slide=tmp_path / "a.png")
    picture = np.asarray(api.picture(cell, slide=tmp_path / "a.png", mpp=0.5))
    square, dots = (np.argwhere((picture == color).all(axis=2)) for color in ((0, 0, 255), CELL_COLORS["tumor"]))
    np.testing.assert_allclose(dots[0], square.mean(axis=0), atol=4)


def test_write_study_keeps_mask_classes_and_replaces_only_generated_studies(tmp_path):
    tissue = api.read_tissue(3 - build_disc_mask(), mpp=8, classes={2: "tumor", 1: "stroma"})
    assert (np.array_equal(tissue.codes, DISC_MASK.codes), tissue.classes) == (True, ["tumor", "stroma"])
    rows = [{"slide": "a", "cells": TWO_CELLS, "tissue": tissue}]
    materialize_in_process(api.write_study(tmp_path, rows), "features")
    with pytest.raises(api.InputError, match="There is no image b"):
        api.write_study(
            tmp_path, [{**rows[0], "cells": TWO_CELLS[:1]}, {"slide": "b", "cells": TWO_CELLS}], qc={"artefacts": False}
        )
    for _ in range(2):  # neither the failed call nor a rewrite of the same inputs makes anything stale
        assert api.open_study(tmp_path).table("features")["normal_epithelium_area_fraction"].to_list() == [None]
        api.write_study(tmp_path, rows)
    (tmp_path / "histoatlas.toml").write_text("# mine")
    with pytest.raises(api.InputError, match="did not write"):
        api.write_study(tmp_path, rows)
