"""Prompt attention in PyTorch, once for each run of equally long samples.

A CPU's flash kernel is fastest in float32, whatever the inputs. Plain matmuls in bf16 beat it,
but each new shape of theirs costs milliseconds to prepare, so they take only the long runs.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise

import torch
from torch import Tensor

from crossreel.kernels.dispatch import wide
from crossreel.kernels.prompt_attention import in_place_of

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_FEWEST_SAMPLES_FOR_MATMULS, _FEWEST_KEYS_FOR_MATMULS = 8, 32


class _Run:
    """Neighbouring samples with the same number of frames, whose rows can be viewed as a batch."""

    def __init__(
        self, frame_offsets: list[int], prompt_offsets: list[int], device: torch.device
    ) -> None:
        self.count = len(frame_offsets) - 1
        self.frames = slice(frame_offsets[0], frame_offsets[-1])
        self.prompts = slice(prompt_offsets[0], prompt_offsets[-1])
        lengths = [end - start for start, end in pairwise(prompt_offsets)]
        self.longest_prompt = max(lengths)
        self.is_token: Tensor | None = None
        if min(lengths) < self.longest_prompt:
            is_token = torch.arange(self.longest_prompt) < torch.tensor(lengths)[:, None]
            self.is_token = is_token.to(device)

    def batch(self, packed: Tensor) -> Tensor:
        """[samples, heads, frames, ...], as a view."""
        return packed[self.frames].unflatten(0, (self.count, -1)).transpose(1, 2)

    def keys(self, of_frames: Tensor | None, of_prompts: Tensor | None) -> Tensor:
        parts = []
        if of_prompts is not None and self.longest_prompt:
            tokens = of_prompts[self.prompts]
            shape = (self.count, self.longest_prompt, *tokens.shape[1:])
            if self.is_token is not None:
                tokens = tokens.new_zeros(shape).index_put_((self.is_token,), tokens)
            parts.append(tokens.view(shape).transpose(1, 2))
        if of_frames is not None:
            parts.append(self.batch(of_frames))
        return torch.cat(parts, 2) if len(parts) > 1 else parts[0]

    def mask(self, keys: Tensor) -> Tensor | None:
        if self.is_token is None:
            return None
        mask = _widen(keys.new_zeros(self.count, 1, 1, keys.shape[2]))
        mask[:, 0, 0, : self.longest_prompt].masked_fill_(~self.is_token, -torch.inf)
        return mask

    def scatter(
        self, gradient: Tensor, of_frames: Tensor | None, of_prompts: Tensor | None
    ) -> None:
        """The inverse of `keys`."""
        if of_prompts is not None and self.longest_prompt:
            tokens = gradient[:, :, : self.longest_prompt].transpose(1, 2)
            of_prompts[self.prompts] = (
                tokens.flatten(0, 1) if self.is_token is None else tokens[self.is_token]
            )
        if of_frames is not None:
            self.batch(of_frames).copy_(gradient[:, :, self.longest_prompt :])


def _runs(frame_offsets: Tensor, prompt_offsets: Tensor | None) -> Iterator[_Run]:
    frames = frame_offsets.tolist()
    prompts = [0] * len(frames) if prompt_offsets is None else prompt_offsets.tolist()
    for (length, _), group in groupby(
        range(len(frames) - 1), lambda i: (frames[i + 1] - frames[i], prompts[i + 1] > prompts[i])
    ):
        samples = list(group)
        bounds = slice(samples[0], samples[-1] + 2)
        if length:
            yield _Run(frames[bounds], prompts[bounds], frame_offsets.device)


def _widen(tensor: Tensor) -> Tensor:
    tensor = tensor.to(wide(tensor.dtype))
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _suits_matmuls(keys: Tensor) -> bool:
    return not keys.is_cpu or (
        keys.dtype == torch.bfloat16
        and len(keys) >= _FEWEST_SAMPLES_FOR_MATMULS
        and keys.shape[2] >= _FEWEST_KEYS_FOR_MATMULS
        and torch.cpu._is_avx512_bf16_supported()
    )


def _scaled_matmul(first: Tensor, second: Tensor, scale: float) -> Tensor:
    parts = first.flatten(0, 1), second.flatten(0, 1)
    matmul = torch.baddbmm(first.new_zeros(()), *parts, beta=0, alpha=scale)
    return matmul.unflatten(0, first.shape[:2])


def _probs(query: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    scores = _scaled_matmul(query, keys.contiguous().mT, query.shape[3] ** -0.5)
    return (scores if mask is None else scores.add_(mask)).softmax(3)


def _backward_by_matmuls(
    d_out: Tensor, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    d_out, query, keys, values = (part.contiguous() for part in (d_out, query, keys, values))
    probs, scale = _probs(query, keys, mask), query.shape[3] ** -0.5
    d_scores = torch._softmax_backward_data(d_out @ values.mT, probs, 3, probs.dtype)
    return (
        _scaled_matmul(d_scores, keys, scale),
        _scaled_matmul(d_scores.mT, query, scale),
        probs.mT @ d_out,
    )


def forward(
    inputs: list[Tensor | None], frames: Tensor, prompts: Tensor | None, out: Tensor,
    log_sum: Tensor,
) -> None:  # fmt: skip
    query, key, value, prompt_key, prompt_value = inputs
    assert query is not None
    for run in _runs(frames, prompts):
        if key is None and not run.longest_prompt:
            out[run.frames], log_sum[run.frames] = 0, 0
            continue
        keys, values = run.keys(key, prompt_key), run.keys(value, prompt_value)
        if _suits_matmuls(keys):
            run.batch(out).copy_(_probs(run.batch(query), keys, run.mask(keys)) @ values)
            log_sum[run.frames] = 0  # only the flash kernel reads it
            continue
        results = _flash(*map(_widen, (run.batch(query), keys, values)), attn_mask=run.mask(keys))
        run.batch(out).copy_(results[0])
        run.batch(log_sum).copy_(results[1])


def backward(
    inputs: list[Tensor | None], frames: Tensor, prompts: Tensor | None, out: Tensor,
    log_sum: Tensor, d_out: Tensor, *gradients: Tensor,
) -> None:  # fmt: skip
    query, key, value, prompt_key, prompt_value = inputs
    d_query, d_key, d_value, d_prompt_key, d_prompt_value = in_place_of(inputs, gradients)
    assert query is not None and d_query is not None
    for gradient in (d_prompt_key, d_prompt_value):
        if gradient is not None:
            gradient.zero_()  # for samples with no frames
    for run in _runs(frames, prompts):
        if key is None and not run.longest_prompt:
            d_query[run.frames] = 0
            continue
        keys, values = run.keys(key, prompt_key), run.keys(value, prompt_value)
        parts, mask = (run.batch(d_out), run.batch(query), keys, values), run.mask(keys)
        if _suits_matmuls(keys):
            results = _backward_by_matmuls(*parts, mask)
        else:
            widened = map(_widen, (*parts, run.batch(out)))
            results = _flash_backward(*widened, run.batch(log_sum), 0.0, False, attn_mask=mask)
        run.batch(d_query).copy_(results[0])
        run.scatter(results[1], d_key, d_prompt_key)
        run.scatter(results[2], d_value, d_prompt_value)
