"""Declares the commands' arguments, which each command's function takes by name."""

import argparse
import re

from ..._version import VERSION

_DEVICE_HELP = "cpu, cuda or cuda:N (default: cuda where torch has it)"
_MODEL_HELP = "a checkpoint, the folder of a diffusers pipeline or model, or OWNER/NAME[@REVISION] on the hub"
_PIPELINE_HELP = "a checkpoint, a diffusers pipeline's folder, or OWNER/NAME[@REVISION] on the hub"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sd-engines", description="Faster Stable Diffusion through engines."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_arguments) in _COMMANDS.items():
        # A shortened flag that works today could become ambiguous with the next new one.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        add_arguments(command)
    return parser


def _export(export: argparse.ArgumentParser) -> None:
    export.add_argument("model", metavar="MODEL", help=f"{_MODEL_HELP}; or a ControlNet, or a config alone")
    export.add_argument(
        "--preset", metavar="NAME", help='such as "Static 512" or hires-2x (default: Default)'
    )
    for flag, unit in (
        ("batch", "images"),
        ("height", "pixels"),
        ("width", "pixels"),
        ("tokens", "prompt tokens"),
        ("frames", "a video's frames"),
    ):
        export.add_argument(
            f"--{flag}", type=_range, metavar="N|MIN,OPT,MAX", help=f"{unit}, in place of the preset's"
        )
    export.add_argument(
        "--parts",
        type=_names,
        metavar="NAME,...",
        help="all, or some of denoiser, controlnet, text-encoder, vae-encoder and vae-decoder "
        "(default: the denoiser; for video, all)",
    )
    weights = export.add_mutually_exclusive_group()
    for flag, mode, summary in (
        ("inputs", "inputs", "keep weights as inputs; without this, the back end auto may go on to refit"),
        ("bake", "baked", "build this model's weights into the engine, which then serves no other"),
        ("refit", "refit", "copy weights into the engine as it loads; needs TensorRT and the GPU itself"),
    ):
        weights.add_argument(f"--{flag}", dest="weights", action="store_const", const=mode, help=summary)
    export.set_defaults(weights="auto")
    _add_lora_flag(export, "with --bake, merge a LoRA first")
    _add_runtime_flags(export)
    _add_step_cache_flag(export, "cut the engine for a step cache")
    _add_target_flags(export, "build with TensorRT for a compute capability, such as 89, with no GPU here")
    export.add_argument(
        "--build-log", metavar="FILE", help="write the TensorRT builder's verbose log, with its kernel list"
    )
    _add_store_flag(export)


def _generate(generate: argparse.ArgumentParser) -> None:
    _add_image_flags(generate)
    _add_pipeline_flags(generate)


def _ui(ui: argparse.ArgumentParser) -> None:
    ui.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    ui.add_argument("--port", type=_port, metavar="N", help="(default: the first free one from 7860)")
    _add_pipeline_flags(ui)


def _remove(remove: argparse.ArgumentParser) -> None:
    remove.add_argument("engine_id", metavar="ID")
    _add_store_flag(remove)


def _inspect(inspect: argparse.ArgumentParser) -> None:
    inspect.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_store_flag(inspect)


def _dump(dump: argparse.ArgumentParser) -> None:
    dump.add_argument("model", metavar="MODEL", help=_PIPELINE_HELP)
    dump.add_argument("--format", required=True, choices=("burn",), help="stable-diffusion-burn's .npy tree")
    dump.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")


