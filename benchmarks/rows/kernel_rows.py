"""The kernels, forward and backward. GPU rows need neither Ray nor DeepSpeed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence

from benchmarks import shapes
from benchmarks.baselines.dual_encoding import pytorchs_gru
from benchmarks.measure import Bench, Row, Work, require_agreement, with_gradients
from crossreel.core.models.dual_encoding.encoders import BiGRU, Sequences
from crossreel.core.models.packing import Segments, offsets_of
from crossreel.core.runtime.compute.transfer import move
from crossreel.kernels import gcn as gcn_kernel
from crossreel.kernels import jaccard as jaccard_kernel
from crossreel.kernels.prompt_attention import prompt_attention as attend

_HEADS, _WIDTH = 8, 64
_CHUNKED = "the broadcast, 8 rows at a time"


def prompt_attention(bench: Bench) -> Iterator[Row]:
    """VTEMo's attention, at batch 32. Baselines get their inputs already in their own layout."""
    for data_set in ("qvhighlights", "charades"):
        lengths = sorted(shapes.frame_counts(data_set, 2 if bench.tiny else 32))
        work = _attention_work(bench, lengths)
        yield bench.race(f"prompt attention, {data_set}", work, 2 if bench.on_gpu else None)


def _attention_work(bench: Bench, lengths: list[int]) -> dict[str, Work]:
    device, samples, longest = bench.device, len(lengths), max(lengths)
    rows = [sum(lengths)] * 3 + [samples] * 2 + [sum(lengths)]
    *inputs, upstream = (
        torch.randn(count, _HEADS, _WIDTH, device=device, dtype=bench.dtype, requires_grad=True)
        for count in rows
    )
    frames, prompts = offsets_of(lengths).to(device), offsets_of([1] * samples).to(device)
    ours = with_gradients(
        lambda q, *rest: attend(q, frames, rest[:2], prompts, rest[2:]), inputs, upstream
    )
    expected, work = ours()[:2], {"ours": ours}

    is_key = torch.arange(1 + longest, device=device) <= frames.diff()[:, None]
    is_frame = is_key[:, 1:]

    def pad(packed: Tensor) -> Tensor:
        return packed.new_zeros(samples, longest, _HEADS, _WIDTH).index_put((is_frame,), packed)

    query, d_out = pad(inputs[0]), pad(upstream).detach()
    keys = [torch.cat([inputs[3 + n][:, None], pad(inputs[1 + n])], 1) for n in (0, 1)]

    def add(
        name: str,
        function: Callable[..., Any],
        own: list[Tensor],
        d_own: Tensor,
        unpad: Callable[[Tensor], Tensor],
    ) -> None:
        work[name] = with_gradients(
            function, [t.detach().requires_grad_() for t in own], d_own.detach()
        )
        require_agreement(expected, map(unpad, work[name]()[:2]), bench.tolerance)

    mask = None if min(lengths) == longest else is_key[:, None, None]
    for dtype in {bench.dtype} if bench.on_gpu else {bench.dtype, torch.float32}:
        add(
            f"padded SDPA in {str(dtype)[6:]}",
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask),
            [t.to(dtype).transpose(1, 2) for t in (query, *keys)],
            d_out.to(dtype).transpose(1, 2),
            lambda t: t.transpose(1, 2)[is_frame],
        )
    if bench.on_gpu:  # PyTorch has no backward pass for either on a CPU
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        from torch.nn.attention.varlen import varlen_attn

        packed, key_offsets = [inputs[0], *(t[is_key] for t in keys)], frames + prompts
        if bench.bf16:
            add(
                "variable-length flash attention",
                lambda q, k, v: varlen_attn(q, k, v, frames, key_offsets, longest, longest + 1),
                packed,
                upstream,
                lambda t: t,
            )
        asker, holder = (
            Segments.of([n + extra for n in lengths]).owner.to(device) for extra in (0, 1)
        )
        blocks = create_block_mask(
            lambda b, h, q, k: asker[q] == holder[k], None, None, len(asker), len(holder)
        )
        flex = torch.compile(flex_attention, dynamic=False)
        add(
            "compiled FlexAttention",
            lambda q, k, v: flex(q, k, v, block_mask=blocks),
            [t.transpose(0, 1)[None] for t in packed],
            upstream.transpose(0, 1)[None],
            lambda t: t[0].transpose(0, 1),
        )
    return work


def gcn(bench: Bench) -> Iterator[Row]:
    """The graph of a batch and both of the paper's aggregations over it."""
    targets = (
        dict.fromkeys([1024, 4096, 16384], 3.0)
        if bench.on_gpu
        else {100: 1.0, 1024: 2.5, 4096: 8.0}
    )
    for batch, target in ({20: 0.0} if bench.tiny else targets).items():
        yield from _gcn_rows(bench, batch, target)


