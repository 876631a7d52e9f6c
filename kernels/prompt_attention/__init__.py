"""Prompt attention: each sample's frames attend, in one softmax, to its prompt and its frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossreel.kernels.dispatch import Backend, Example, Operation, compute_dtype, wide

KeysAndValues = tuple[Tensor, Tensor]
MAX_HEAD_WIDTH = 128


def prompt_attention(
    query: Tensor,
    frame_offsets: Tensor,
    frames: KeysAndValues | None = None,
    prompt_offsets: Tensor | None = None,
    prompts: KeysAndValues | None = None,
    backend: Backend | None = None,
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
    query = query.to(compute_dtype(query))
    others = (*(frames or (None, None)), *(prompts or (None, None)))
    return _Attention.apply(
        backend or ATTENTION.backend(query),
        frame_offsets.contiguous(),
        None if prompts is None or prompt_offsets is None else prompt_offsets.contiguous(),
        query,
        *(tensor if tensor is None else tensor.to(query.dtype) for tensor in others),
    )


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


def _example(device: torch.device) -> Example:
    frames, prompts = torch.tensor([[0, 75, 110], [0, 1, 12]], dtype=torch.int32, device=device)
    return Example(
        lambda backend, q, *kv: prompt_attention(4 * q, frames, kv[:2], prompts, kv[2:], backend),
        lambda q, *kv: reference(4 * q, frames, kv[:2], prompts, kv[2:]),
        [(rows, 2, 32) for rows in (110, 110, 110, 12, 12)],
    )


ATTENTION = Operation("prompt_attention", _example)


@ATTENTION.step
def _forward(inputs: list[Tensor | None], frames: Tensor, prompts: Tensor | None) -> list[Tensor]:
    """`inputs` are the query, then the frames' and the prompts' keys and values. Gives the
    output, and each softmax's log-sum."""
    query = inputs[0]
    assert query is not None
    return [query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide(query.dtype))]


@ATTENTION.step
def _backward(
    inputs: list[Tensor | None], frames: Tensor, prompts: Tensor | None, out: Tensor,
    log_sum: Tensor, d_out: Tensor,
) -> list[Tensor]:  # fmt: skip
    return [tensor.new_empty(tensor.shape) for tensor in inputs if tensor is not None]


def in_place_of(inputs: Sequence[Tensor | None], present: Sequence[Tensor]) -> list[Tensor | None]:
    """A gradient for each input, from those of the inputs that are present."""
    remaining = iter(present)
    return [tensor if tensor is None else next(remaining) for tensor in inputs]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, frames: Tensor, prompts: Tensor | None, *inputs: Tensor | None
    ) -> Tensor:
        out, log_sum = _forward[backend](list(inputs), frames, prompts)
        ctx.save_for_backward(*inputs, frames, prompts, out, log_sum)
        ctx.backend = backend
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, rest = list(ctx.saved_tensors[:5]), ctx.saved_tensors[5:]
        return None, None, None, *in_place_of(inputs, _backward[ctx.backend](inputs, *rest, d_out))
