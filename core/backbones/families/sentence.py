"""Text-only models in sentence-transformers' layout: a Transformer, Pooling, and Dense stages."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from crossreel.core.backbones.backbone import Backbone, Side
from crossreel.core.backbones.files import BackboneFiles, cannot_load
from crossreel.core.backbones.towers import TextTower, Tokens
from crossreel.core.runtime.errors import first_line


def _mean(states: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp_min(1) ** power


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states.take_along_dim(positions[:, None], 1)[:, 0]


def _ranks(mask: Tensor) -> Tensor:
    return mask * torch.ones_like(mask).cumsum(1)


# By name, in the order in which they are joined: the older config's flag, and the function of
# states [texts, positions, width] and a mask [texts, positions, 1].
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states, mask: _at(states, mask.argmax(1))),
    "max": ("max_tokens", lambda states, mask: states.masked_fill(mask == 0, -1e9).amax(1)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states, mask: _mean(states, mask, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda states, mask: _mean(states, _ranks(mask))),
    "lasttoken": ("lasttoken", lambda states, mask: _at(states, _ranks(mask).argmax(1))),
}
_ACTIVATIONS = {own.__name__: own for own in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


class Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        if config.get("use_residual") or config.get("module_input_name") == "token_embeddings":
            raise ValueError("it has a residual, or works on tokens")
        widths = config["in_features"], config["out_features"]
        self.linear = nn.utils.skip_init(nn.Linear, *widths, bias=config.get("bias", True))
        self.activation = _ACTIVATIONS[config.get("activation_function", "Tanh").split(".")[-1]]()

    def forward(self, rows: Tensor) -> Tensor:
        return self.activation(self.linear(rows))


class Normalize(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return F.normalize(rows, dim=-1)


class SentenceTower(TextTower):
    poolings: Sequence[str]

    def pool(self, hidden: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        output = self.tower(input_ids=tokens.ids, attention_mask=tokens.attended.long())
        states, mask = output.last_hidden_state.float(), tokens.pooled[..., None].float()
        return torch.cat([_POOLINGS[name][1](states, mask) for name in self.poolings], 1), states


class SentenceEncoder(Backbone):
    has_image_tower = may_crop = False

    def __init__(self, files: BackboneFiles) -> None:
        super().__init__(files)
        kinds = [kind for kind, _ in files.modules]
        if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
            raise cannot_load(
                files.name,
                f"its modules are {', '.join(kinds)}, and only a Transformer, then Pooling, then "
                "any of Dense and Normalize are understood",
            )
        own = files.read(files.model_folder / "sentence_bert_config.json", optional=True)
        self.lower_case = own.get("do_lower_case", False)
        self.max_tokens = own.get("max_seq_length") or self.max_tokens

        pooling = files.read(files.modules[1][1] / "config.json")
        flagged = [n for n, (flag, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")]
        named = pooling.get("pooling_mode") or flagged or "mean"
        self.poolings = [named] if isinstance(named, str) else named
        if unknown := {*self.poolings} - {*_POOLINGS}:
            raise cannot_load(files.name, f"its pooling, '{min(unknown)}', is not understood")
        self.pools_prompt = pooling.get("include_prompt", True)

    def prompt(self, documents: bool) -> str:
        config = self.files.read("config_sentence_transformers.json", optional=True)
        prompts = config.get("prompts") or {}
        names = ["document", "passage", "corpus"] if documents else ["query"]
        return next(filter(None, map(prompts.get, [*names, config.get("default_prompt_name")])), "")

    def tokenize(self, texts: Sequence[str], limit: int, documents: bool = False) -> Tokens:
        prompt = self.prompt(documents)
        tokens = super().tokenize([prompt + text.strip() for text in texts], limit)
        if self.pools_prompt or not prompt:
            return tokens
        ids = super().tokenize([prompt], limit).ids[0].tolist()
        length = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
        return tokens._replace(pooled=tokens.pooled & (torch.arange(tokens.ids.shape[1]) >= length))

    def load_model(self, side: Side | None = None) -> Any:
        """The Transformer, and the stages after Pooling."""
        stages = [self._stage(*module) for module in self.files.modules[2:]]
        transformer = self.load_as("AutoModelForTextEncoding" if self._is_t5 else "AutoModel")
        return nn.Sequential(transformer, nn.Sequential(*stages)).requires_grad_(False).eval()

    @property
    def _is_t5(self) -> bool:
        return self.config.get("model_type") in ("t5", "mt5", "umt5")

    def _stage(self, kind: str, folder: Path) -> nn.Module:
        if kind == "Normalize":
            return Normalize()
        try:
            dense = Dense(self.files.read(folder / "config.json"))
            load_model(dense, folder / "model.safetensors")
        except (KeyError, ValueError, RuntimeError, OSError, SafetensorError) as error:
            cause = f"{folder.name} is not understood: {first_line(error)}"
            raise cannot_load(self.files.name, cause) from error
        return dense

    def save_model(self, model: Any, folder: Path) -> None:
        super().save_model(model[0], folder)
        for stage, (kind, source) in zip(model[1], self.files.modules[2:], strict=True):
            if kind == "Dense":
                own = folder / source.relative_to(self.files.folder)
                save_model(stage, str(own / "model.safetensors"))

    def text_tower(self, model: Any) -> TextTower:
        tower = SentenceTower(*model)
        tower.poolings = self.poolings
        return tower
