"""Implements `sd-engines generate --prompts`."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._models.lora.files import open_lora, parse_lora
from ..generate.list_folder import ListFolder
from ..generate.list_settings import settings_of
from ..generate.list_worker import draw_here
from ..generate.prompt_list import read_prompt_list
from ..generate.ray_cluster import check_ray
from ..generate.ray_workers import draw_on_ray
from ..generate.request import GenerationRequest
from ..generate.source import PipelineSource, warn_of_unknown_prompts
from ..terminal import print_json


def generate_list(
    file: str,
    ray: str | None,
    flags: Mapping[str, Any],
    request: GenerationRequest,
    count: int,
    out: str,
    as_json: bool,
) -> int:
    """`flags` are the arguments of `PipelineOptions.parse`, which only the machine that draws can check."""
    address = None if ray is None else check_ray(ray)
    items = read_prompt_list(file, count)
    source = PipelineSource.find(flags["model"], flags["config"])
    replace(request, prompt=items[0].prompt).check(source)
    loras = [open_lora(*parse_lora(text)) for text in flags["loras"] or ()]
    settings = settings_of(source, loras, request, flags["precision"], flags["step_cache"])
    folder = ListFolder(out, source.type.suffix, settings)
    warn_of_unknown_prompts(source, (item.prompt for item in items))

    earlier = folder.resume(items)
    if earlier and not as_json:
        print(f"{folder.path} already has {len(earlier)} of {len(items)}.", flush=True)
    results = {}
    told: set[str] = set()
    if records := {item: folder.record(item) for item in items if item not in earlier}:
        pictures = (
            draw_on_ray(address, flags, request, records) if address else draw_here(flags, request, records)
        )
        # Ray prints its cluster's events, which must not get into the JSON.
        with contextlib.closing(pictures), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            for drawn in pictures:
                path = folder.save(drawn.item, drawn.data)
                results[drawn.item] = {"path": str(path.absolute()), "line": drawn.item.line, **drawn.json}
                if not as_json:
                    print_saved(path, drawn.json["seed"], drawn.summaries, told)

    if as_json:
        skipped = [{"path": str(path.absolute()), "line": item.line} for item, path in earlier.items()]
        print_json({"results": [results[item] for item in records], "skipped": skipped, "comparison": None})
    return 0


def print_saved(path: Path, seed: int, summaries: Sequence[str], told: set[str]) -> None:
    """Adds the summaries that are not yet `told`, so that a long job shows a fallback at its start."""
    print(f"Saved {path} (seed {seed})", *(x for x in summaries if x not in told), sep="\n", flush=True)
    told.update(summaries)
