"""`generate --lora` and `export --lora` take the same files, and `generate` merges them as diffusers does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from sd_engines import EngineError
from sd_engines._apps.generate.loras import merge_loras
from sd_engines._models.loading import read_model
from sd_engines._models.lora import with_loras
from sd_engines._models.lora.files import open_lora
from sd_engines._models.registry import PIPELINE_TYPES
from tests.apps.generate.reference import QUICK, assert_on_engines, by_diffusers
from tests.hosts.diffusers import small
from tests.models import test_loras as files

STRENGTH = 0.7
ATTENTION = ["to_q", "to_v", "to_out.0"]
CLIP = ["q_proj", "out_proj", "fc1"]


def family_of(pipe):
    return next(each for each in PIPELINE_TYPES if type(pipe).__name__ in each.pipelines)


def weights_of(pipe):
    modules = {name: x for name, x in pipe.components.items() if isinstance(x, torch.nn.Module)}
    return {f"{name}.{key}": x.clone() for name in modules for key, x in modules[name].state_dict().items()}


def generated_with(build, path):
    pipe = build()
    merge_loras(pipe, family_of(pipe), [open_lora(path, STRENGTH)])
    return pipe


def denoiser_of(pipe, folder):
    getattr(pipe, family_of(pipe).denoiser).save_pretrained(folder)
    return read_model(folder)


def assert_export_merges_the_same(build, path, tmp_path):
    base = denoiser_of(build(), tmp_path / "base")
    exported = dict(with_loras(base, [(path, STRENGTH)]).weights)
    generated = dict(denoiser_of(generated_with(build, path), tmp_path / "merged").weights)
    torch.testing.assert_close(exported, generated, rtol=0, atol=0)  # or a baked engine would not serve
    assert any(not torch.allclose(x, base.weights[name], atol=1e-3) for name, x in exported.items())


def by_peft(build, targets, with_metadata=False, **options):
    """Returns the tensors and the metadata that a training script of diffusers would save."""
    pipe, tensors, settings = build(), {}, {}
    for name, layers in targets.items():
        config = {"r": 4, "lora_alpha": 4, "target_modules": layers, "init_lora_weights": False}
        config |= {"rank_pattern": {}} | options
        (module := getattr(pipe, name)).add_adapter(LoraConfig(**config))
        own = get_peft_model_state_dict(module)
        own = convert_state_dict_to_diffusers(own) if name.startswith("text") else own
        tensors |= {f"{name}.{key}": x + 0.05 * torch.randn_like(x) for key, x in own.items()}
        settings |= {f"{name}.{key}": value for key, value in config.items()}
    return tensors, {"lora_adapter_metadata": json.dumps(settings)} if with_metadata else {}


def by_kohya(build, prefixes, dora=False, both_names=False):
    pipe, tensors = build(), {}
    for component, prefix in prefixes.items():
        for name, layer in getattr(pipe, component).named_modules():
            if name.endswith((*ATTENTION, *CLIP)):
                rank = 2 if "to_v" in name else 4
                own = {
                    "lora_up.weight": 0.3 * torch.randn(layer.out_features, rank),
                    "lora_down.weight": 0.3 * torch.randn(rank, layer.in_features),
                    "alpha": torch.tensor(2.0),
                } | ({"dora_scale": torch.rand(layer.out_features, 1)} if dora else {})
                names = [name]
                if build is small.sdxl and component == "unet":
                    names = [files.our_name(pipe.unet, name).removesuffix(".weight"), *names * both_names]
                for each in names:
                    tensors |= {
                        f"{prefix}_{each.replace('.', '_')}.{key}": x.clone() for key, x in own.items()
                    }
    return tensors, {}


def for_comfyui():
    tensors, _ = by_peft(small.ltx, {"transformer": ATTENTION})
    return {key.replace("transformer.", "diffusion_model.", 1): x for key, x in tensors.items()}, {}


def with_old_text_names():
    tensors, _ = by_peft(small.sd, {"unet": ATTENTION, "text_encoder": ["q_proj", "out_proj"]})
    for name in ("q", "out"):
        tensors = {
            k.replace(f"{name}_proj.lora_linear_layer", f"to_{name}_lora"): x for k, x in tensors.items()
        }
    return tensors, {}


SD = {"unet": [*ATTENTION, "conv1", "proj_in"], "text_encoder": CLIP}
SD3 = {"transformer": [*ATTENTION, "norm_out.linear", "norm1_context.linear"], "text_encoder_2": CLIP}
KOHYA = {"unet": "lora_unet", "text_encoder": "lora_te"}
KOHYA_XL = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
READ_BY_DIFFUSERS = {
    "diffusers": (small.sd, lambda: by_peft(small.sd, SD)),
    "old names": (small.sd, with_old_text_names),
    "metadata": (small.sd, lambda: by_peft(small.sd, SD, True, lora_alpha=2, alpha_pattern={"to_v": 6})),
    "bias": (small.sd, lambda: by_peft(small.sd, {"unet": ["to_out.0", "conv1"]}, lora_bias=True)),
    "kohya": (small.sd, lambda: by_kohya(small.sd, KOHYA)),
    "kohya SDXL": (small.sdxl, lambda: by_kohya(small.sdxl, KOHYA_XL)),
    "both names": (small.sdxl, lambda: by_kohya(small.sdxl, KOHYA_XL, both_names=True)),
    "SD3": (small.sd3, lambda: by_peft(small.sd3, SD3, True, use_rslora=True)),
    "LTX-Video": (small.ltx, lambda: by_peft(small.ltx, {"transformer": ATTENTION})),
    "LTX-Video for ComfyUI": (small.ltx, for_comfyui),
}
SCALED_OTHERWISE_BY_EXPORT = {
    "PEFT DoRA": (small.sd, lambda: by_peft(small.sd, {"unet": SD["unet"]}, use_dora=True)),
    "kohya DoRA": (small.sd, lambda: by_kohya(small.sd, KOHYA, dora=True)),
    "ranks and no alpha": (small.sd, lambda: by_peft(small.sd, SD, rank_pattern={"to_v": 2, "fc1": 8})),
}
TEXT_ONLY = {"text only": (small.sd, lambda: by_kohya(small.sd, {"text_encoder": "lora_te"}))}
CASES = READ_BY_DIFFUSERS | SCALED_OTHERWISE_BY_EXPORT | TEXT_ONLY


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_file_that_diffusers_reads(case, tmp_path):
    build, train = CASES[case]
    tensors, metadata = train()
    save_file(tensors, path := tmp_path / "style.safetensors", metadata | {"format": "pt"})
    expected = build()
    expected.load_lora_weights(str(tmp_path), weight_name=path.name, adapter_name="style")
    expected.set_adapters(["style"], [STRENGTH])
    expected.fuse_lora(components=list(expected.get_list_adapters()))
    expected.unload_lora_weights()
    torch.testing.assert_close(weights_of(generated_with(build, path)), weights_of(expected))

    if case in READ_BY_DIFFUSERS:
        assert_export_merges_the_same(build, path, tmp_path)
    elif case in SCALED_OTHERWISE_BY_EXPORT:
        assert with_loras(denoiser_of(build(), tmp_path / "base"), [(path, 1)]).name == "base + style:1"


def lycoris(**shapes):
    layer = "lora_unet_" + files.FILTER.replace(".", "_")
    return {f"{layer}.{name}": 0.3 * torch.randn(shape) for name, shape in shapes.items()}


def loha():
    return lycoris(hada_w1_a=(32, 4), hada_w1_b=(4, 288), hada_w2_a=(32, 4), hada_w2_b=(4, 288))


@pytest.mark.parametrize(
    "train",
    [
        loha,
        lambda: lycoris(lokr_w1=(2, 4), lokr_w2=(16, 8, 3, 3), dora_scale=(32, 1, 1, 1)),
        lambda: files.kohya(files.trained(small.sd().unet, tucker=True)),
        lambda: files.dotted(files.trained(small.sd().unet, only="attn")),
    ],
    ids=["LoHa", "LoKr as a DoRA", "Tucker", "no prefix"],
)
def test_a_file_that_diffusers_does_not_read(train, tmp_path):
    torch.save(train(), path := tmp_path / "style.pt")
    assert_export_merges_the_same(small.sd, path, tmp_path)


@pytest.mark.slow
def test_the_command_takes_an_adapters_folder_and_needs_no_peft(folder, shared_store, tmp_path):
    pipe = small.sd()
    adapter = files.trained(pipe.unet, only="attn")
    (style := tmp_path / "style").mkdir()
    save_file(files.dotted(adapter, "base_model.model."), style / "adapter_model.safetensors")
    (style / "adapter_config.json").write_text('{"lora_alpha": 8}')
    pipe.unet = files.hooked(pipe.unet, (adapter, 0.5 * 8 / files.RANK))
    expected = by_diffusers(pipe)
    script = "import sys; sys.modules['peft'] = None; from sd_engines._apps.cli import main; sys.exit(main())"
    flags = (folder, *QUICK, "--lora", f"{style}:0.5", "--store", shared_store, "--out", tmp_path)
    command = [sys.executable, "-c", script, "generate", "--json", "--device", "cpu", "--backend", "ort"]
    done = subprocess.run([*command, *map(str, flags)], cwd=Path(__file__).parents[3], capture_output=True)
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(done.stdout)["results"]
    assert_on_engines(result, expected)
    assert small.distance(expected, by_diffusers(small.sd())) > 5
    assert result["parameters"].startswith("a red fox <lora:style:0.5>\n")


def test_a_unets_lora_is_refused_by_sd3_though_its_text_encoder_fits():
    tensors, _ = by_peft(small.sdxl, {"unet": ATTENTION, "text_encoder": CLIP})
    with pytest.raises(EngineError, match="changes nothing in this SD3 model"):
        generated_with(small.sd3, tensors)


def test_a_merge_that_overflows_fp16_is_refused():
    pipe = small.sd().to(dtype=torch.float16)
    with pytest.raises(EngineError, match="overflow"):
        merge_loras(pipe, family_of(pipe), [open_lora(files.GOOD, 1e6)])
