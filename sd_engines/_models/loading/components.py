"""Lists the components of a checkpoint or a pipeline for `sd-engines inspect`, from headers alone."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..._weights.configs import read_config
from ..._weights.files import open_folder
from ..._weights.lazy import Weights
from ..._weights.report import LoadReport
from ..architecture import Architecture
from .location import CONFIG, ModelLocation
from .models import families_in, shapes_from_config

_CHECKPOINT_PREFIXES = {
    r"model_ema\.": "EMA copy",
    r"(first_stage_model|vae)\.": "VAE",
    r"conditioner\.embedders\.1\.|text_encoders\.clip_g\.": "text encoder 2",
    r"text_encoders\.t5xxl\.": "T5 text encoder",
    r"cond_stage_model\.|conditioner\.embedders\.0\.|text_encoders\.clip_l\.": "text encoder",
}


class Component(NamedTuple):
    name: str
    tensors: int
    parameters: int
    types: list[str]
    """The stored dtypes, the commonest first. A config with no weights has none."""

    @classmethod
    def of(cls, name: str, weights: Weights) -> "Component":
        weights = weights.only(lambda tensor: not tensor.endswith("position_ids"))
        types = [dtype for dtype, _ in Counter(weights.types.values()).most_common()]
        return cls(name, len(weights), sum(map(math.prod, weights.shapes.values())), types)


def list_components(
    location: ModelLocation, architecture: Architecture, report: LoadReport
) -> list[Component]:
    """Lists the components at a location, given the result of reading its main model."""
    if location.main_folder != location.path:
        return list(_pipeline_components(location))
    role = architecture.role.value
    if (weights := location.main_weights()) is None:
        return [Component(role, len(report.expected_in_source), architecture.parameter_count, [])]
    if location.is_folder:
        return [Component.of(location.name, weights)]
    own = report.expected_in_source | {name.partition(" (")[0] for name in report.unexpected}

    def title_of(name: str) -> str:
        known = (title for start, title in _CHECKPOINT_PREFIXES.items() if re.match(start, name))
        return role if name in own else next(known, "other")

    titles = {name: title_of(name) for name in weights}
    return [
        Component.of(title, weights.renamed({name: name for name in weights if titles[name] == title}))
        for title in (role, *reversed(_CHECKPOINT_PREFIXES.values()), "other")
        if title in titles.values()
    ]


def _pipeline_components(location: ModelLocation) -> Iterator[Component]:
    """Downloads nothing, and takes the shapes of weights that are not here from their config."""
    for file in sorted(location.path.glob(f"*/{CONFIG}")):
        if (weights := open_folder(file.parent)) is not None:
            yield Component.of(file.parent.name, weights)
        elif families := families_in(config := read_config(file)):
            yield Component.of(file.parent.name, shapes_from_config(families[0].class_name, config))
