"""ComfyUI's process, on the CPU and on loopback, with this checkout among its custom nodes."""

import io
import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import requests
from PIL import Image

from tests.webui.server import ENVIRONMENT, free_port

CHECKOUT = Path(__file__).parents[2]
TIMEOUT_S = 600


class Result(NamedTuple):
    pixels: np.ndarray
    engine_runs: int
    """How often ONNX Runtime ran, apart from self-checks."""
    engines: list[str]
    fallbacks: list[str]
    text: str
    """What the node shows in the end."""

    def distance(self, other):
        """The largest difference in any pixel, of 255."""
        return np.abs(self.pixels - other.pixels).max()


class ComfyUI:
    """A context manager: ComfyUI answers at `url` from entry to exit, and keeps all its data in `base`."""

    def __init__(self, folder, python, base, other_nodes=()):
        port = free_port()
        self.url, self.base, self._folder = f"http://127.0.0.1:{port}", base, folder
        self._command = [python, "main.py", "--cpu", "--listen=127.0.0.1", f"--port={port}"]
        self._command += [f"--base-directory={base}", "--database-url=sqlite:///:memory:"]
        self._command += ["--disable-api-nodes", "--use-pytorch-cross-attention"]
        self.store = base / "webui/models/Engines"
        (paths := base / "paths.yaml").write_text("webui: {base_path: webui, engines: models/Engines}")
        self._command.append(f"--extra-model-paths-config={paths}")
        for name in ("custom_nodes", "input"):
            (base / name).mkdir()
        packs = {"sd-engines": CHECKOUT, "test-nodes": Path(__file__).with_name("nodes")}
        for name, target in (packs | {each.name: each for each in other_nodes}).items():
            (base / "custom_nodes" / name).symlink_to(target, target_is_directory=True)

    def __enter__(self):
        with (self.base / "log").open("wb") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, env=os.environ | ENVIRONMENT, stdout=log, stderr=log
            )
        try:
            self.wait(lambda: "To see the GUI go to" in self.log)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    @property
    def log(self):
        return (self.base / "log").read_text(encoding="utf-8", errors="replace")

    def wait(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"ComfyUI has stopped or hangs:\n{self.log[-5000:]}")
            time.sleep(0.1)
        return result

    def get(self, path, **query):
        answer = requests.get(self.url + path, params=query, timeout=TIMEOUT_S)
        answer.raise_for_status()
        return answer

    def post(self, path, **body):
        answer = requests.post(self.url + path, json=body, timeout=TIMEOUT_S)
        assert answer.ok, answer.text
        return answer.json() if answer.content else None

    def state(self, **orders):
        return self.post("/tests/state", **orders)

    def stored(self):
        return {folder.parent.name for folder in self.store.glob("*/manifest.json")}

    def queue(self, workflow):
        self.state(write=workflow.files)
        return self.post("/prompt", prompt=workflow.nodes)["prompt_id"]

    def outcome(self, prompt_id):
        return self.wait(lambda: self.get(f"/history/{prompt_id}").json().get(prompt_id))

    def draw(self, workflow):
        before = self.state()
        return self.result(self.outcome(self.queue(workflow)), before)

    def result(self, outcome, before):
        assert outcome["status"]["status_str"] == "success", outcome["status"]["messages"][-1]
        files = [file for output in outcome["outputs"].values() for file in output.get("images", ())]
        pixels = np.stack([Image.open(io.BytesIO(self.get("/view", **file).content)) for file in files])
        after, status = self.state(), self.get("/sd-engines/v1/status").json()
        texts = ["", *(text for _, text in after["texts"][len(before["texts"]) :])]
        return Result(
            pixels.astype(int), after["engine_runs"] - before["engine_runs"], **status, text=texts[-1]
        )
