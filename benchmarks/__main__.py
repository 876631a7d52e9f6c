"""python -m benchmarks [NAME...] [--json]"""

import argparse
import importlib
import json
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.measure import Bench, Disagreement, Row
from crossreel.cluster import environment
from crossreel.core.runtime import process
from crossreel.core.runtime.compute import hardware

_GROUPS = {
    "kernel_rows": ["prompt_attention", "gcn", "jaccard", "gru"],
    "step_rows": ["vmrnet_step", "icca_step", "dual_encoding_step", "vmrnet_utilisation"],
    "epoch_rows": ["vmrnet_epoch", "icca_epoch", "dual_encoding_epoch"],
    "backbone_rows": ["pixels", "backbone_pass"],
    "prepare_rows": ["prepare"],
    "data_rows": ["shard_reader", "evaluate", "mean_average_precision"],
    "search_rows": ["search"],
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}
_GPU_DEFAULT = _GROUPS["kernel_rows"] + _GROUPS["step_rows"]


def _describe(row: Row) -> str:
    verdict = (
        ""
        if not row.target
        else f"  target {row.target:g}x: " + ("met" if row.ratio >= row.target else "MISSED")
    )
    figures = f"{row.ours:.3g} {row.unit} against {row.baseline:.3g} ({row.against})"
    return f"{row.name:<44}{row.ratio:6.2f}x  {figures}{verdict}"


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Ours against a baseline, in one run."
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"{', '.join(_GROUP_OF)}. Default: all; on a GPU, the kernels and steps.",
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--precision", choices=["auto", "bf16", "fp32"], default="auto", help="For both sides."
    )
    parser.add_argument(
        "--videos", type=Path, help="Real videos for `prepare`. Default: generated ones."
    )
    parser.add_argument("--chart", type=Path, help="Draw the rows with a target into this PNG.")
    parser.add_argument(
        "--tiny", action="store_true", help="Only exercise the code; the times mean nothing."
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(_GROUP_OF):
        parser.error(f"no benchmark {unknown.pop()}")
    device, rows, failed = hardware.default_device(), [], False
    process.tune_for_throughput()  # for the baselines too
    for name in options.names or (_GPU_DEFAULT if device.type == "cuda" else _GROUP_OF):
        with (
            tempfile.TemporaryDirectory() as scratch,
            environment.variables({"CROSSREEL_CACHE": scratch}),
            redirect_stdout(sys.stderr),
        ):
            bench = Bench(
                device,
                hardware.uses_bf16(options.precision, device),
                options.tiny,
                Path(scratch),
                options.videos,
            )
            torch.manual_seed(0)
            try:
                for row in getattr(
                    importlib.import_module(f"benchmarks.rows.{_GROUP_OF[name]}"), name
                )(bench):
                    rows.append(asdict(row) | {"torch": torch.__version__})
                    print(
                        _describe(row),
                        file=sys.stderr if options.json else sys.__stdout__,
                        flush=True,
                    )
            except Disagreement as error:
                print(f"{name}: no speed is reported, because {error}.", file=sys.stderr)
                failed = True
    if options.chart:
        from benchmarks.chart import draw

        draw(rows, options.chart)
    if options.json:
        print(json.dumps(rows, indent=2))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
