"""Holds a job after its first step while the data folder has a file named `pause`, and tells who waits."""

import time
from pathlib import Path

from modules import call_queue, paths, script_callbacks

FILE = Path(paths.data_path, "pause")
held = []


def hold(step):
    if step.denoiser.step == 1:
        held.append(step)
        while FILE.exists():
            time.sleep(0.05)
        held.clear()


def queue():
    return {"held": len(held), "waiting": len(call_queue.queue_lock._pending_threads)}


script_callbacks.on_cfg_denoiser(hold)
script_callbacks.on_app_started(lambda _demo, app: app.add_api_route("/paused", queue))