def _gcn_rows(bench: Bench, batch: int, target: float) -> Iterator[Row]:
    nodes, (features, width) = 3 * batch, (32, 16) if bench.tiny else (1024, 512)
    with bench.device:
        labels = (torch.rand(nodes, 21) < 0.15).float()
        inputs = [
            torch.randn(nodes, features).relu(),
            torch.randn(nodes, width),
            torch.randn(nodes, width),
        ]
    *inputs, upstream = (tensor.to(bench.dtype).requires_grad_() for tensor in inputs)

    def ours(h: Tensor, x: Tensor) -> Tensor:
        graph = gcn_kernel.Graph(h, labels, 0.5)
        return graph.aggregate(graph.aggregate(x, relu=True))

    def dense(h: Tensor, x: Tensor) -> Tensor:
        matrix = gcn_kernel.reference(h, labels, 0.5)
        return matrix @ (matrix @ x).relu()

    def factored(h: Tensor, x: Tensor) -> Tensor:
        unit = 0.5**0.5 * torch.cat([F.normalize(h), F.normalize(labels).to(h.dtype)], 1)
        q = unit * (unit @ unit.sum(0)).rsqrt()[:, None]
        hidden = (0.5 * (x + q @ (q.T @ x))).relu()
        return 0.5 * (hidden + q @ (q.T @ hidden))

    forms = {
        "ours": ours,
        "dense": bench.compiled(dense, dynamic=False) if bench.has_gpu_rows else dense,
        "factored": factored,
    }
    work = {name: with_gradients(form, inputs, upstream.detach()) for name, form in forms.items()}
    for form in ("dense", "factored"):
        require_agreement(work["ours"]()[::2], work[form]()[::2], bench.tolerance)
    seconds = bench.seconds(work, rounds=3 if batch > 2000 else 7)
    plain = {"ours": seconds["ours"], "the factored form in plain PyTorch": seconds.pop("factored")}
    yield bench.row(f"GCN, batch {batch}", seconds, target)
    if bench.has_gpu_rows:  # on a CPU, ours is that form
        yield bench.row(f"GCN against plain factors, batch {batch}", plain, 1)

    def kept_megabytes(form: str) -> float:
        kept: dict[int, int] = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.update({t.data_ptr(): t.nbytes}) or t, lambda t: t
        ):
            forms[form](*inputs)
        return sum(kept.values()) / 1e6

    yield bench.row(
        f"GCN memory, batch {batch}",
        {form: kept_megabytes(form) for form in ("ours", "dense")},
        unit="MB",
    )


def jaccard(bench: Bench) -> Iterator[Row]:
    """Scoring a gallery, and a training batch with its gradients. Both sides compute in fp32."""

    def by_distance(first: Tensor, second: Tensor) -> Tensor:
        sums, distance = first.sum(1, keepdim=True) + second.sum(1), torch.cdist(first, second, 1)
        return (sums - distance) / (sums + distance)

    def in_chunks(first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([jaccard_kernel.reference(rows, second) for rows in first.split(8)])

    forms: dict[str, Callable[..., Tensor]] = {"ours": jaccard_kernel.jaccard}
    if bench.has_gpu_rows:
        forms |= {
            "compiled broadcast": bench.compiled(jaccard_kernel.reference, dynamic=False),
            "cdist": by_distance,
        }
    else:
        forms |= {"broadcast min and max": jaccard_kernel.reference, _CHUNKED: in_chunks}
    for rows, columns, trains in (
        ((9, 7, False), (5, 5, True)) if bench.tiny else ((1000, 3000, False), (128, 128, True))
    ):
        inputs = [
            torch.rand(count, 512, device=bench.device, requires_grad=trains)
            for count in (rows, columns)
        ]
        upstream = torch.randn(rows, columns, device=bench.device)
        work = {
            name: with_gradients(form, inputs, upstream)
            if trains
            else partial(_listed, form, inputs)
            for name, form in forms.items()
        }
        for run in work.values():
            require_agreement(work["ours"](), run(), 1e-3)
        name = f"Jaccard, {rows} x {columns} x 512" + ", with gradients" * trains
        seconds = bench.seconds(work, rounds=3)
        chunked = seconds.pop(_CHUNKED, None)
        yield bench.row(name, seconds, 3 if bench.on_gpu else None if trains else 5)
        if chunked:
            yield bench.row(f"{name}, in chunks", {"ours": seconds["ours"], _CHUNKED: chunked})


def gru(bench: Bench) -> Iterator[Row]:
    """Dual Encoding's video GRU at batch 128, with its input layer. PyTorch's is cuDNN on a GPU."""
    samples, width = (3, 8) if bench.tiny else (128, 512)
    lengths = np.sort(shapes.msrvtt_lengths(samples, np.random.default_rng(0))[0])[::-1]
    sequences = Sequences.of([torch.randn(n, width) for n in lengths.tolist()])
    sequences, layer = move(sequences, bench.device), BiGRU(width, width).to(bench.device)
    plain, used = pytorchs_gru(layer), int(lengths.sum())
    packed = pack_sequence(list(sequences.values[:used].split(lengths.tolist())))

    def forward_and_backward(module: nn.Module, states: Callable[[], Tensor]) -> Tensor:
        with bench.autocast():
            squares = states().float().square().sum(0)  # which the order of rows does not change
        torch.autograd.grad(squares.sum(), [*module.parameters()])
        return squares

    work: dict[str, Work] = {
        "ours": partial(forward_and_backward, layer, lambda: layer(sequences.values, sequences)),
        "torch.nn.GRU, packed": partial(forward_and_backward, plain, lambda: plain(packed)[0].data),
    }
    ours, expected = (run() for run in work.values())
    require_agreement([ours], [expected], bench.tolerance)
    yield bench.race(f"GRU, batch {samples}", work)


def _listed(form: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    return [form(*inputs)]
