"""Prompt attention: each sample's frames attend, in one softmax, to its prompt and its frames."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from crossreel.kernels import dispatch, prompt_attention_cpu

KeysAndValues = tuple[Tensor, Tensor]
MAX_HEAD_WIDTH = 128


def prompt_attention(
    query: Tensor,
    frame_offsets: Tensor,
    frames: KeysAndValues | None = None,
    prompt_offsets: Tensor | None = None,
    prompts: KeysAndValues | None = None,
) -> Tensor:
    """Attention over packed samples.

    All tensors are [rows, heads, width]. Offsets are int32, one more than there are samples,
    rising from 0 to the number of rows. With no `prompts` this is self-attention, and with no
    `frames` cross-attention. A row with no keys at all gives zeros.
    """
    if frames is None and prompts is None:
        raise ValueError("prompt_attention needs frames, prompts or both")
    if prompts is not None and (
        prompt_offsets is None or len(prompt_offsets) != len(frame_offsets)
    ):
        raise ValueError("prompts need as many offsets as the frames have")
    if query.shape[2] > MAX_HEAD_WIDTH:
        raise ValueError(f"heads can be at most {MAX_HEAD_WIDTH} wide")
    if any(tensor.shape != query.shape for tensor in frames or ()) or any(
        tensor.shape != (len(prompts[0]), *query.shape[1:]) for tensor in prompts or () if prompts
    ):
        raise ValueError("keys and values must match the query in shape")
    dtype = dispatch.compute_dtype(query)
    others = (*(frames or (None, None)), *(prompts or (None, None)))
    return _forward(
        query.to(dtype),
        *(tensor if tensor is None else tensor.to(dtype) for tensor in others),
        frame_offsets.contiguous(),
        None if prompts is None or prompt_offsets is None else prompt_offsets.contiguous(),
    )[0]


def reference(
    query: Tensor,
    frame_offsets: Tensor,
    frames: KeysAndValues | None = None,
    prompt_offsets: Tensor | None = None,
    prompts: KeysAndValues | None = None,
) -> Tensor:
    """The definition, one sample at a time."""
    outputs = []
    for sample in range(len(frame_offsets) - 1):
        keys, values = [], []
        for pair, offsets in ((prompts, prompt_offsets), (frames, frame_offsets)):
            if pair is not None and offsets is not None:
                keys.append(pair[0][offsets[sample] : offsets[sample + 1]])
                values.append(pair[1][offsets[sample] : offsets[sample + 1]])
        own = query[frame_offsets[sample] : frame_offsets[sample + 1]]
        scores = torch.einsum("qhd,khd->hqk", own, torch.cat(keys)) / query.shape[2] ** 0.5
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), torch.cat(values)))
    return torch.cat(outputs)


def _backend(query: Tensor) -> ModuleType:
    if dispatch.uses_triton(query):
        return dispatch.triton_module("prompt_attention")
    return prompt_attention_cpu


def _empty_outputs(query: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


def _empty_gradients(*arguments: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:5] if tensor is not None]


def _in_place_of(inputs: list[Tensor | None], gradients: list[Tensor]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [tensor if tensor is None else next(remaining) for tensor in inputs]


@torch.library.custom_op("crossreel::prompt_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    prompt_key: Tensor | None,
    prompt_value: Tensor | None,
    frame_offsets: Tensor,
    prompt_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(query)
    inputs = [query, key, value, prompt_key, prompt_value]
    _backend(query).forward(inputs, frame_offsets, prompt_offsets, *outputs)
    return outputs


@torch.library.custom_op("crossreel::prompt_attention_backward", mutates_args=())
def _backward(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    prompt_key: Tensor | None,
    prompt_value: Tensor | None,
    frame_offsets: Tensor,
    prompt_offsets: Tensor | None,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
) -> list[Tensor]:
    inputs = [query, key, value, prompt_key, prompt_value]
    gradients = _empty_gradients(*inputs)
    _backend(query).backward(
        inputs, frame_offsets, prompt_offsets, out, log_sum, d_out, _in_place_of(inputs, gradients)
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor, d_log_sum: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return (*_in_place_of(saved[:5], _backward(*saved, d_out)), None, None)


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
