"""Readers of external inputs: slides, tables, imported segmentations and model weights."""

from PIL import Image

Image.MAX_IMAGE_PIXELS = 2_000_000_000  # Pillow's default is smaller than an ordinary slide's mask