def _bench(bench: argparse.ArgumentParser) -> None:
    source = bench.add_mutually_exclusive_group()
    source.add_argument("model", metavar="MODEL", nargs="?", help=_MODEL_HELP)
    source.add_argument(
        "--layout",
        help="with random weights, such as small, sd15 (the default), sdxl, sd3-medium or flux1-short",
    )
    bench.add_argument("--size", type=_size, metavar="WxH", help="pixels (default: 512x512)")
    bench.add_argument("--frames", type=_count, metavar="N", help="of a video (default: 49)")
    bench.add_argument(
        "--batch", type=_count, default=2, metavar="N", help="UNet batch; 2 (the default) is one image"
    )
    bench.add_argument(
        "--rounds", type=_count, metavar="N", help="timed rounds for each side (default: 3, or 6 on a GPU)"
    )
    bench.add_argument(
        "--steps",
        type=_count,
        metavar="N",
        help="steps in a round (default: 1, or an image's 20 on a GPU and with --picture)",
    )
    bench.add_argument(
        "--picture",
        action="store_true",
        help="time whole images from prompt to pixels, in place of the denoiser alone",
    )
    bench.add_argument(
        "--contenders",
        type=_names,
        metavar="NAME,...",
        help="of trt, trt-refit, trt-baked, ort, ort-baked and compile (the default), "
        "and trt-int8, trt-fp8, ort-int8 (each also with -baked), bf16, traced, openvino, openvino-default "
        "and, with --picture, sd-cpp",
    )
    bench.add_argument(
        "--compile-mode",
        choices=("default", "reduce-overhead", "max-autotune"),
        help="torch.compile's (default: reduce-overhead on a GPU)",
    )
    bench.add_argument("--loras", type=_count, metavar="N", help="also time a switch to N stacked LoRAs")
    bench.add_argument(
        "--switches",
        type=_count,
        default=50,
        metavar="N",
        help="with --loras, to look for drift (default: 50)",
    )
    bench.add_argument("--controlnet", action="store_true", help="also time a step with one ControlNet unit")
    bench.add_argument("--patches", action="store_true", help="also time IP-Adapter, FreeU, tiling and PAG")
    bench.add_argument(
        "--patch",
        dest="patch_names",
        action="append",
        default=[],
        metavar="NAME",
        help="also time only this patch: IP-Adapter, FreeU, tiling or PAG; may be repeated",
    )
    bench.add_argument("--tokens", type=_count, default=75, metavar="N", help="of the prompt (default: 75)")
    bench.add_argument(
        "--step-cache",
        action="append",
        default=[],
        metavar="NAME|FILE",
        help="also time 20 steps with balanced, fast, or a schedule's JSON; may be repeated",
    )
    bench.add_argument(
        "--profile", action="store_true", help="count operations, and time each operator on the CPU"
    )
    quality = bench.add_argument_group("images in every speed mode, in place of the timing of steps")
    quality.add_argument(
        "--quality", type=_count, metavar="N", help="generate N seeds with MODEL, or with the built-in model"
    )
    quality.add_argument(
        "--samplers",
        action=argparse.BooleanOptionalAction,
        help="also compare the caches with fewer steps under four samplers (default: for the built-in model)",
    )
    quality.add_argument("--prompt", metavar="TEXT", help="the prompt for MODEL, here and with --picture")
    quality.add_argument("--config", metavar="DIR", help="as for generate, here and with --picture")
    quality.add_argument("--out", metavar="PATH", help="a folder, or a new .png file (default: here)")
    _add_runtime_flags(bench)
    _add_target_flags(bench, "only count the kernels of our TensorRT plan and of a traced one, with no GPU")


def _doctor(doctor: argparse.ArgumentParser) -> None:
    doctor.add_argument("--device", help=_DEVICE_HELP)


