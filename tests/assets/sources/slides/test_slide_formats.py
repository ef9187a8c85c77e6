"""Each slide format returns the pixels and the resolution that were written."""

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from histoatlas_assets.sources.slides.discovery import find_slides
from histoatlas_assets.sources.slides.reader import open_slide
from histoatlas_core.imaging.tiles import Box, get_bounds
from tests.support.slide_files import downsample_image, generate_image, write_dicom, write_mrxs, write_tiff

RGB = generate_image()
PER_CM = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
OME = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
PLANES = np.moveaxis(RGB, 2, 0)


def read_whole_slide(slide, mpp):
    return slide.read(get_bounds(slide.get_shape(mpp)), mpp)


def write_ome_pyramid(path, pixels, axes, **options):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(generate_image(60, 80, seed=1), metadata={"Name": "label", "PhysicalSizeX": 20})
        tiff.write(pixels, subifds=1, tile=(128, 128), metadata={"axes": axes, **OME}, **options)
        half = tuple(slice(None, None, 2 if axis in "YX" else 1) for axis in axes)
        tiff.write(pixels[half], subfiletype=1, tile=(128, 128), **options)


WRITERS = {
    "strips.tif": lambda path: tifffile.imwrite(path, RGB, compression="lzw", rowsperstrip=16, **PER_CM),
    "planar strips.tif": lambda path: tifffile.imwrite(path, PLANES, photometric="rgb", planarconfig=2, **PER_CM),
    "16-bit.tif": lambda path: tifffile.imwrite(path, RGB * np.uint16(257), tile=(64, 128), **PER_CM),
    "big.tiff": lambda path: tifffile.imwrite(path, RGB, tile=(256, 256), compression="zstd", bigtiff=True, **PER_CM),
    "imagej.tif": lambda path: tifffile.imwrite(path, RGB, imagej=True, resolution=(2, 2), metadata={"unit": "um"}),
    "interleaved.ome.tif": lambda path: write_ome_pyramid(path, RGB, "YXS", compression="zlib"),
    "planar.ome.tif": lambda path: write_ome_pyramid(path, PLANES, "SYX", photometric="rgb", planarconfig=2),
    "channels.ome.tif": lambda path: write_ome_pyramid(path, PLANES, "CYX", photometric="minisblack"),
    "focal planes.ome.tif": lambda path: write_ome_pyramid(path, np.stack([RGB // 2, RGB, RGB // 3]), "ZYXS"),
    "lossless.svs": lambda path: write_tiff(path, RGB, svs=True, compression="zlib", downsamples=[4]),
    "image.png": lambda path: Image.fromarray(RGB).save(path, dpi=(50_800, 50_800)),
    "png by another name.tif": lambda path: Image.fromarray(RGB).save(path, "PNG", dpi=(50_800, 50_800)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_lossless_formats_preserve_pixels_and_resolution(tmp_path, name):
    WRITERS[name](tmp_path / name)
    with open_slide(tmp_path / name) as slide:
        assert slide.mpp_xy == pytest.approx((0.5, 0.5))
        np.testing.assert_array_equal(read_whole_slide(slide, 0.5), RGB)
        assert np.abs(read_whole_slide(slide, 2.0) - downsample_image(RGB, 4).astype(int)).mean() < 4


def test_jpeg_image_opens_as_slide(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", quality=95)
    with open_slide(tmp_path / "a.jpg", fallback_mpp=0.5) as slide:
        assert np.abs(read_whole_slide(slide, 0.5) - RGB.astype(int)).mean() < 2


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_transparent_pixels_read_as_white(tmp_path, name):
    rgba = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])
    rgba[:100] = 0
    Image.fromarray(rgba).save(tmp_path / name)
    with open_slide(tmp_path / name, mpp=0.5) as slide:
        pixels = read_whole_slide(slide, 0.5)
    assert (pixels[:100] == 255).all()
    np.testing.assert_array_equal(pixels[100:], RGB[100:])


def assert_matches_openslide(path):
    with openslide.OpenSlide(path) as reference:
        expected = np.asarray(reference.read_region((0, 0), 0, reference.dimensions))[..., :3]
    with open_slide(path, mpp=0.25) as slide:
        np.testing.assert_array_equal(read_whole_slide(slide, 0.25), expected)
        for factor in (2, 4, 8):
            small = downsample_image(np.ascontiguousarray(expected), factor)
            error = np.abs(slide.read(get_bounds(small.shape), 0.25 * factor) - small.astype(int)).mean()
            assert error < (1.5 if factor < 8 else 3)  # an eighth of 4:2:2 has one chroma value for two pixels


@pytest.mark.parametrize("svs", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"subsampling": (2, 2)}, {"subsampling": (2, 1)}, {"compressionargs": {"outcolorspace": "rgb"}}],
    ids=["4:2:0", "4:2:2", "RGB"],
)
def test_jpeg_tiles_match_openslide(tmp_path, svs, options):
    assert_matches_openslide(write_tiff(tmp_path / "a.tif", generate_image(501, 703), svs=svs, **options))


def test_real_jpeg_2000_tiles_match_openslide(shared_data):
    path, box = shared_data / "slides/formats/tcga-cr-7395-01a-01-ts1.svs", Box(3900, 2000, 4443, 2400)
    with openslide.OpenSlide(path) as reference, open_slide(path, mpp=0.5) as slide:
        expected = np.asarray(reference.read_region(box[:2], 0, box.shape[::-1]))[..., :3]
        np.testing.assert_array_equal(slide.read(box, 0.5), expected)
        assert slide.pyramid.levels[1].shape == reference.level_dimensions[1][::-1]


def test_real_rgb_tiles_with_shared_tables_match_openslide(shared_data):
    assert_matches_openslide(shared_data / "slides/formats/CMU-1-Small-Region.svs")


@pytest.mark.parametrize("compression", ["jpeg", "zlib"], ids=["direct", "openslide"])
@pytest.mark.parametrize("mpp", [0.25, 0.5, 1.0, 2.0, 8.0])
def test_pixel_values_are_independent_of_requested_box(tmp_path, compression, mpp):
    path = write_tiff(tmp_path / "a.svs", generate_image(1003, 1301), 0.2527, [4], svs=True, compression=compression)
    with open_slide(path) as slide:
        expected = read_whole_slide(slide, mpp)
    height, width, _ = expected.shape
    for box in (Box(3, 5, width // 2, height // 3), Box(width // 3 + 1, height // 2 + 1, width, height)):
        with open_slide(path) as slide:
            np.testing.assert_array_equal(slide.read(box, mpp), expected[box.slices])


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize(("conformant", "by_column"), [(True, False), (False, False), (False, True)])
def test_dicom_series_is_read_from_finest_level(tmp_path, conformant, by_column, compressed):
    directory = write_dicom(tmp_path / "case", RGB, conformant=conformant, compressed=compressed, by_column=by_column)
    assert (openslide.OpenSlide.detect_format(min(directory.iterdir())) == "dicom") or not conformant
    for path in (directory, min(directory.iterdir())):
        with open_slide(path) as slide:
            assert slide.mpp == 0.5
            assert np.abs(read_whole_slide(slide, 0.5) - RGB.astype(int)).mean() < 2
            assert np.abs(read_whole_slide(slide, 1.0) - downsample_image(RGB, 2).astype(int)).mean() < 3


def test_real_dicom_frames_match_openslide(shared_data):
    (path,) = (shared_data / "slides/formats/dicom_jpeg").iterdir()
    with openslide.OpenSlide(path) as reference, open_slide(path, mpp=0.5) as slide:
        expected = np.asarray(reference.read_region((0, 0), 0, reference.dimensions))[..., :3]
        np.testing.assert_array_equal(read_whole_slide(slide, 0.5), expected)


def test_dicom_files_without_suffix_are_detected(tmp_path):
    coarse, fine = sorted(write_dicom(tmp_path / "case", RGB).iterdir())
    coarse.rename(coarse.with_name("IM0001"))
    fine.rename(fine.with_name("1.2.840.7"))
    (tmp_path / "README").write_text("Not DICOM." * 20)
    assert find_slides(tmp_path) == ["case"]
    with open_slide(tmp_path / "case") as slide:
        assert np.abs(read_whole_slide(slide, 0.5) - RGB.astype(int)).mean() < 2


def test_real_dicom_without_frame_order_has_no_seams(shared_data):
    with open_slide(shared_data / "slides/formats/dicom_nonconformant", mpp=1.0) as slide:
        grey = read_whole_slide(slide, 1.0)[..., 1].astype(int)
    for image in (grey, grey.T):
        steps = np.abs(np.diff(image, axis=0)).mean(axis=1)
        assert steps[499::500].mean() < 2 * steps.mean()


def test_mrxs_preserves_positions_and_unscanned_area_is_white(tmp_path):
    rgb = generate_image(256, 384)
    with open_slide(write_mrxs(tmp_path / "a.mrxs", rgb)) as slide:
        assert slide.pyramid.scan_bounds == Box(384, 256, 768, 512)
        for factor in (1, 2, 4):
            pixels, scanned = (
                read_whole_slide(slide, 0.5 * factor),
                slide.pyramid.scan_bounds.scale_by(1 / factor).slices,
            )
            assert np.abs(pixels[scanned] - downsample_image(rgb, factor).astype(int)).mean() < 4
            pixels[scanned] = 255
            assert (pixels == 255).all()


@pytest.mark.parametrize("compression", ["jpeg", "zlib"], ids=["direct", "openslide"])
@pytest.mark.parametrize(("native", "downsamples"), [(0.2527, [4, 16, 64]), (0.2271, [3, 9]), (0.499, [2, 32])])
def test_irregular_pyramids_preserve_positions_and_areas(tmp_path, compression, native, downsamples):
    rgb = np.full((319, 12_031, 3), 255, np.uint8)  # OpenSlide makes these downsamples 4.02, 16.4 and 72.0
    rgb[96:192, 11_712:11_904] = 0
    with open_slide(write_tiff(tmp_path / "a.svs", rgb, native, downsamples, True, compression=compression)) as slide:
        for mpp in (0.5, 1.0, 2.0, 8.0):
            dark = 1 - read_whole_slide(slide, mpp)[..., 1] / 255
            y, x = ((np.indices(dark.shape) + 0.5) * dark).sum(axis=(1, 2)) / dark.sum() * mpp
            assert (x, y) == pytest.approx((11_808 * native, 144 * native), abs=0.5 * mpp)
            assert dark.sum() * mpp**2 == pytest.approx(96 * 192 * native**2, rel=0.02 if mpp < 8 else 0.1)


def test_anisotropic_pixels_are_resampled_to_squares(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB.repeat(2, axis=1), resolution=(4e4, 2e4), resolutionunit="CENTIMETER")
    with open_slide(tmp_path / "a.tif") as slide:
        assert np.abs(read_whole_slide(slide, 0.5) - RGB.astype(int)).mean() < 1
