"""The WebUI's process, on the CPU and on loopback."""

import socket

from tests.support.host_process import ADDRESS, HostProcess

START_TIMEOUT_S = 300

FLAGS = [
    "--skip-prepare-environment",  # A test installs nothing into the WebUI's Python.
    "--no-download-sd-model",
    "--api",
    f"--server-name={ADDRESS}",
    "--use-cpu=all",
    "--no-half",
    "--precision=full",
    "--opt-sdp-attention",
]
FORGE_FLAGS = ["--always-cpu", "--all-in-fp32", "--vae-in-fp32", "--clip-in-fp32", "--attention-pytorch"]


class Server(HostProcess):
    name, timeout_s = "The WebUI", START_TIMEOUT_S

    def __init__(self, installation, data_dir, *flags, port=None):
        self.host, self.data_dir = installation.host, data_dir
        command = [installation.python, "launch.py", f"--data-dir={data_dir}", *FLAGS, *flags]
        if installation.host != "a1111":
            # With its data elsewhere, Forge would not serve the page its own scripts.
            command += [*FORGE_FLAGS, f"--gradio-allowed-path={installation.webui_dir}"]
        super().__init__(command, installation.webui_dir, data_dir / "webui.log", port)

    @property
    def starts(self):
        """How often the WebUI has come up. The port opens earlier, before extensions add their routes."""
        return self.log.count("Startup time:")

    def has_started(self, count=1):
        with socket.socket() as probe:
            return self.starts >= count and probe.connect_ex((ADDRESS, self.port)) == 0

    def wait_for_start(self, count):
        self.wait(lambda: self.has_started(count))
