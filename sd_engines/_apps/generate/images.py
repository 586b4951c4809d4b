"""Reads the image that a job starts from, and the mask that marks the part to repaint."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..._base.errors import EngineError, one_line

_HALF = 128
_ONE_COLOUR = 32
"""The most by which the levels of one colour differ, at a brush's edge or after compression."""
_SAME_IMAGE = 8
"""The most by which two copies of an image differ on average, in levels."""
_NEARLY_ALL = 0.9


class Mask(NamedTuple):
    image: Image.Image
    """White where the image is to be repainted, and black elsewhere."""
    summary: str
    """Tells the user how the file was read, and how much it marks."""


def read_image(file: str) -> Image.Image:
    """Reads an image, and puts white behind whatever is transparent."""
    image = _upright_rgba(file, "image")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_mask(file: str, image: Image.Image | None) -> Mask:
    """Reads the mask for an image. Opacity counts against the file's highest, so strokes may be faint."""
    pixels = np.asarray(_upright_rgba(file, "mask"))
    marked, part = _marked(pixels[..., :3], pixels[..., 3], image)
    if not (marked.any() and pixels[..., 3].any()):
        raise EngineError(
            f"The mask {file} marks nothing.", remedy="Paint the area to repaint white, and the rest black."
        )
    share = f"{marked.mean():.1%}" if marked.mean() >= 0.001 else "under 0.1%"
    summary = f"The mask marks {share} of the image for repainting: its {part}."
    return Mask(Image.fromarray(marked).convert("L"), summary)


def _marked(
    colours: NDArray[np.uint8], alpha: NDArray[np.uint8], image: Image.Image | None
) -> tuple[NDArray[np.bool_], str]:
    """Returns the pixels to repaint, and a name for that part of the file.

    Programs disagree on transparency. Some save strokes on a transparent layer, and others erase the area
    from the image or from a sheet of one colour. Only their sizes tell strokes from such a sheet.
    """
    is_opaque, is_bright = alpha >= alpha.max() / 2, colours.max(-1) >= _HALF
    if is_opaque.all():
        return is_bright, "bright part"
    is_solid = alpha >= _NEARLY_ALL * alpha.max()  # A feathered edge has the colour of what lay beside it.
    solid = colours[is_solid].astype(np.int16)
    is_comparable = image and image.size[::-1] == alpha.shape and np.ptp(solid, axis=0).max() > _ONE_COLOUR
    if is_comparable and np.abs(solid - np.asarray(image)[is_solid]).mean() <= _SAME_IMAGE:
        return ~is_opaque, "transparent part, which was erased from the image"
    if _is_black_and_white(solid):
        return is_opaque & is_bright, "bright part"
    if is_opaque.mean() <= 0.5:
        return is_opaque, "painted part, which is smaller than the transparent one"
    return ~is_opaque, "transparent part, which is smaller than the painted one"


def _is_black_and_white(colours: NDArray[np.int16]) -> bool:
    """Greys may lie between the two, and a colour at full brightness may stand for white."""
    levels = colours.max(-1)
    is_plain = (np.ptp(colours, axis=-1) <= _ONE_COLOUR) | (levels >= 255 - _ONE_COLOUR)
    return bool(levels.min() <= _ONE_COLOUR and levels.max() >= _HALF and is_plain.mean() >= _NEARLY_ALL)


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
