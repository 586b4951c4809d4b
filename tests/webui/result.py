"""What a job returned: its pixels, and what its infotext says about who made them."""

import base64
import io
import json
import re
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

INFOTEXT_FIELD = re.compile(r'(?:^|, )([^:,]+): ("(?:[^"\\]|\\.)*"|[^,]*)')


@dataclass(frozen=True, eq=False)
class Result:
    pixels: np.ndarray = field(repr=False)  # picture, height, width, colour
    engines: frozenset[str]
    fallback: str | None

    @classmethod
    def from_response(cls, response):
        info = json.loads(response["info"])
        # A grid may come before the pictures, and control maps after them.
        first = info["index_of_first_image"]
        images = response["images"][first : first + len(info["all_seeds"])]
        pixels = np.stack([Image.open(io.BytesIO(base64.b64decode(image))) for image in images])
        fields = {
            key: json.loads(value) if value.startswith('"') else value
            for key, value in INFOTEXT_FIELD.findall(info["infotexts"][first].splitlines()[-1])
        }
        engines = fields["Engine"].split(", ") if "Engine" in fields else ()
        return cls(pixels.astype(int), frozenset(engines), fields.get("Engine fallback"))

    def distance(self, other):
        """The largest difference in any pixel, out of 255."""
        assert self.pixels.shape == other.pixels.shape
        return int(np.abs(self.pixels - other.pixels).max())
