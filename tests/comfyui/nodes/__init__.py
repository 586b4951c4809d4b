"""Custom nodes and routes for the tests. They run in ComfyUI's Python, and write the small models."""

import gc
import threading
from types import SimpleNamespace

import torch
from aiohttp import web
from server import PromptServer

from . import small_models

small_models.shrink()
counts = {"engine_runs": 0}
export_gate = {"is_closed": False, "reached": threading.Event()}


def count_engine_runs():
    """Counts what ONNX Runtime has finished outside self-checks."""
    from sd_engines._runtime.binding import Binding
    from sd_engines.ort_backend._runner import OrtRunner

    run, checked = OrtRunner.run, Binding.checked

    def counted(self, inputs):
        result = run(self, inputs)
        counts["engine_runs"] += 1
        return result

    def uncounted(self, engine, shape, progress):
        before = counts["engine_runs"]
        while export_gate["is_closed"]:
            export_gate["reached"].set()
            progress.report(0.5, "Waiting for the test")
            threading.Event().wait(0.05)
        try:
            return checked(self, engine, shape, progress)
        finally:
            counts["engine_runs"] = before

    if not hasattr(OrtRunner, "is_counted"):
        OrtRunner.run, Binding.checked, OrtRunner.is_counted = counted, uncounted, True


@PromptServer.instance.routes.post("/tests/state")
async def state(request):
    body = await request.json()
    count_engine_runs()
    export_gate["is_closed"] = body.get("hold_exports", export_gate["is_closed"])
    for name in body.get("write", ()):
        small_models.write(name)
    answer = counts | {"is_exporting": export_gate["reached"].is_set(), "texts": texts}
    if not export_gate["is_closed"]:
        export_gate["reached"].clear()
    if body.get("census"):
        gc.collect()
        kinds = [type(each).__name__ for each in gc.get_objects()]
        answer |= {name: kinds.count(name) for name in ("OrtRunner", "UNetModel", "Parameter")}
    return web.json_response(answer)


texts = []
send_text = PromptServer.instance.send_progress_text
PromptServer.instance.send_progress_text = lambda text, node, sid=None: (
    texts.append([node, text]),
    send_text(text, node, sid),
)


def node(returns, **inputs):
    """Makes a node of a function."""

    def register(function):
        members = {"RETURN_TYPES": (returns,), "FUNCTION": "run", "CATEGORY": "tests"}
        members["INPUT_TYPES"] = lambda: {"required": {name: (kind, {}) for name, kind in inputs.items()}}
        members["run"] = lambda _self, **given: (function(**given),)
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return register


NODE_CLASS_MAPPINGS = {}


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@node("CONDITIONING", seed="INT", tokens="INT", width="INT", pooled="INT")
def RandomPrompt(seed, tokens, width, pooled):
    return [
        [noise(seed, 1, tokens, width), {"pooled_output": noise(seed + 1, 1, pooled) if pooled else None}]
    ]


@node("LATENT", shape="STRING", seed="INT")
def RandomLatent(shape, seed):
    return {"samples": noise(seed, *map(int, shape.split()))}


@node("IMAGE", samples="LATENT")
def LinearDecode(samples):
    """Stands in for a VAE. A standard deviation of the latent is about 50 of 255."""
    x = samples["samples"].float().movedim(1, -1)
    x = x.flatten(0, -4) @ noise(0, x.shape[-1], 3)
    return (0.5 + 0.2 * x / x.std()).clamp(0, 1)


@node("IMAGE", side="INT")
def RandomImage(side):
    return noise(side, 1, side, side, 3).sigmoid()


@node("MASK", side="INT")
def HalfMask(side):
    return (torch.arange(side) < side // 2).float().expand(1, side, side)


@node("EMBEDS", seed="INT")
def RandomImageEmbeds(seed):
    return noise(seed, 1, small_models.IMAGE_WIDTH)


@node("MODEL", model="MODEL", trick="STRING")
def Trick(model, trick):
    """Does to a model what other custom nodes, or a lack of VRAM, would."""
    model = model.clone()
    denoiser = model.model.diffusion_model
    name, linear = [x for x in denoiser.named_modules() if type(x[1]).__name__ == "Linear"][8]
    if trick == "attention patch":
        model.set_model_attn2_output_patch(lambda x, _options: x * 2)
    elif trick == "forward":
        model.add_object_patch(
            f"diffusion_model.{name}.forward", lambda x: type(linear).forward(linear, x) * 3
        )
    elif trick == "weight wrapper":
        linear.weight_function = []
        model.add_weight_wrapper(f"diffusion_model.{name}.weight", lambda weight: weight * 3)
    elif trick == "wrapper":
        model.add_wrapper("diffusion_model", lambda call, x, *a, **k: call(x.flip(-1), *a, **k).flip(-1))
    elif trick == "theta":
        model.add_object_patch("diffusion_model.pe_embedder.theta", 3)
    elif trick == "little memory":

        def load_in_part(executor, patcher, *args, **kwargs):
            result = executor(patcher, *args, **kwargs)
            patcher.partially_unload(patcher.offload_device, patcher.model_size())
            return result

        model.add_wrapper("prepare_sampling", load_in_part)
    else:
        raise ValueError(trick)
    return model


@node("LATENT", samples="LATENT", number="INT")
def Afresh(samples, number):
    return samples


@node("CONDITIONING", conditioning="CONDITIONING")
def WithImageTokens(conditioning):
    output = SimpleNamespace(penultimate_hidden_states=noise(5, 1, 257, 1280))
    return [[tokens, {**rest, "clip_vision_output": output}] for tokens, rest in conditioning]


@node("LATENT", samples="LATENT")
def KeepFirstFrame(samples):
    mask = torch.ones_like(samples["samples"][:, :1])
    mask[:, :, 0] = 0
    return {**samples, "noise_mask": mask}


@node("CONTROL_NET")
def SmallUnion():
    return small_models.union()
