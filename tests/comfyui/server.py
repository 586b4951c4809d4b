"""ComfyUI's process, on the CPU and on loopback, with this checkout among its custom nodes."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import requests
from PIL import Image

from tests.support.host_process import ADDRESS, HostProcess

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


class ComfyUI(HostProcess):
    """It keeps all its data in `base`."""

    name, timeout_s = "ComfyUI", TIMEOUT_S

    def __init__(self, folder, python, base, other_nodes=()):
        self.base, self.store = base, base / "webui/models/Engines"
        (paths := base / "paths.yaml").write_text("webui: {base_path: webui, engines: models/Engines}")
        command = [python, "main.py", "--cpu", f"--listen={ADDRESS}", f"--extra-model-paths-config={paths}"]
        command += [f"--base-directory={base}", "--database-url=sqlite:///:memory:"]
        command += ["--disable-api-nodes", "--use-pytorch-cross-attention"]
        super().__init__(command, folder, base / "log")
        for name in ("custom_nodes", "input"):
            (base / name).mkdir()
        packs = {"sd-engines": CHECKOUT, "test-nodes": Path(__file__).with_name("nodes")}
        for name, target in (packs | {each.name: each for each in other_nodes}).items():
            (base / "custom_nodes" / name).symlink_to(target, target_is_directory=True)

    def has_started(self):
        return "To see the GUI go to" in self.log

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
