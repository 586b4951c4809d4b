"""Where the WebUI is installed, and the data folder that it gets for a test."""

import hashlib
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.webui.jobs import SD1

CHECKOUT = Path(__file__).resolve().parents[2]
MODEL_SCRIPT = Path(__file__).with_name("small_models.py")

SETTINGS = {
    "sd_model_checkpoint": SD1,
    "auto_launch_browser": "Disable",
    "sd_engines_build_automatically": False,  # A test says which engines there are.
    # These two would download files.
    "live_previews_enable": False,
    "controlnet_disable_openpose_edit": True,
    # The WebUI undoes a job's `override_settings` only for the keys in this file.
    "sd_unet": "Automatic",
    "sd_vae": "Automatic",
    "auto_vae_precision_bfloat16": False,
    "forge_additional_modules": [],
    "token_merging_ratio": 0,
    "sd_vae_decode_method": "Full",
    "skip_early_cond": 0,
    "forge_unet_storage_dtype": "Automatic",
    "hypertile_enable_unet": False,
    "hypertile_max_tile_unet": 128,
    "hypertile_swap_size_unet": 1,
}


def venv_python(webui_dir):
    return webui_dir / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


@dataclass(frozen=True)
class Installation:
    webui_dir: Path
    python: Path
    controlnet_dir: Path | None
    extensions_dir: Path | None

    @property
    def host(self):
        if not (self.webui_dir / "modules_forge").is_dir():
            return "a1111"
        return "reforge" if (self.webui_dir / "ldm_patched").is_dir() else "forge"

    @classmethod
    def from_environment(cls):
        webui_dir = Path(os.environ["SD_WEBUI_DIR"]).resolve()
        controlnet_dir = os.environ.get("SD_WEBUI_CONTROLNET_DIR")
        extensions_dir = os.environ.get("SD_WEBUI_EXTENSIONS_DIR")
        return cls(
            webui_dir,
            Path(os.environ.get("SD_WEBUI_PYTHON", venv_python(webui_dir))).absolute(),
            Path(controlnet_dir).resolve() if controlnet_dir else None,
            Path(extensions_dir).resolve() if extensions_dir else None,
        )

    def has_extension(self, name):
        return bool(self.extensions_dir and (self.extensions_dir / name).is_dir())

    def small_models(self):
        """The folder of test models, made once for each version of the script that writes them."""
        digest = hashlib.sha256(
            b"".join(map(Path.read_bytes, sorted(MODEL_SCRIPT.parent.glob("small_*.py"))))
        ).hexdigest()[:12]
        folder = Path(tempfile.gettempdir()) / f"sd-engines-test-models-{digest}"
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / "complete").exists():
                python, a1111_dir = self._a1111()
                subprocess.run([python, MODEL_SCRIPT, a1111_dir, folder], check=True)
                (folder / "complete").touch()
        return folder

    def prepare(self, data_dir, *, controlnet=False, extensions=()):
        """Fill an empty `--data-dir` with the test models, the settings and this checkout as an extension.

        `extensions` names other people's extensions to install, by their folders in `extensions_dir`.
        """
        links = {f"models/{path.name}": path for path in self.small_models().iterdir() if path.is_dir()}
        links["extensions/sd-engines"] = CHECKOUT
        links["extensions/tests"] = Path(__file__).with_name("extension")
        if controlnet and self.controlnet_dir and self.host == "a1111":
            links["extensions/sd-webui-controlnet"] = self.controlnet_dir
        links |= {f"extensions/{name}": self.extensions_dir / name for name in extensions}
        for name, target in links.items():
            (data_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (data_dir / name).symlink_to(target, target_is_directory=True)
        (data_dir / "config.json").write_text(json.dumps(SETTINGS))
        return data_dir

    def _a1111(self):
        """The Python and the folder of the only WebUI that has the model classes."""
        if self.host == "a1111":
            return self.python, self.webui_dir
        assert "SD_WEBUI_A1111_DIR" in os.environ, "Set SD_WEBUI_A1111_DIR: that WebUI writes the test models"
        a1111_dir = Path(os.environ["SD_WEBUI_A1111_DIR"]).resolve()
        return venv_python(a1111_dir), a1111_dir
