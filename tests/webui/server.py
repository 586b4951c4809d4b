"""The WebUI's process, on the CPU and on loopback."""

import os
import socket
import subprocess
import time

START_TIMEOUT_S = 300

FLAGS = [
    "--skip-prepare-environment",  # A test installs nothing into the WebUI's Python.
    "--no-download-sd-model",
    "--api",
    "--server-name=127.0.0.1",
    "--use-cpu=all",
    "--no-half",
    "--precision=full",
    "--opt-sdp-attention",
]
FORGE_FLAGS = ["--always-cpu", "--all-in-fp32", "--vae-in-fp32", "--clip-in-fp32", "--attention-pytorch"]
ENVIRONMENT = {
    "COMMANDLINE_ARGS": "",
    "CUDA_VISIBLE_DEVICES": "",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_OFFLINE": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # On few cores, PyTorch's idle threads would spin in the engine's way.
    "PYTHONPATH": "",  # The WebUI must find this package as an extension, and in no other way.
    "PYTHONUNBUFFERED": "1",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """A context manager: the WebUI answers at `url` from entry to exit."""

    def __init__(self, installation, data_dir, *flags, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.data_dir = data_dir
        self.log_path = data_dir / "webui.log"
        self._command = [installation.python, "launch.py", f"--data-dir={data_dir}", f"--port={self.port}"]
        self._command += [*FLAGS, *flags]
        if installation.host != "a1111":
            # With its data elsewhere, Forge would not serve the page its own scripts.
            self._command += [*FORGE_FLAGS, f"--gradio-allowed-path={installation.webui_dir}"]
        self.host = installation.host
        self._webui_dir = installation.webui_dir

    def __enter__(self):
        with self.log_path.open("wb") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._webui_dir, env=os.environ | ENVIRONMENT, stdout=log, stderr=log
            )
        try:
            self.wait_for_start(1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    @property
    def log(self):
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    @property
    def starts(self):
        """How often the WebUI has come up. The port opens earlier, before extensions add their routes."""
        return self.log.count("Startup time:")

    def wait_for_start(self, count):
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.starts < count or not self._is_listening():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The WebUI did not start:\n{self.log}")
            time.sleep(0.2)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
