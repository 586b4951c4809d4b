"""The recognisers of the patches that come in the same form in every WebUI."""

from .._server.recognised import Recogniser
from .._server.tiling import recognise_tiling
from .prompt_extensions import recognise_prompt_extensions

RECOGNISERS: tuple[Recogniser, ...] = (recognise_tiling, recognise_prompt_extensions)
