"""What the user asks of the installer, through the environment."""

import os
from collections.abc import Mapping

FLAVOUR_VARIABLE = "SD_ENGINES_RUNTIME"
TENSORRT_VARIABLE = "SD_ENGINES_TENSORRT"


def read_settings(defaults: Mapping[str, str]) -> dict[str, str]:
    """A terminal lacks what `webui-user.bat` sets, so commands pass the last launch's values as defaults."""
    return {
        name: os.environ.get(name, "").strip().lower() or defaults.get(name, "auto")
        for name in (FLAVOUR_VARIABLE, TENSORRT_VARIABLE)
    }
