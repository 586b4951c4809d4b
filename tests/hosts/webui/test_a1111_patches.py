"""IP-Adapter, FreeU and tiling run on engines, on a stand-in. `tests/webui` runs the real extensions."""

import sys
from types import SimpleNamespace

import pytest
import torch

from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from tests.hosts.webui.a1111_extensions import load
from tests.support import models
from tests.support.engines import SMALL

pytestmark = pytest.mark.slow

CHANNELS = (32, 64)
STAGES = {"backbone_factor": 1.5, "skip_factor": 0.4}, {"backbone_factor": 1.3, "skip_high_end_factor": 0.7}


@pytest.fixture
def reference():
    return models.build(block_out_channels=CHANNELS)


@pytest.fixture
def export(host, unet, service):
    host.opts.sd_engines_build_automatically = True
    return lambda: service.export(Request.parse(service.store, profile=SMALL), Progress())


@pytest.fixture
def sample(host, reference, export, service):
    """Holds each step against PyTorch with its patches on. Returns the engines' options and the fallback.

    Each of `steps` prepares one step, and returns whether the patches must move that step's result.
    """
    untouched = models.shared(block_out_channels=CHANNELS)
    export()

    def sample(*steps, width=12):
        (arguments, _), expected = models.example(reference, width=width), []
        _, unpatched = models.example(untouched, width=width)

        def prepared():
            for prepare in steps or [lambda: True]:
                must_move = prepare()
                yield arguments
                expected.append(reference(*arguments[:3]).sample)
                assert (models.error(expected[-1], unpatched) > 0.01) == must_move

        host.pytorch_calls = 0
        job, results = host.sample(prepared())
        assert max(map(models.error, results, expected)) < 1e-4
        fields = job.extra_generation_params
        if "Engine fallback" in fields:
            return fields["Engine fallback"]
        assert host.pytorch_calls == 0
        return [service.store.described(each).recipe.options for each in fields["Engine"].split(", ")]

    return sample


def unmoved():
    return False


class TestIPAdapter:
    @pytest.fixture
    def layers(self, unet, reference):
        """The cross-attentions, whose own `forward` diffusers is made to call when they have one."""
        layers = [layer for name, layer in unet.named_modules() if name.endswith("attn2")]
        by_query = {layer.to_q: layer for layer in layers}
        for name, theirs in reference.named_modules():
            if name.endswith("attn2"):

                def forward(x, encoder_hidden_states, layer=by_query[theirs.to_q], usual=theirs.forward, **_):
                    return vars(layer).get("forward", usual)(x, encoder_hidden_states)

                theirs.forward = forward
        return layers

    @pytest.fixture
    def extension(self, monkeypatch, unet):
        extension = load(monkeypatch, "ip_adapter.py", "scripts.ipadapter.plugable_ipadapter")
        extension.current_model = unet
        unet.cond_mark, unet.current_sampling_percent = torch.tensor([True, False]), 0.0
        return extension

    def test_units_with_weights_masks_and_schedules_share_one_engine(self, sample, extension, layers, unet):
        def at(progress, must_move):
            def prepare():
                unet.current_sampling_percent = progress
                return must_move

            return prepare

        extension.Unit([1.0, 0.0, 0.5, 2.0], start=0.2, end=0.6).plug_into(layers)
        extension.Unit([0.7] * 4, tokens=16, start=0.5, end=0.8, has_mask=True).plug_into(layers)
        steps = at(0, False), at(0.2, True), at(0.6, True), at(0.8, True), at(0.9, False)
        assert sample(*steps) == [("image-prompts-2",)]

    def test_a_unit_that_is_added_or_taken_away_is_noticed(self, sample, extension, layers):
        for count in (1, 2):
            extension.Unit([1.0] * 4).plug_into(layers)
            assert sample() == [(f"image-prompts-{count}",)]
        for layer in layers:
            layer.ipadapter_hacks = []
        assert sample(unmoved) == [()]

    def test_pulid_and_changed_maths_are_left_to_the_extension(self, sample, extension, layers):
        pulid, changed = extension.Unit([1.0] * 4), extension.Unit([1.0] * 4)
        pulid.ipadapter.is_pulid = True
        pulid.plug_into(layers)
        assert "PuLID" in sample()
        for layer in layers:
            layer.ipadapter_hacks = []
        changed.attn_eval = lambda *arguments: changed._attn_eval_ipadapter(*arguments).square()
        changed.plug_into(layers)
        assert "ip_adapter.py changes the UNet" in sample()


