import numpy as np
import polars as pl
from PIL import Image

from histoatlas_assets.training import tile_sets
from histoatlas_assets.training.deep_zoom import DeepZoomPyramid
from histoatlas_assets.training.recipe import read_recipe


def write_deep_zoom(path, rgb):
    """Write the two finest levels of a 512 px image as lossless tiles of 100 px with an overlap of 1 px."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('<Image Format="png" Overlap="1" TileSize="100"><Size Height="512" Width="512"/></Image>')
    for level, pixels in ((9, rgb), (8, rgb[::2, ::2])):
        directory = path.with_name(f"{path.stem}_files") / str(level)
        directory.mkdir(parents=True)
        for row, column in np.ndindex((-(-len(pixels) // 100),) * 2):
            rows, columns = (slice(max(100 * index - 1, 0), 100 * index + 101) for index in (row, column))
            Image.fromarray(pixels[rows, columns]).save(directory / f"{column}_{row}.png")


def test_deep_zoom_square_joins_overlapping_tiles_at_the_coarsest_sufficient_level(tmp_path):
    rgb = np.random.default_rng(0).integers(256, size=(512, 512, 3), dtype=np.uint8)
    write_deep_zoom(tmp_path / "HE.dzi", rgb)
    pyramid = DeepZoomPyramid(tmp_path / "HE.dzi")
    np.testing.assert_array_equal(pyramid.read_square(60, 190, 300, 224), rgb[190:490, 60:360])
    np.testing.assert_array_equal(pyramid.read_square(60, 190, 300, 150), rgb[190:490:2, 60:360:2])


def test_cloned_sources_are_cut_and_the_others_are_listed(tmp_path, monkeypatch, capsys):
    write_deep_zoom(tmp_path / "owner" / "cloned" / "HE.dzi", np.tile(np.uint8([200, 90, 160]), (512, 512, 1)))
    (tmp_path / "sources.csv").write_text(
        "source,repository,path,patient_id,cancer_type\na,owner/cloned,HE.dzi,p1,renal\nb,owner/absent,HE.dzi,p2,\n"
    )
    (tmp_path / "tiles.csv").write_text("source,x,y,side,class,for_nuclei\na,0,0,448,tumour,1\nb,0,0,448,normal,0\n")
    monkeypatch.setattr(tile_sets, "LABELS_DIRECTORY", tmp_path)
    tile_sets.cut_tile_sets(tmp_path, tmp_path / "data")
    assert "owner/absent" in capsys.readouterr().out
    for tile_set in tile_sets.TILE_SETS:
        (row,) = pl.read_csv(tmp_path / "data" / tile_set.directory / "index.csv").to_dicts()
        assert (row["class"], row["patient_id"], row["um_per_px"]) == ("tumour", "p1", tile_set.mpp)
        with Image.open(tmp_path / "data" / tile_set.directory / row["file"]) as tile:
            np.testing.assert_allclose(np.asarray(tile), np.tile([200, 90, 160], (224, 224, 1)), atol=3)


def test_recipe_maps_every_committed_class():
    labels, recipe = tile_sets.read_model_labels(), read_recipe()
    for tile_set, network in zip(tile_sets.TILE_SETS, (recipe.tissue, recipe.cells), strict=True):
        (spec,) = (spec for spec in network.sets if spec.folder == tile_set.directory)
        assert set(labels["class"]) <= set(spec.labels)
