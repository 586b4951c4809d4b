"""Reads the image that a job starts from, and the mask that marks the part to repaint."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..._base.errors import EngineError, one_line

_HALF = 128
_ONE_COLOUR = 32
"""The most by which the levels of one colour differ, at a brush's edge or after compression."""


def read_image(file: str) -> Image.Image:
    """Reads an image, and puts white behind whatever is transparent."""
    image = _upright_rgba(file, "image")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_mask(file: str) -> Image.Image:
    """Returns a mask that is white where the image is to be repainted, and black elsewhere.

    Programs disagree on transparency. Some save strokes of one colour on a transparent layer, and others
    erase the area from the image or from a black sheet.
    """
    pixels = np.asarray(_upright_rgba(file, "mask"))
    is_opaque, is_bright = pixels[..., 3] >= _HALF, pixels[..., :3].max(-1) >= _HALF
    if is_opaque.all():
        marked = is_bright
    elif is_bright[is_opaque].any() and np.ptp(pixels[is_opaque][:, :3], axis=0).max() <= _ONE_COLOUR:
        marked = is_opaque
    else:
        marked = ~is_opaque
    if not marked.any():
        raise EngineError(
            f"The mask {file} marks nothing.", remedy="Paint the area to repaint white, and the rest black."
        )
    return Image.fromarray(marked).convert("L")


def fitted_mask(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Crops and scales a mask in the same way as its image."""
    fitted = ImageOps.fit(mask, size, Image.Resampling.BILINEAR).point(lambda level: 255 * (level >= _HALF))
    if fitted.getbbox() is None:
        raise EngineError(
            f"The mask marks nothing once the image is cropped and scaled to {size[0]}x{size[1]}.",
            remedy="Mark a larger area, or use a --size with the image's proportions.",
        )
    return fitted


def _upright_rgba(file: str, noun: str) -> Image.Image:
    try:
        with Image.open(Path(file).expanduser()) as opened:
            image = ImageOps.exif_transpose(opened) or opened
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, and not scale it.
                image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
            return image.convert("RGBA")
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise EngineError(
            f"Cannot read the {noun} {file} ({one_line(error)}).", remedy="Give a PNG or JPEG."
        ) from error
