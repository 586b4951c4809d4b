"""Makes this folder a custom node for ComfyUI. Nothing else imports this file."""

from . import prestartup_script  # noqa: F401 (it makes `sd_engines` importable)

# isort: split
from sd_engines.hosts import register_nodes

NODE_CLASS_MAPPINGS = register_nodes()
NODE_DISPLAY_NAME_MAPPINGS = {"SDEngines": "SD Engines"}
