"""The process in which stable-diffusion.cpp generates one image. It reads its job as JSON."""

import json
import sys
import time
from pathlib import Path


def main() -> None:
    import stable_diffusion_cpp

    job = json.load(sys.stdin)
    model = stable_diffusion_cpp.StableDiffusion(**job["load"])
    clock: dict[int, float] = {}

    def on_step(done: int, _steps: int, _seconds: float) -> None:
        """It is called with 0 before the first step, once the prompts are encoded."""
        clock.setdefault(done, time.perf_counter())

    began = time.perf_counter()
    (image,) = model.generate_image(**job["generate"], progress_callback=on_step)
    marks = began, clock[0], clock[job["generate"]["sample_steps"]], time.perf_counter()
    image.save(job["image"])
    Path(job["times"]).write_text(json.dumps({"marks": marks, "version": stable_diffusion_cpp.__version__}))


if __name__ == "__main__":
    main()
