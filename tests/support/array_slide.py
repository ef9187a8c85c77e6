import cv2
import numpy as np

from histoatlas_core.imaging.tiles import get_bounds, resample_region


class ArraySlide:
    """A ``PixelSource`` backed by an in-memory image."""

    def __init__(self, rgb, mpp):
        self.rgb, self.mpp = rgb, mpp
        self.pixels_read = 0

    def get_shape(self, mpp):
        return get_bounds(self.rgb.shape).scale_by(self.mpp / mpp).shape

    def read(self, box, mpp):
        self.pixels_read += box.shape[0] * box.shape[1]
        return resample_region(
            lambda part: self.rgb[part.slices].copy(), self.rgb.shape[:2], box, (mpp / self.mpp,) * 2
        )

    def build_full_mask(self):
        return np.ones(self.get_shape(8), bool)


def load_image(path):
    return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
