"""IP-Adapter units, put on the layers as sd-webui-controlnet does."""

from types import MethodType, SimpleNamespace

import torch
from torch.nn import functional

current_model = None


def attend(layer, query, keys, values):
    heads = (x.unflatten(-1, (layer.heads, -1)).transpose(1, 2) for x in (query, keys, values))
    return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def attn_forward_hacked(layer, x, context):
    query = layer.to_q(x)
    mixed = attend(layer, query, layer.to_k(context), layer.to_v(context))
    return layer.to_out["0"](mixed + sum(term(layer, query) for term in layer.ipadapter_hacks))


class Unit:
    def __init__(self, weights, tokens=4, start=0.0, end=1.0, has_mask=False):
        self.weights, self.p_start, self.p_end, self.has_mask = weights, start, end, has_mask
        self.ipadapter, self.cache, self.projections = SimpleNamespace(is_pulid=False), {}, {}
        image, blank = torch.randn(2, 1, tokens, 8)
        self.image_emb = SimpleNamespace(eval=lambda marks: torch.where(marks.view(-1, 1, 1), image, blank))

    def plug_into(self, layers):
        """The adapter's projections are numbered in another order than the weights."""
        for index, layer in enumerate(layers):
            number = len(layers) - 1 - index
            for part in "kv":
                self.projections[f"{2 * number + 1}_to_{part}_ip"] = torch.randn(8, layer.to_q.out_features)
            vars(layer).setdefault("ipadapter_hacks", []).append(self.term(number, index))
            layer.forward = MethodType(attn_forward_hacked, layer)

    def term(self, number, transformer_index):
        @torch.no_grad()
        def forward(layer, query):
            if not self.p_start <= current_model.current_sampling_percent <= self.p_end:
                return 0
            mixed = self.attn_eval(layer, query, number)
            return self.apply_effective_region_mask(self.weight_on_transformer(transformer_index) * mixed)

        return forward

    def weight_on_transformer(self, index):
        return self.weights[index]

    def call_ip(self, name, tokens, device):
        return self.cache.setdefault(name, (tokens @ self.projections[name]).to(device))

    def attn_eval(self, *arguments):
        return self._attn_eval_ipadapter(*arguments)

    def _attn_eval_ipadapter(self, layer, query, number):
        tokens = self.image_emb.eval(current_model.cond_mark)
        projected = (self.call_ip(f"{2 * number + 1}_to_{x}_ip", tokens, query.device) for x in "kv")
        return attend(layer, query, *(x.view(len(query), -1, query.shape[-1]) for x in projected))

    def apply_effective_region_mask(self, mixed):
        return mixed * torch.linspace(0, 1, mixed.shape[1])[:, None] if self.has_mask else mixed
