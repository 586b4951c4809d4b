"""Shows what ran on the node, and keeps it for the route. An export uses ComfyUI's progress bar."""

import comfy.model_management
import comfy.utils
from server import PromptServer

from ..._base.progress import Progress
from .._server.report import Console, Report, status_json


class Status:
    """The reports of the latest queued prompt that has sampled through the node."""

    def __init__(self) -> None:
        self.console = Console()
        self.json = status_json(None)
        self._prompt_id: object = None
        self._reports: dict[str, Report] = {}

    def report_of(self, node_id: str) -> Report:
        if self._prompt_id != (prompt_id := getattr(PromptServer.instance, "last_prompt_id", None)):
            self._prompt_id, self._reports = prompt_id, {}
        return self._reports.setdefault(node_id, Report())

    def publish(self, node_id: str) -> None:
        parts = [status_json(each) for each in self._reports.values()]
        self.json = {key: list(dict.fromkeys(x for part in parts for x in part[key])) for key in self.json}
        report = self._reports[node_id]
        speeds = (
            f"{engine.name}: {engine.check.speedup:.2f}x PyTorch's speed in its self-check."
            for engine in report.engines.values()
            if engine.check
        )
        outcome = report.summary() if report.engines or report.reasons else "has not run"
        _show(node_id, "\n".join([f"The model {outcome}.", *speeds]))


class ExportProgress(Progress):
    """Follows every export and self-check within `enclosing`. ComfyUI's interrupt stops them."""

    def __init__(self, node_id: str) -> None:
        super().__init__()
        self._node_id, self._bar = node_id, comfy.utils.ProgressBar(100)

    def follow(self, fraction: float, stage: str) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        self._bar.update_absolute(round(100 * fraction))
        if stage != self.stage:
            self.stage = stage
            STATUS.console.tell_export("this model", stage)
            _show(self._node_id, f"Exporting an engine: {stage}")


def _show(node_id: str, text: str) -> None:
    PromptServer.instance.send_progress_text(text, node_id, PromptServer.instance.client_id)


STATUS = Status()
