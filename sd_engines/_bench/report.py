"""The benchmark's result as JSON and as a table."""

import operator
from statistics import median
from typing import Any

from .._listing import size_text
from .measure import Result


def bench_json(subject: str, result: Result) -> dict[str, Any]:
    recipe = result.engine.recipe
    eager = median(result.eager_seconds)
    # Round by round, because a shared machine's own speed drifts.
    speedups = list(map(operator.truediv, result.eager_seconds, result.engine_seconds))
    return {
        "model": subject,
        "family": result.engine.family,
        "machine": result.machine,
        "precision": recipe.precision.value,
        "size": result.shape.size,
        "unet_batch": result.shape.unet_batch,
        "contenders": [
            {"name": "eager", "seconds": result.eager_seconds, "speedup": 1.0},
            {"name": recipe.backend, "seconds": result.engine_seconds, "speedup": median(speedups)},
        ],
        "error": result.error,
        "export_seconds": result.export_seconds,
        "export_in_eager_steps": result.export_seconds / eager,
        "store_bytes": result.store_bytes,
        "routing_seconds": median(result.routing_seconds),
        "watching_seconds": median(result.watching_seconds),
        "weight_bytes": result.weight_bytes,
        "memory_in_weights": 1 + result.loaded_bytes / result.weight_bytes,
        "memory_in_weights_at_peak": result.peak_bytes and 1 + result.peak_bytes / result.weight_bytes,
        "memory_in_weights_after_unload": 1 + result.unloaded_bytes / result.weight_bytes,
    }


def bench_rows(subject: str, result: Result) -> list[tuple[str, str]]:
    data = bench_json(subject, result)
    eager, engine = data["contenders"]
    return [
        ("Model", f"{subject}, {data['size']}, UNet batch {data['unet_batch']}, {data['precision']}"),
        ("Machine", data["machine"]),
        ("Eager PyTorch", _times(eager["seconds"])),
        (f"Engine ({engine['name']})", _times(engine["seconds"])),
        ("Speed-up", f"{engine['speedup']:.2f}x"),
        ("Error", f"{data['error']:.1e} of the largest value"),
        (
            "Export and check",
            f"{data['export_seconds']:.1f} s, or {data['export_in_eager_steps']:.1f} eager steps",
        ),
        ("Stored", size_text(data["store_bytes"])),
        ("Routing", f"{data['routing_seconds'] * 1000:.2f} ms a call"),
        ("Watch for patches", f"{data['watching_seconds'] * 1000:.2f} ms a call, in a WebUI only"),
        ("Memory", _memory(data)),
    ]


def _memory(data: dict[str, Any]) -> str:
    parts = [f"{data['memory_in_weights']:.2f}x the weights' {size_text(data['weight_bytes'])}"]
    if peak := data["memory_in_weights_at_peak"]:
        parts.append(f"{peak:.2f}x at the peak")
    return "; ".join([*parts, f"{data['memory_in_weights_after_unload']:.2f}x after unloading"])


def _times(seconds: list[float]) -> str:
    return (
        f"{median(seconds):.3f} s a step (median of {len(seconds)}; {min(seconds):.3f} to {max(seconds):.3f})"
    )
