"""Prompt attention in Triton: one launch forward, one backward, no atomics.

Tensors are [rows, heads, width], packed; `offsets` gives each sample's first row. Sample i owns
the tiles from offsets[i] // BLOCK + i on, which is room for all its rows. So the grid follows from
shapes alone, and nothing about the lengths has to reach the host.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossreel.kernels.prompt_attention import in_place_of

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _find_tile(offsets: tl.tensor, samples: int, tile: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """The sample that owns `tile`, and the tile's first row."""
    sample = -1
    for first in range(0, samples, 128):
        index = first + tl.arange(0, 128)
        starts = tl.load(offsets + index, index < samples, 0)
        sample += tl.sum(((starts // BLOCK + index <= tile) & (index < samples)).to(tl.int32))
    start = tl.load(offsets + sample)
    return sample, start + (tile - start // BLOCK - sample) * BLOCK


@triton.jit
def _load(
    base: tl.tensor, stride: int, rows: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr
) -> Any:
    """Rows of this program's head, padded with zeros to a width that `tl.dot` takes."""
    columns = tl.arange(0, max(16, triton.next_power_of_2(WIDTH)))[None, :]
    pointers = base + rows[:, None].to(tl.int64) * stride + tl.program_id(1) * WIDTH + columns
    return tl.load(pointers, (rows[:, None] < end) & (columns < WIDTH), 0.0)


@triton.jit
def _store(
    base: tl.tensor, values: tl.tensor, rows: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    slots = rows[:, None].to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    inside = (rows[:, None] < end) & (columns < WIDTH)
    tl.store(base + slots * WIDTH + columns, values.to(base.dtype.element_ty), inside)


@triton.jit
def _row_slots(rows: tl.tensor) -> Any:
    return rows.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> Any:
    # For float32, three TF32 matmuls keep its accuracy and still use the tensor cores.
    return tl.dot(left.to(right.dtype), right, input_precision="tf32x3")


@triton.jit
def _attend(
    query: tl.tensor, total: tl.tensor, weight: tl.tensor, peak: tl.tensor,
    K: tl.tensor, V: tl.tensor, k_stride: int, v_stride: int, start: tl.tensor, end: tl.tensor,
    WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> Any:  # fmt: skip
    """Fold keys `start` to `end` into a running softmax."""
    for first in range(start, end, STEP):
        keys = first + tl.arange(0, STEP)
        scores = _dot(query, tl.trans(_load(K, k_stride, keys, end, WIDTH)))
        scores = tl.where(keys[None, :] < end, scores * (LOG2_E * WIDTH**-0.5), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        probs, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay[:, None] + _dot(probs, _load(V, v_stride, keys, end, WIDTH))
        weight, peak = weight * decay + tl.sum(probs, 1), new_peak
    return total, weight, peak


@triton.jit(do_not_specialize=["samples"])
def forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, PK: tl.tensor, PV: tl.tensor,
    Out: tl.tensor, LogSum: tl.tensor, frame_offsets: tl.tensor, prompt_offsets: tl.tensor,
    q_stride: int, k_stride: int, v_stride: int, pk_stride: int, pv_stride: int, samples: int,
    FRAME_KEYS: tl.constexpr, PROMPT_KEYS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    sample, first = _find_tile(frame_offsets, samples, tl.program_id(0), BLOCK)
    start, end = tl.load(frame_offsets + sample), tl.load(frame_offsets + sample + 1)
    if first < end:
        rows = first + tl.arange(0, BLOCK)
        query = _load(Q, q_stride, rows, end, WIDTH)
        total = tl.zeros(query.shape, tl.float32)
        weight = tl.zeros([BLOCK], tl.float32)
        peak = tl.full([BLOCK], -float("inf"), tl.float32)
        if PROMPT_KEYS:
            total, weight, peak = _attend(
                query, total, weight, peak, PK, PV, pk_stride, pv_stride,
                tl.load(prompt_offsets + sample), tl.load(prompt_offsets + sample + 1), WIDTH, 16,
            )  # fmt: skip
        if FRAME_KEYS:
            total, weight, peak = _attend(
                query, total, weight, peak, K, V, k_stride, v_stride, start, end, WIDTH, STEP
            )
        # A row with no key at all gives zeros.
        peak, weight = tl.where(weight == 0, 0.0, peak), tl.where(weight == 0, 1.0, weight)
        _store(Out, total / weight[:, None], rows, end, WIDTH)
        tl.store(LogSum + _row_slots(rows), peak + tl.log2(weight), rows < end)


@triton.jit
def _load_rows(
    Q: tl.tensor, Out: tl.tensor, DOut: tl.tensor, LogSum: tl.tensor, q_stride: int,
    rows: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr,
) -> Any:  # fmt: skip
    """What the backward pass needs of some queries. Recomputing `delta` saves a launch."""
    dense_stride = tl.num_programs(1) * WIDTH
    d_out = _load(DOut, dense_stride, rows, end, WIDTH)
    out = _load(Out, dense_stride, rows, end, WIDTH)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    log_sum = tl.load(LogSum + _row_slots(rows), rows < end, float("inf"))
    return _load(Q, q_stride, rows, end, WIDTH), d_out, delta, log_sum


@triton.jit
def _query_gradient(
    d_query: tl.tensor, query: tl.tensor, d_out: tl.tensor, delta: tl.tensor, log_sum: tl.tensor,
    K: tl.tensor, V: tl.tensor, k_stride: int, v_stride: int, start: tl.tensor, end: tl.tensor,
    WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> Any:  # fmt: skip
    for first in range(start, end, STEP):
        keys = first + tl.arange(0, STEP)
        key, value = _load(K, k_stride, keys, end, WIDTH), _load(V, v_stride, keys, end, WIDTH)
        scores = _dot(query, tl.trans(key)) * (LOG2_E * WIDTH**-0.5) - log_sum[:, None]
        probs = tl.exp2(tl.where(keys[None, :] < end, scores, -float("inf")))
        d_query += _dot(probs * (_dot(d_out, tl.trans(value)) - delta[:, None]), key)
    return d_query


@triton.jit
def _key_gradients(
    K: tl.tensor, V: tl.tensor, DK: tl.tensor, DV: tl.tensor, k_stride: int, v_stride: int,
    key_offsets: tl.tensor, tile: tl.tensor,
    Q: tl.tensor, Out: tl.tensor, DOut: tl.tensor, LogSum: tl.tensor, q_stride: int,
    frame_offsets: tl.tensor, samples: int,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    sample, first_key = _find_tile(key_offsets, samples, tile, BLOCK)
    key_end = tl.load(key_offsets + sample + 1)
    if first_key < key_end:
        keys = first_key + tl.arange(0, BLOCK)
        key = _load(K, k_stride, keys, key_end, WIDTH)
        value = _load(V, v_stride, keys, key_end, WIDTH)
        d_key, d_value = tl.zeros(key.shape, tl.float32), tl.zeros(key.shape, tl.float32)
        end = tl.load(frame_offsets + sample + 1)
        for first in range(tl.load(frame_offsets + sample), end, STEP):
            query, d_out, delta, log_sum = _load_rows(
                Q, Out, DOut, LogSum, q_stride, first + tl.arange(0, STEP), end, WIDTH
            )
            scores = _dot(key, tl.trans(query)) * (LOG2_E * WIDTH**-0.5) - log_sum[None, :]
            probs = tl.exp2(tl.where(keys[:, None] < key_end, scores, -float("inf")))
            d_value += _dot(probs, d_out)
            d_key += _dot(probs * (_dot(value, tl.trans(d_out)) - delta[None, :]), query)
        _store(DK, d_key * WIDTH**-0.5, keys, key_end, WIDTH)
        _store(DV, d_value, keys, key_end, WIDTH)


@triton.jit(do_not_specialize=["samples", "frame_tiles"])
def backward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, PK: tl.tensor, PV: tl.tensor,
    Out: tl.tensor, LogSum: tl.tensor, DOut: tl.tensor,
    DQ: tl.tensor, DK: tl.tensor, DV: tl.tensor, DPK: tl.tensor, DPV: tl.tensor,
    frame_offsets: tl.tensor, prompt_offsets: tl.tensor,
    q_stride: int, k_stride: int, v_stride: int, pk_stride: int, pv_stride: int,
    samples: int, frame_tiles: int,
    FRAME_KEYS: tl.constexpr, PROMPT_KEYS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take, in this order, tiles of queries, of frame keys and of prompt keys."""
    tile = tl.program_id(0)
    first_prompt_tile = frame_tiles * (2 if FRAME_KEYS else 1)
    if tile < frame_tiles:
        sample, first = _find_tile(frame_offsets, samples, tile, BLOCK)
        start, end = tl.load(frame_offsets + sample), tl.load(frame_offsets + sample + 1)
        if first < end:
            rows = first + tl.arange(0, BLOCK)
            query, d_out, delta, log_sum = _load_rows(
                Q, Out, DOut, LogSum, q_stride, rows, end, WIDTH
            )
            d_query = tl.zeros(query.shape, tl.float32)
            if PROMPT_KEYS:
                d_query = _query_gradient(
                    d_query, query, d_out, delta, log_sum, PK, PV, pk_stride, pv_stride,
                    tl.load(prompt_offsets + sample), tl.load(prompt_offsets + sample + 1),
                    WIDTH, 16,
                )  # fmt: skip
            if FRAME_KEYS:
                d_query = _query_gradient(
                    d_query, query, d_out, delta, log_sum, K, V, k_stride, v_stride, start, end,
                    WIDTH, STEP,
                )  # fmt: skip
            _store(DQ, d_query * WIDTH**-0.5, rows, end, WIDTH)
    elif tile < first_prompt_tile:
        if FRAME_KEYS:
            _key_gradients(
                K, V, DK, DV, k_stride, v_stride, frame_offsets, tile - frame_tiles,
                Q, Out, DOut, LogSum, q_stride, frame_offsets, samples, WIDTH, BLOCK, STEP,
            )  # fmt: skip
    elif PROMPT_KEYS:
        _key_gradients(
            PK, PV, DPK, DPV, pk_stride, pv_stride, prompt_offsets, tile - first_prompt_tile,
            Q, Out, DOut, LogSum, q_stride, frame_offsets, samples, WIDTH, BLOCK, STEP,
        )  # fmt: skip


def launch_config(dtype: torch.dtype, width: int) -> dict[str, int]:
    """Fixed, since autotuning would stall a step and could differ between workers."""
    if dtype.itemsize == 2:
        step, stages = (32, 2) if width <= 64 else (16, 1)
        return {"BLOCK": 64, "STEP": step, "num_warps": 4, "num_stages": stages}
    # Three matmuls in place of one take registers, so float32 gets smaller tiles.
    return {"BLOCK": 16, "STEP": 16, "num_warps": 4 if width <= 64 else 8, "num_stages": 2}


def _arguments(
    inputs: list[Tensor | None],
) -> tuple[list[Tensor], list[int], dict[str, Any]]:
    """Pointers, row strides and compile-time settings. Absent inputs borrow the query's."""
    query = inputs[0]
    assert query is not None
    width = query.shape[2]
    # Slices of a fused projection have any row stride but adjacent heads, so they are not copied.
    tensors = [query if tensor is None else tensor for tensor in inputs]
    tensors = [t if t.stride()[1:] == (width, 1) else t.contiguous() for t in tensors]
    settings = {"FRAME_KEYS": inputs[1] is not None, "PROMPT_KEYS": inputs[3] is not None}
    strides = [tensor.stride(0) for tensor in tensors]
    return tensors, strides, {**settings, "WIDTH": width, **launch_config(query.dtype, width)}


def forward(
    inputs: list[Tensor | None], frames: Tensor, prompts: Tensor | None, out: Tensor,
    log_sum: Tensor,
) -> None:  # fmt: skip
    tensors, strides, settings = _arguments(inputs)
    samples = len(frames) - 1
    forward_kernel[len(out) // settings["BLOCK"] + samples, out.shape[1]](
        *tensors, out, log_sum, frames, frames if prompts is None else prompts, *strides, samples,
        **settings,
    )  # fmt: skip


def backward(
    inputs: list[Tensor | None], frames: Tensor, prompts: Tensor | None, out: Tensor,
    log_sum: Tensor, d_out: Tensor, *gradients: Tensor,
) -> None:  # fmt: skip
    tensors, strides, settings = _arguments(inputs)
    samples = len(frames) - 1
    frame_tiles = len(out) // settings["BLOCK"] + samples
    tiles = frame_tiles * (1 + settings["FRAME_KEYS"])
    if settings["PROMPT_KEYS"]:
        tiles += len(tensors[3]) // settings["BLOCK"] + samples
    backward_kernel[tiles, out.shape[1]](
        *tensors, out, log_sum, d_out.contiguous(),
        *[gradients[0] if own is None else own for own in in_place_of(inputs, gradients)],
        frames, frames if prompts is None else prompts, *strides, samples, frame_tiles, **settings,
    )  # fmt: skip
