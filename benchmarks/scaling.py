"""Project VMRNet's throughput onto many GPUs, from counted operations and bytes.

python -m benchmarks.scaling
"""

from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import Bench
from benchmarks.step_rows import vmrnet_case

# Assumed, not measured.
_FLOPS_A_SECOND, _FIXED_SECONDS = 200e12, 3e-3
_WITHIN_NODE_BYTES_A_SECOND, _BETWEEN_NODES_BYTES_A_SECOND = 200e9, 50e9
_SECONDS_A_HOP, _GPUS_A_NODE = 10e-6, 8


def all_reduce_seconds(size: float, gpus: int) -> float:
    """A ring within each node, then one between the nodes."""
    rings = (
        (_GPUS_A_NODE, _WITHIN_NODE_BYTES_A_SECOND),
        (gpus // _GPUS_A_NODE, _BETWEEN_NODES_BYTES_A_SECOND),
    )
    return sum(
        2 * (members - 1) * (size / members / rate + _SECONDS_A_HOP) for members, rate in rings
    )


def main() -> None:
    bench = Bench(torch.device("cpu"), False, False, Path(), None)
    model, losses, padded, lengths = vmrnet_case(bench, "qvhighlights")
    with FlopCounterMode(display=False) as counter:
        torch.stack(list(losses().values())).sum().backward()
    flops = counter.get_total_flops() / len(lengths)
    gradients = sum(parameter.nbytes for parameter in model.parameters())
    read = (padded["embedding"].nbytes + 3 * padded["tap"].nbytes + padded["tokens"].nbytes) / len(
        lengths
    )
    print(
        f"A sample: {flops / 1e9:.1f} GFLOP, {read / 1e3:.0f} kB read. "
        f"A step: {gradients / 1e6:.0f} MB of gradients.\n"
    )
    for gpus in (8, 32, 128, 512):
        cells = []
        for samples in (32, 256):
            compute = _FIXED_SECONDS + samples * flops / _FLOPS_A_SECOND
            step = compute + all_reduce_seconds(gradients, gpus)
            cells.append(f"{1e3 * step:.1f} ms, {compute / step:.0%}")
        print(f"| {gpus} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
