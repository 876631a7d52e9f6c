"""A CLIP or SigLIP layer whose weights never change, and so are laid out once for speed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.runtime.hardware import has_onednn_matmul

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


class FrozenLayer(nn.Module):
    """Products run in `dtype`. The running sum stays in fp32, as it does under autocast."""

    def __init__(self, layer: Any, dtype: torch.dtype, causal: bool, first_only: bool) -> None:
        """`first_only` is for a last layer, of which only the class token is read."""
        super().__init__()
        attention, mlp, activation = layer.self_attn, layer.mlp, layer.mlp.config.hidden_act
        self.dtype, self.causal, self.first_only = dtype, causal, first_only
        self.heads, self.norms = (
            attention.num_heads,
            nn.ModuleList([layer.layer_norm1, layer.layer_norm2]),
        )

        def linear(part: Any, scale: float = 1, then: str | None = None) -> _Linear:
            return _Linear((scale * part.weight).to(dtype), (scale * part.bias).to(dtype), then)

        self.query = linear(attention.q_proj, attention.scale)
        self.key, self.value = linear(attention.k_proj), linear(attention.v_proj)
        self.out = linear(attention.out_proj)
        # Quick GELU is SiLU(s x) / s, and the weights on either side take up the s.
        slope = _QUICK_GELU_SLOPE if activation == "quick_gelu" else 1
        self.widen = linear(mlp.fc1, slope, activation)
        self.narrow = _Linear((mlp.fc2.weight / slope).to(dtype), mlp.fc2.bias.to(dtype))

    def forward(self, hidden: Tensor, *mask: Any, **options: Any) -> Tensor:
        """The only mask that the towers are run with is the causal one."""
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.float()
            normed = self.norms[0](hidden).to(self.dtype)
            asking = slice(1 if self.first_only else None)
            parts = self.query(normed[:, asking]), self.key(normed), self.value(normed)
            heads = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
            hidden = hidden[:, asking] + self.out(self._attend(*heads).transpose(1, 2).flatten(2))
            return hidden.add_(self.narrow(self.widen(self.norms[1](hidden).to(self.dtype))))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.is_cpu and self.dtype == torch.bfloat16 and not self.causal:
            return (query @ key.mT).softmax(3) @ value  # twice as fast as the fused kernel there
        return F.scaled_dot_product_attention(query, key, value, is_causal=self.causal, scale=1.0)


def freeze(
    layers: nn.ModuleList, dtype: torch.dtype, causal: bool = False, class_token: bool = False
) -> None:
    """Replace the layers below the first that is trained. They must be on their device."""
    for number, layer in enumerate(layers):
        own: Any = layer
        if own.mlp.fc1.weight.requires_grad or own.mlp.config.hidden_act not in _ACTIVATIONS:
            return
        layers[number] = FrozenLayer(layer, dtype, causal, class_token and layer is layers[-1])