def _add_image_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("--prompt", metavar="TEXT", help="what to generate; the built-in model can do without")
    prompt("--prompts", metavar="FILE", help="a prompt on each line; a second run draws only what is missing")
    add(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="spread --prompts over the GPUs of a Ray cluster (default: start Ray on this machine)",
    )
    add("--negative-prompt", default="", metavar="TEXT", help="what to steer away from")
    add("--size", type=_size, metavar="WxH", help="pixels (default: the model's)")
    add("--steps", type=_count, metavar="N", help="of denoising (default: the pipeline's)")
    add("--guidance", type=float, metavar="SCALE", help="the CFG scale (default: the pipeline's)")
    add("--seed", type=int, metavar="N", help="of the first image; the others count up (default: random)")
    add("--count", type=_count, default=1, metavar="N", help="images or videos (default: 1)")
    add("--image", metavar="FILE", help="an image to start from, or a video's first frame")
    add("--mask", metavar="FILE", help="inpaint: white marks the part of --image to repaint")
    add(
        "--strength",
        type=float,
        metavar="SHARE",
        help="how far to leave --image, up to 1 (default: 0.75, or with --mask the pipeline's)",
    )
    add("--frames", type=_count, metavar="N", help="of a video (default: 49)")
    add("--fps", type=_count, metavar="N", help="a video's frames per second (default: the model's)")
    add("--out", default=".", metavar="PATH", help="a folder, or a new .png or .mp4 file (default: here)")
    add("--compare", action="store_true", help="also run on PyTorch; print the speed-up and the difference")


def _add_pipeline_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help=f"{_PIPELINE_HELP} (default: a small built-in model that draws shapes)",
    )
    parser.add_argument(
        "--config",
        metavar="DIR",
        help="for a checkpoint, a pipeline's folder with its configs and tokenizers (default: from the hub)",
    )
    _add_lora_flag(parser, "apply a LoRA")
    _add_runtime_flags(parser)
    _add_step_cache_flag(parser, "reuse the denoiser's inner blocks on some steps")
    parser.add_argument("--device", help=_DEVICE_HELP)
    _add_store_flag(parser)


def _add_lora_flag(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument(
        "--lora",
        dest="loras",
        action="append",
        metavar="FILE[:STRENGTH]",
        help=f"{summary} (default strength: 1); may be repeated",
    )


def _add_runtime_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", help="auto, trt (TensorRT) or ort (ONNX Runtime)")
    parser.add_argument(
        "--precision", default="auto", help="auto (fp16 on a GPU, else fp32), fp32, fp16, bf16, int8 or fp8"
    )


def _add_target_flags(parser: argparse.ArgumentParser, gpu_arch_help: str) -> None:
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--device", help=_DEVICE_HELP)
    target.add_argument("--gpu-arch", type=_gpu_arch, metavar="N", help=gpu_arch_help)


def _add_step_cache_flag(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--step-cache",
        default="off",
        metavar="NAME|FILE",
        help=f"{purpose}: balanced, fast, or a schedule's JSON (default: off)",
    )


def _add_store_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", metavar="DIR", help="the engines' folder (default: in your cache folder)")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count; give a whole number from 1 up")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; give a number from 1 to 65535")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _gpu_arch(text: str) -> int:
    if not (match := re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability; give it as 89, 8.9 or sm_89")
    return int("".join(match.groups()))


def _range(text: str) -> list[int]:
    numbers = [number.strip() for number in text.split(",")]
    if len(numbers) not in (1, 3) or not all(map(str.isdecimal, numbers)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a range; give one number, or three as in 256,512,1024"
        )
    return list(map(int, numbers)) * (3 // len(numbers))


def _size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and (height or width).isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; give width and height as in 512x768")
    return int(width), int(height or width)


_COMMANDS = {
    "export": ("Build an engine for a model's architecture, and check it against PyTorch.", _export),
    "generate": ("Generate images or a video on engines.", _generate),
    "ui": ("Serve the Engines tab and a panel that generates, without a WebUI.", _ui),
    "list": ("List the engines in a store.", _add_store_flag),
    "remove": ("Delete an engine.", _remove),
    "inspect": ("Describe a model, and name the engines that serve it.", _inspect),
    "dump": ("Write an SD 1.x checkpoint's weights in another program's format.", _dump),
    "bench": ("Benchmark engines and torch.compile against eager PyTorch.", _bench),
    "doctor": ("Try the driver, torch and each runtime, and say how to fix what is broken.", _doctor),
}