class TestFreeU:
    @pytest.fixture
    def th(self, unet, reference):
        """The WebUI's stand-in for torch, through which diffusers is made to join each skip tensor."""
        th = sys.modules[type(unet).__module__].th = SimpleNamespace(cat=torch.cat)
        channels = reference.config.block_out_channels[-1]
        for resnet in (each for block in reference.up_blocks for each in block.resnets):

            def join(_resnet, arguments, channels=channels):
                return th.cat(arguments[0].tensor_split([channels], dim=1), dim=1), *arguments[1:]

            resnet.register_forward_pre_hook(join)
            channels = resnet.out_channels
        return th

    @pytest.fixture
    def extension(self, monkeypatch, th):
        extension = load(monkeypatch, "freeu.py", "lib_free_u.unet")
        monkeypatch.setattr(
            sys.modules["sd_engines.hosts._a1111.freeu"], "STAGE_CHANNELS", extension.CHANNELS
        )
        extension.install(th)
        return extension

    def test_off_or_neutral_it_leaves_the_job_plain(self, extension, sample, export):
        assert sample(unmoved) == [()]
        extension.switch_on()
        assert sample(unmoved) == [()]
        extension.switch_on(*STAGES)
        engine = export()
        assert (engine.recipe.options, engine.check.passed) == ((), True)

    @pytest.mark.parametrize(("version", "option"), [("1", "freeu"), ("2", "freeu-v2")])
    def test_its_stages_and_schedule_share_one_engine(self, version, option, extension, sample):
        def at(strength):
            def prepare():
                extension.global_state.strength = strength
                return strength > 0

            return prepare

        for channels in ({}, {"backbone_offset": 0.7, "backbone_width": 0.6}):
            extension.switch_on(*(stage | channels for stage in STAGES), version=version)
            assert sample(at(0), at(0.5), at(1)) == [(option,)]

    def test_what_the_graph_lacks_is_left_to_the_extension(self, extension, sample, th):
        extension.switch_on(STAGES[0] | {"skip_cutoff": 0.5})
        assert "Skip Cutoff" in sample()
        extension.switch_on(STAGES[0] | {"a_new_setting": 1})
        assert "this release" in sample()
        extension.switch_on(*STAGES, version="2")
        assert "multiples of 16" in sample(width=11)
        extension.install(th)
        assert "applied 2 times over" in sample()
        extension.global_state.instance.enable = False
        assert sample(unmoved) == [()]


class TestAsymmetricTiling:
    @pytest.fixture
    def extension(self, host, monkeypatch):
        host.state.sampling_step = 0
        return load(monkeypatch, "asymmetric_tiling.py", "asymmetric_tiling.py")

    def test_each_axis_whatever_the_webuis_own_switch_says(self, sample, extension, unet):
        extension.switch_on(unet, "circular", "constant")
        assert sample() == [("tiling-x",)]
        for layer in unet.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.padding_mode = "circular"
        extension.switch_on(unet, "constant", "circular")
        assert sample() == [("tiling-y",)]

    def test_between_two_steps(self, sample, extension, unet, host):
        def at(step):
            def prepare():
                host.state.sampling_step = step
                return step in (1, 2)

            return prepare

        extension.switch_on(unet, "circular", "constant", first_step=1, last_step=2)
        assert sample(*map(at, range(4))) == [(), ("tiling-x",)]

    def test_on_some_layers_alone_it_is_left_to_the_extension(self, sample, extension, unet):
        extension.switch_on(unet.output_blocks, "circular", "constant")
        assert "asymmetric_tiling.py changes the UNet" in sample()
