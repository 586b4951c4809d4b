"""Builds workflows for ComfyUI's API from a family and a chain of steps, and compares their pictures."""

import itertools

TOLERANCE = 2
"""Of 255."""
VISIBLE = 10
STEPS = 3
_seeds = itertools.count()

# For each transformer: its latent's shape, and its prompt's tokens, width and pooled width.
TRANSFORMERS = {
    "sd3": ("1 16 32 32", 154, 48, 32),
    "flux": ("1 16 32 32", 256, 48, 32),
    "flux2": ("1 128 16 16", 40, 48, 0),
    "z_image": ("1 16 32 32", 45, 48, 0),
    "anima": ("1 16 1 32 32", 512, 1024, 0),
    "wan": ("1 16 3 32 32", 512, 4096, 0),
    "wan_i2v": ("1 16 3 32 32", 512, 4096, 0),
    "wan22": ("1 48 3 32 32", 512, 4096, 0),
}


class Workflow:
    """Each step is a function that changes the workflow, mostly by adding a node after `model`."""

    def __init__(self, family, *steps, **sampler):
        self.family, self.nodes, self.files = family, {}, []
        name = family.partition("-")[0]
        if name in TRANSFORMERS:
            shape, tokens, width, pooled = TRANSFORMERS[name]
            self.model = self.add(
                "UNETLoader", unet_name=self.file("diffusion_models"), weight_dtype="default"
            )
            self.positive, self.negative = (
                self.add("RandomPrompt", seed=seed, tokens=tokens, width=width, pooled=pooled)
                for seed in (1, 3)
            )
            self.latent = self.add("RandomLatent", shape=shape, seed=0)
        else:
            self.model = self.add("CheckpointLoaderSimple", ckpt_name=self.file("checkpoints"))
            self.clip, vae = ([self.model[0], index] for index in (1, 2))
            self.positive, self.negative = (
                self.add("CLIPTextEncode", clip=self.clip, text=text) for text in ("a cat", "blurry")
            )
            self.latent = self.add("EmptyLatentImage", width=256, height=256, batch_size=1)
        for step in steps:
            step(self)
        settings = {"seed": 1, "steps": STEPS, "cfg": 2, "sampler_name": "euler", "scheduler": "normal"}
        links = {"model": self.model, "positive": self.positive, "negative": self.negative}
        # ComfyUI would not run a sampler again whose inputs it has seen.
        latent = self.add("Afresh", samples=self.latent, number=next(_seeds))
        samples = self.add("KSampler", **links, latent_image=latent, denoise=1, **settings | sampler)
        if name in TRANSFORMERS:
            self.add("PreviewImage", images=self.add("LinearDecode", samples=samples))
        else:
            self.add("PreviewImage", images=self.add("VAEDecode", samples=samples, vae=vae))

    def add(self, kind, **inputs):
        self.nodes[number := str(len(self.nodes) + 1)] = {"class_type": kind, "inputs": inputs}
        return [number, 0]

    def file(self, folder, name=None):
        self.files.append(f"{folder}/{name or self.family}")
        return f"{name or self.family}.safetensors"


def patch(kind, **inputs):
    def step(flow):
        flow.model = flow.add(kind, model=flow.model, **inputs)

    return step


def engines(**inputs):
    defaults = {"use": "always", "preset": "Default", "step_cache": "off", "precision": "auto"}
    step = patch("SDEngines", **defaults | inputs)
    step.is_the_node = True
    return step


def trick(name):
    return patch("Trick", trick=name)


def lora(strength=1.0):
    def step(flow):
        file = flow.file("loras", flow.family.partition("-")[0])
        patch("LoraLoaderModelOnly", lora_name=file, strength_model=strength)(flow)

    return step


def controlnet(strength=0.8, end=1.0, name=None, union_type=None):
    def step(flow):
        if union_type:
            model = flow.add("SetUnionControlNetType", control_net=flow.add("SmallUnion"), type=union_type)
        else:
            model = flow.add("ControlNetLoader", control_net_name=flow.file("controlnet", name))
        inputs = {"positive": flow.positive, "negative": flow.negative, "control_net": model}
        inputs |= {"image": flow.add("RandomImage", side=64), "start_percent": 0, "end_percent": end}
        flow.positive = flow.add("ControlNetApplyAdvanced", strength=strength, **inputs)
        flow.negative = [flow.positive[0], 1]

    return step


def latent(shape):
    def step(flow):
        flow.latent = flow.add("RandomLatent", shape=shape, seed=0)

    return step


def same_picture(comfyui, family, *steps, **sampler):
    """Draws with and without the node, and returns the first result. The last other step must show."""
    others = [step for step in steps if not hasattr(step, "is_the_node")]
    # This comes first, because ComfyUI_IPAdapter_plus adds a second unit to the first one's model too.
    without = comfyui.draw(Workflow(family, *others[:-1], **sampler)) if others else None
    result = comfyui.draw(Workflow(family, *steps, **sampler))
    expected = comfyui.draw(Workflow(family, *others, **sampler))
    assert expected.engine_runs == 0
    assert expected.pixels.std() > VISIBLE
    assert result.distance(expected) <= TOLERANCE
    assert (
        not without or without.pixels.shape != expected.pixels.shape or without.distance(expected) > VISIBLE
    )
    print(f"distance {result.distance(expected)}, {result.engine_runs} runs: {result.text}")
    return result


def on_engines(comfyui, family, *steps, runs=STEPS, **sampler):
    result = same_picture(comfyui, family, *steps, **sampler)
    assert (result.fallbacks, result.engine_runs) == ([], runs)
    assert result.engines
    assert set(result.engines) <= comfyui.stored()
    return result


def on_pytorch(comfyui, family, *steps, because, **sampler):
    result = same_picture(comfyui, family, *steps, **sampler)
    assert (result.engines, result.engine_runs) == ([], 0)
    (reason,) = result.fallbacks
    assert because in reason
    assert reason in result.text
