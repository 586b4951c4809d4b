"""A real host's process, on the CPU and on loopback."""

import os
import socket
import subprocess
import time
from abc import ABC, abstractmethod

ADDRESS = "127.0.0.1"
ENVIRONMENT = {
    "COMMANDLINE_ARGS": "",
    "CUDA_VISIBLE_DEVICES": "",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_OFFLINE": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # On few cores, PyTorch's idle threads would spin in the engine's way.
    "PYTHONPATH": "",  # The host must find this package as an extension, and in no other way.
    "PYTHONUNBUFFERED": "1",
}


class HostProcess(ABC):
    """A context manager: the host answers at `url` from entry to exit."""

    name: str
    timeout_s: float

    def __init__(self, command, folder, log_path, port=None):
        """The command runs in `folder`, with `--port` added."""
        self.port = port or _free_port()
        self.url = f"http://{ADDRESS}:{self.port}"
        self._command, self._folder, self._log_path = [*command, f"--port={self.port}"], folder, log_path

    def __enter__(self):
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, env=os.environ | ENVIRONMENT, stdout=log, stderr=log
            )
        try:
            self.wait(self.has_started)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    @abstractmethod
    def has_started(self): ...

    @property
    def log(self):
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def wait(self, condition):
        """Returns the condition's first true result."""
        deadline = time.monotonic() + self.timeout_s
        while not (result := condition()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} has stopped or hangs:\n{self.log[-20_000:]}")
            time.sleep(0.1)
        return result


def _free_port():
    with socket.socket() as probe:
        probe.bind((ADDRESS, 0))
        return probe.getsockname()[1]
