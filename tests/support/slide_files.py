"""Write small slide files in the formats that scanners and converters produce."""

import struct

import cv2
import imagecodecs
import numpy as np
import tifffile
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

from histoatlas_core.imaging.tiles import Box, get_bounds


def generate_image(height=500, width=700, seed=0):
    """Generate a smooth, non-repeating image in H&E colours."""
    coarse = np.random.default_rng(seed).uniform(0, 1, (height // 12 + 2, width // 12 + 2, 1))
    colours = (coarse * (90, 40, 140) + (1 - coarse) * (240, 160, 205)).astype(np.uint8)
    return cv2.resize(colours, (width, height), interpolation=cv2.INTER_CUBIC)


def downsample_image(rgb, factor):
    height, width = rgb.shape[0] // factor, rgb.shape[1] // factor
    return cv2.resize(rgb[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def write_tiff(path, rgb, mpp=0.5, downsamples=(), svs=False, tile=128, **options):
    """Write a tiled pyramid with the layout of vips, or of an Aperio scanner if ``svs`` is set."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"compression": "jpeg", "tile": (tile, tile), "metadata": None, **options}
    if svs:
        options["description"] = "Aperio Image Library\nsynthetic|AppMag = 20" + (f"|MPP = {mpp}" if mpp else "")
    elif mpp:
        options |= {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(rgb, **options)
        for factor in downsamples:
            tiff.write(downsample_image(rgb, factor), subfiletype=0 if svs else 1, **options)
    return path


def corrupt_tile(path, index):
    with tifffile.TiffFile(path) as tiff:
        start, size = tiff.pages[0].dataoffsets[index], tiff.pages[0].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\x55" * size)


def encode_jpeg(rgb):
    return imagecodecs.jpeg8_encode(np.ascontiguousarray(rgb), level=95)


def write_mrxs(path, rgb, corner=(3, 2), mpp=0.5):
    """Write two levels of 128 px tiles, in which only ``rgb``, placed at ``corner`` (column, row), is scanned."""
    directory, column_count, row_count = path.with_suffix(""), 10, 8
    directory.mkdir(parents=True)
    path.write_bytes(encode_jpeg(generate_image(40, 40)))
    canvas = np.zeros((row_count * 128, column_count * 128, 3), np.uint8)
    scanned = Box(0, 0, rgb.shape[1], rgb.shape[0]).to_relative(Box(-corner[0] * 128, -corner[1] * 128, 0, 0))
    canvas[scanned.slices] = rgb
    data, pages, start = b"", [], len(b"01.02id") + 16
    index = b""
    for factor in (1, 2):
        items = []
        for tile in scanned.scale_by(1 / (128 * factor)).scale_by(128).split_into_tiles(128):
            image = encode_jpeg(downsample_image(canvas, factor)[tile.slices])
            items += [(tile.top * column_count + tile.left) // 128 * factor, len(data), len(image), 0]
            data += image
        pages.append(start + len(index))
        index += struct.pack(f"<{4 + len(items)}i", 0, pages[-1] + 8, len(items) // 4, 0, *items)
    (directory / "Index.dat").write_bytes(b"01.02id" + struct.pack("<4i", start - 8, 0, *pages) + index)
    (directory / "Data0000.dat").write_bytes(data)
    general = {"SLIDE_VERSION": "01.03", "SLIDE_ID": "id", "IMAGENUMBER_X": column_count, "IMAGENUMBER_Y": row_count}
    sections = {
        "GENERAL": general | {"OBJECTIVE_MAGNIFICATION": 20},
        "HIERARCHICAL": {"HIER_COUNT": 1, "NONHIER_COUNT": 1, "INDEXFILE": "Index.dat", "HIER_0_COUNT": 2}
        | {"HIER_0_NAME": "Slide zoom level", "HIER_0_VAL_0_SECTION": "L0", "HIER_0_VAL_1_SECTION": "L1"}
        | {"NONHIER_0_NAME": "Scan data layer", "NONHIER_0_COUNT": 1, "NONHIER_0_VAL_0": "other"},
        "DATAFILE": {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"},
    }
    for level in (0, 1):
        sections[f"L{level}"] = (
            {"IMAGE_CONCAT_FACTOR": level, "OVERLAP_X": 0, "OVERLAP_Y": 0, "IMAGE_FILL_COLOR_BGR": 0}
            | {f"MICROMETER_PER_PIXEL_{axis}": mpp * 2**level for axis in "XY"}
            | {"IMAGE_FORMAT": "JPEG", "DIGITIZER_WIDTH": 128, "DIGITIZER_HEIGHT": 128}
        )
    lines = (f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items()) for name, keys in sections.items())
    (directory / "Slidedat.ini").write_text("".join(lines), encoding="utf-8-sig")
    return path


def write_dicom(
    directory,
    rgb,
    series="1.2.3",
    conformant=True,
    compressed=True,
    mpp=0.5,
    by_column=False,
    downsample=2,
    tile_px=128,
):
    """Write one file for each of two levels. The coarser level sorts first by name."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, factor in (("b", 1), ("a", downsample)):
        level, data = downsample_image(rgb, factor), Dataset()
        padded = np.pad(level, ((0, -level.shape[0] % tile_px), (0, -level.shape[1] % tile_px), (0, 0)), "edge")
        frames = [
            padded[tile.slices]
            for tile in (sorted if by_column else list)(get_bounds(padded.shape).split_into_tiles(tile_px))
        ]
        data.file_meta = FileMetaDataset()
        data.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit if compressed else uid.ExplicitVRLittleEndian
        data.SOPClassUID, data.SOPInstanceUID = uid.VLWholeSlideMicroscopyImageStorage, f"{series}.{factor}"
        data.SeriesInstanceUID, data.Modality = series, "SM"
        if conformant:
            data.ImageType, data.DimensionOrganizationType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"], "TILED_FULL"
        data.TotalPixelMatrixRows, data.TotalPixelMatrixColumns, data.SamplesPerPixel = level.shape
        data.Rows, data.Columns, data.NumberOfFrames = tile_px, tile_px, len(frames)
        data.BitsAllocated, data.BitsStored, data.HighBit, data.PixelRepresentation = 8, 8, 7, 0
        data.PlanarConfiguration, data.PhotometricInterpretation = 0, "YBR_FULL_422" if compressed else "RGB"
        shared, measures = Dataset(), Dataset()
        measures.PixelSpacing = [mpp * factor / 1000] * 2
        shared.PixelMeasuresSequence = [measures]
        data.SharedFunctionalGroupsSequence = [shared]
        data.PixelData = (
            encapsulate([encode_jpeg(frame) for frame in frames]) if compressed else np.stack(frames).tobytes()
        )
        data.save_as(directory / f"{series}{name}.dcm", enforce_file_format=True)
    return directory
