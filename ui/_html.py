"""The tab's text blocks. Everything that a user or a file can name passes through `escape`."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Literal

from .._engine import Engine, Unreadable
from .._listing import COLUMNS, to_row, verdict
from .._profiles import Profile
from .._service import ExportJob

Tone = Literal["plain", "good", "bad"]

STYLE = """<style>
.sd-engines-note { padding: .6em .9em; border-radius: 6px; border-left: 4px solid var(--neutral-400);
  background: var(--background-fill-secondary); overflow-wrap: anywhere; }
.sd-engines-note.good { border-left-color: #16a34a; }
.sd-engines-note.bad { border-left-color: #dc2626; }
.sd-engines-note progress { display: block; width: 100%; margin-top: .4em; }
.sd-engines-note + .sd-engines-note { margin-top: .5em; }
.sd-engines-legend { margin-top: .5em; font-size: .9em; opacity: .7; }
.sd-engines-table { overflow-x: auto; }
.sd-engines-table table { width: 100%; border-collapse: collapse; }
.sd-engines-table th, .sd-engines-table td { padding: .4em .7em; text-align: left; }
.sd-engines-table tr { border-bottom: 1px solid var(--border-color-primary); }
</style>"""

_LEGEND = (
    '<p class="sd-engines-legend">Both figures compare one step with PyTorch on this machine. '
    "The error is the largest difference, as a share of the largest value.</p>"
)


def note(text: str, tone: Tone = "plain") -> str:
    role = "alert" if tone == "bad" else "status"
    return f'<div class="sd-engines-note {tone}" role="{role}">{escape(text)}</div>'


def serves(profile: Profile) -> str:
    optimum = f"{profile.width_px.opt}x{profile.height_px.opt}"
    return f"<p>Serves {escape(str(profile))}. Its speed is measured at {optimum}.</p>"


def progress(job: ExportJob) -> str:
    stage = "Cancelling after this step" if job.progress.cancelled else job.progress.stage
    text = f"{job.request.preset.name}: {stage}... {job.elapsed_seconds:.0f} s"
    bar = f'<progress value="{job.progress.fraction:.2f}"></progress>'
    return f'<div class="sd-engines-note">{escape(text)}{bar}</div>'


def table(entries: Sequence[Engine | Unreadable]) -> str:
    if not entries:
        return note('No engines yet. Pick a preset and click "Export Engine".')
    rows = "".join(_row("td", to_row(entry)) for entry in entries)
    troubles = (entry for entry in entries if entry.status != "ready")
    notes = "".join(f"<p><b>{escape(entry.id)}</b>: {escape(verdict(entry))}</p>" for entry in troubles)
    return f'<div class="sd-engines-table"><table>{_row("th", COLUMNS)}{rows}</table></div>{_LEGEND}{notes}'


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
