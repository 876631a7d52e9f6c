"""The GRU's two passes over time in PyTorch. Both directions share each step."""

import torch
from torch import Tensor


def _places(offsets: Tensor) -> list[Tensor]:
    """For each step, the running sequences' [row, direction] cells: all the forward ones, longest
    first, then the backward ones."""
    device, offsets = offsets.device, offsets.cpu()
    lengths, order = offsets.diff().sort(descending=True, stable=True)
    ends = torch.stack([2 * offsets[order], 2 * offsets[order + 1] - 1]).long()
    stride = torch.tensor([[2], [-2]])
    running = (lengths > torch.arange(max(lengths.tolist(), default=0))[:, None]).sum(1).tolist()
    return [(ends[:, :n] + step * stride).flatten().to(device) for step, n in enumerate(running)]


def _read(cells: Tensor, places: Tensor) -> Tensor:
    return cells.flatten(0, 1).index_select(0, places).unflatten(0, (2, -1))


def _write(cells: Tensor, places: Tensor, values: Tensor) -> None:
    cells.flatten(0, 1).index_copy_(0, places, values.flatten(0, 1))


def states(
    driven: Tensor,
    weight: Tensor,
    bias: Tensor,
    offsets: Tensor,
    out: Tensor,
    kept: Tensor,
) -> None:
    width = weight.shape[2]
    state, across = out.new_zeros(2, len(offsets) - 1, width), weight.mT.contiguous()
    for places in _places(offsets):
        before, own = state[:, : len(places) // 2], _read(driven, places).float()
        echo = torch.bmm(before.to(weight.dtype), across).float().add_(bias[:, None])
        gates = own[..., : 2 * width].add_(echo[..., : 2 * width]).sigmoid_()
        (reset, update), echo = gates.chunk(2, 2), echo[..., 2 * width :]
        candidate = torch.addcmul(own[..., 2 * width :], reset, echo).tanh_()
        state = candidate.lerp(before, update)
        for cells, values in zip(
            (out, *kept), (state, reset, update, candidate, echo, before), strict=True
        ):
            _write(cells, places, values)


def carry_back(
    d_states: Tensor,
    slopes: Tensor,
    update: Tensor,
    weight: Tensor,
    offsets: Tensor,
    totals: Tensor,
) -> None:
    carried = totals.new_zeros(2, 0, totals.shape[2])
    for places in reversed(_places(offsets)):
        total = _read(totals, places)
        total[:, : carried.shape[1]] += carried
        _write(totals, places, total)
        d_echo = _read(slopes, places).mul_(total[:, :, None]).flatten(2).to(weight.dtype)
        carried = torch.bmm(d_echo, weight).float().addcmul_(total, _read(update, places))
