"""A faster way to run those layers of CLIP and SigLIP that are not being trained.

The modules stay as transformers made them, and own the weights. What is kept here is a copy laid
out for speed, which is made again when they change.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.backbones.towers import Step
from crossreel.core.runtime.compute.hardware import has_onednn_matmul

_QUICK_GELU_SLOPE = 1.702
# By transformers' name: PyTorch's function, and oneDNN's name and algorithm for it.
_ACTIVATIONS: dict[str | None, tuple[Any, str, str]] = {
    None: (lambda rows: rows, "none", ""),
    "quick_gelu": (F.silu, "swish", ""),
    "gelu": (F.gelu, "gelu", "none"),
    "gelu_pytorch_tanh": (lambda rows: F.gelu(rows, approximate="tanh"), "gelu", "tanh"),
}


class _Linear:
    """On x86, oneDNN keeps the weights in its own order, and applies the activation as it goes."""

    def __init__(self, weight: Tensor, bias: Tensor, activation: str | None = None) -> None:
        self.weight, self.bias = weight, bias
        self.activate, *self.fused = _ACTIVATIONS[activation]
        if weight.is_cpu and has_onednn_matmul(weight.dtype):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight)

    def __call__(self, rows: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:
            return self.activate(F.linear(rows, self.weight, self.bias))
        name, algorithm = self.fused
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, name, [], algorithm)


def _linears(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    return [
        attention.q_proj,
        attention.k_proj,
        attention.v_proj,
        attention.out_proj,
        mlp.fc1,
        mlp.fc2,
    ]


def _run_as_it_is(layer: Any, causal: bool, hidden: Tensor) -> Tensor:
    return layer(hidden, None, is_causal=causal)


class _PackedLayer:
    """Matmuls run in `dtype`. The running sum stays in fp32, as it does under autocast."""

    def __init__(self, layer: Any, dtype: torch.dtype, causal: bool, first_only: bool) -> None:
        """`first_only` is for a last layer, of which only the class token is read."""
        self.layer, self.dtype, self.causal, self.first_only = layer, dtype, causal, first_only

    @cached_property
    def linears(self) -> list[_Linear]:
        def scaled(values: Tensor, scale: float) -> Tensor:
            return (values if scale == 1 else scale * values).to(self.dtype)

        def pack(part: Any, scale: float = 1, then: str | None = None) -> _Linear:
            return _Linear(scaled(part.weight, scale), scaled(part.bias, scale), then)

        query, *others, widen, narrow = _linears(self.layer)
        activation = self.layer.mlp.config.hidden_act
        # Quick GELU is SiLU(s x) / s, and the weights on either side take up the s.
        slope = _QUICK_GELU_SLOPE if activation == "quick_gelu" else 1
        return [
            pack(query, self.layer.self_attn.scale),
            *map(pack, others),
            pack(widen, slope, activation),
            _Linear(scaled(narrow.weight, 1 / slope), scaled(narrow.bias, 1)),
        ]

    def __call__(self, hidden: Tensor) -> Tensor:
        layer = self.layer
        if hidden.requires_grad:  # something below is trained
            return _run_as_it_is(layer, self.causal, hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            query, key, value, out, widen, narrow = self.linears
            hidden = hidden.float()
            normed = layer.layer_norm1(hidden).to(self.dtype)
            asking = slice(1 if self.first_only else None)
            parts = query(normed[:, asking]), key(normed), value(normed)
            shape = layer.self_attn.num_heads, -1
            heads = (part.unflatten(2, shape).transpose(1, 2) for part in parts)
            hidden = hidden[:, asking] + out(self._attend(*heads).transpose(1, 2).flatten(2))
            return hidden.add_(narrow(widen(layer.layer_norm2(hidden).to(self.dtype))))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.is_cpu and self.dtype == torch.bfloat16 and not self.causal:
            return (query @ key.mT).softmax(3) @ value  # twice as fast as the fused kernel there
        return F.scaled_dot_product_attention(query, key, value, is_causal=self.causal, scale=1.0)


def _can_pack(layer: Any) -> bool:
    """Not if it is trained, adapted, cast or hooked. ZeRO 3 gathers weights in hooks."""
    return (
        layer.mlp.config.hidden_act in _ACTIVATIONS
        and all(type(part) is nn.Linear for part in _linears(layer))
        and not any(own._forward_hooks or own._forward_pre_hooks for own in layer.modules())
        and all(not own.requires_grad and own.dtype == torch.float32 for own in layer.parameters())
    )


class FrozenLayers:
    def __init__(self, causal: bool, class_token: bool) -> None:
        self.causal, self.class_token = causal, class_token
        self._packed: dict[nn.Module, _PackedLayer] = {}
        self._stamp: object = None
        self._sample = torch.empty(0)

    def __reduce__(self) -> tuple[type, tuple[bool, bool]]:
        """A copy of the tower packs its own weights."""
        return FrozenLayers, (self.causal, self.class_token)

    def steps(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> list[Step]:
        frozen = [layer for layer in layers if _can_pack(layer)]
        if not frozen:
            self._packed, self._stamp = {}, None
        elif self._have_changed(frozen, dtype):
            last = layers[-1] if self.class_token else None
            self._packed = {
                own: _PackedLayer(own, dtype, self.causal, own is last) for own in frozen
            }
        return [self._packed.get(own) or partial(_run_as_it_is, own, self.causal) for own in layers]

    def _have_changed(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> bool:
        parts = [part for layer in layers for part in _linears(layer)]
        weights = [own for part in parts for own in (part.weight, part.bias)]
        stamp = dtype, [(own.data_ptr(), own.is_inference() or own._version) for own in weights]
        changed = stamp != self._stamp
        # A write through `.data`, as in PEFT's merge, leaves no trace but in the values. Comparing
        # some waits for a GPU, which a training step must not do.
        if changed or weights[0].is_cpu or not torch.is_grad_enabled():
            sample = torch.cat([own[0] if own.ndim > 1 else own for own in weights])
            changed = changed or not torch.equal(sample, self._sample)
            self._stamp, self._sample = stamp, sample
        return changed
