"""The commands that look at a store or a model: list, remove and inspect."""

import json

from ._listing import COLUMNS, to_json, to_row, verdict
from ._reading import read_model
from ._staleness import entries_here
from ._store import Store
from ._terminal import print_json, print_table


def list_command(store: str | None, as_json: bool) -> int:
    engines = Store(store)
    entries = entries_here(engines)
    if as_json:
        print_json(list(map(to_json, entries)))
    elif not entries:
        print(f"There are no engines in {engines.root}. Make one with `sd-engines export MODEL`.")
    else:
        print_table([COLUMNS, *map(to_row, entries)])
        for entry in entries:
            if entry.status != "ready":
                print(f"{entry.id}: {verdict(entry)}")
    return 0


def remove_command(engine_id: str, store: str | None, as_json: bool) -> int:
    Store(store).remove(engine_id)
    print(json.dumps({"removed": engine_id}) if as_json else f"Removed engine {engine_id}.")
    return 0


def inspect_command(model: str, store: str | None, as_json: bool) -> int:
    unet = read_model(model)
    architecture = unet.architecture
    engines = [
        engine.id
        for engine in Store(store).engines()
        if engine.recipe.architecture == architecture.key and unet.may_run(engine.recipe)
    ]
    facts = {
        "family": architecture.family,
        "architecture": architecture.key,
        "parameters": architecture.parameter_count,
        "tensors": len(architecture.weight_shapes),
        "in_channels": getattr(architecture, "in_channels", None),
        "out_channels": getattr(architecture, "out_channels", None),
        "context_width": getattr(architecture, "context_width", None),
        "y_width": getattr(architecture, "label_width", None),
        "engines": engines,
    }
    if as_json:
        print_json(facts)
    else:
        facts |= {"parameters": f"{architecture.parameter_count:,}", "engines": ", ".join(engines)}
        print_table([(name.replace("_", " "), str(value or "none")) for name, value in facts.items()])
    return 0
