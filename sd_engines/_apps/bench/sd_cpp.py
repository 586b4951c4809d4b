"""Generates timed images with stable-diffusion.cpp, through the optional stable-diffusion-cpp-python.

Each image has a process of its own. So the rival holds no memory during another contender's turn, Ctrl-C
stops it, and an assertion in its C++ does not end the benchmark.
"""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from ..._base.errors import EngineError, on_one_line, one_line
from ..._base.progress import Progress
from ..._models.unet.diffusers_format import checkpoint_names
from ..generate.request import GenerationParams
from .contenders import SD_CPP
from .picture import Picture

_MULTIPLE_PX = 64
_WORKER = f"{__package__}.sd_cpp_worker"


class StableDiffusionCpp:
    contender = SD_CPP

    def __init__(self, pipe: Any, file: Path | None, folder: Path) -> None:
        """`file` is the checkpoint that the pipeline came from. Without one, it is written into `folder`."""
        self._pipe, self._file, self._folder = pipe, file, folder

    def warm_up(self, params: GenerationParams, progress: Progress) -> None:
        """Generates the smallest image, which shows that the checkpoint loads."""
        if self._pipe.device.type != "cpu":
            raise EngineError("It is timed on the CPU only.", remedy="Leave it out, or use --device cpu.")
        if importlib.util.find_spec("stable_diffusion_cpp") is None:
            raise EngineError(
                "It needs a package that is missing.",
                remedy="Run `pip install stable-diffusion-cpp-python`, which needs a C++ compiler.",
            )
        if params.width_px % _MULTIPLE_PX or params.height_px % _MULTIPLE_PX:
            raise EngineError(
                f"It cannot generate {params.width_px}x{params.height_px}.",
                remedy=f"Use multiples of {_MULTIPLE_PX}.",
            )
        if self._file is None:
            progress.report(0, "Writing a checkpoint")
            self._file = self._folder / "model.safetensors"
            _write_checkpoint(self._pipe, self._file)
        self.generate(replace(params, width_px=_MULTIPLE_PX, height_px=_MULTIPLE_PX, steps=1), progress)

    def generate(self, params: GenerationParams, progress: Progress) -> Picture:
        progress.report(0, "Generating")
        threads = torch.get_num_threads()
        job = {
            # The sampler and the noise are the pipeline's, so that the images can be compared.
            "load": {"model_path": str(self._file), "n_threads": threads, "rng_type": "cpu"},
            "generate": {
                "prompt": params.prompt,
                "width": params.width_px,
                "height": params.height_px,
                "sample_method": "euler",
                "sample_steps": params.steps,
                "cfg_scale": params.guidance,
                "seed": params.seed,
            },
            "image": str(image_file := self._folder / "image.png"),
            "times": str(times_file := self._folder / "times.json"),
        }
        _run_worker(job)
        times = json.loads(times_file.read_bytes())
        with Image.open(image_file) as image:
            pixels = np.asarray(image.convert("RGB"), np.float32) / np.float32(255)
        note = f"Release {times['version']} of its Python package, with a thread count of {threads}."
        return Picture(pixels, tuple(times["marks"]), [note])


def _run_worker(job: dict[str, Any]) -> None:
    process = subprocess.run(
        [sys.executable, "-m", _WORKER],
        input=json.dumps(job).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    if process.returncode:
        lines = process.stdout.decode(errors="replace").strip().splitlines() or ["no message"]
        reason = next((line for line in lines if "wrong shape" in line), lines[-1])
        raise EngineError(
            f"It ended with status {process.returncode} ({on_one_line(reason).strip()[:200]}).",
            remedy="It needs a complete, full-size model. If --layout sd15 fails too, install it again.",
        )


def _write_checkpoint(pipe: Any, file: Path) -> None:
    """Writes an SD 1.x pipeline. The VAE keeps diffusers' names, which stable-diffusion.cpp reads too."""
    if hasattr(pipe, "text_encoder_2") or pipe.text_encoder.config.hidden_act != "quick_gelu":
        raise EngineError(
            "It needs a single-file checkpoint, and only an SD 1.x pipeline is written as one.",
            remedy="Give the model as a single file.",
        )
    unet = pipe.unet.state_dict()
    tensors = {f"model.diffusion_model.{name}": unet[key] for name, key in checkpoint_names(unet).items()}
    tensors |= {f"first_stage_model.{name}": x for name, x in pipe.vae.state_dict().items()}
    tensors |= {
        f"cond_stage_model.transformer.text_model.{name.removeprefix('text_model.')}": x
        for name, x in pipe.text_encoder.state_dict().items()
    }
    try:
        save_file({name: x.contiguous() for name, x in tensors.items()}, file)
    except Exception as error:  # safetensors has an error class of its own for a full disk
        raise EngineError(
            f"Cannot write {file} ({one_line(error)}).", remedy="Set TMPDIR to a folder with more room."
        ) from error
