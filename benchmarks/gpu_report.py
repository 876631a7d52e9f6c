"""Try everything that depends on a GPU, and write one file to attach to a report.

Each part is a process of its own, so that a crash or a missing package costs only that part.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[1]
_SECONDS, _SECONDS_FOR_CHECKS = 570, 270
_KINDS = "vmrnet", "icca", "dual_encoding"
_ROWS = ["prompt_attention", "gcn", "jaccard", "gru", "backbone_pass"]
_ROWS += [f"{kind}_step" for kind in _KINDS] + ["vmrnet_utilisation"]
_LINES_KEPT = 80


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


def _checks(scratch: str, tiny: bool) -> dict[str, list[str]]:
    """Python's arguments for each part that is not timed. The trainers generate their own data."""

    def train(kind: str, name: str, *flags: str) -> list[str]:
        usual = ["--run", f"{scratch}/{name}", "--workers=1", f"--epochs={1 if tiny else 3}"]
        return ["-m", "crossreel", "train", kind, *usual, *flags]

    tests = ["-m", "pytest", "-q", "tests/kernels", "--ignore=tests/kernels/test_compilation.py"]
    parts = {
        "machine": ["-m", "torch.utils.collect_env"],
        "doctor": ["-m", "crossreel", "doctor"],
        "kernel_tests": [*tests, "-k", "awkward_shapes" if tiny else "", "--tb=short"],
        "tuning": train("vmrnet", "tuning", "--tune=lora"),
    }
    for kind in _KINDS:
        parts[kind] = train(kind, kind)
        parts[f"{kind}_compiled"] = train(kind, f"{kind}_compiled", "--engine.compile=true")
    return parts


def _run(name: str, arguments: list[str], deadline: float, tiny: bool) -> Outcome:
    started = time.monotonic()
    if started >= deadline:
        return Outcome(name, "out of time", 0, "")
    # Generating code takes minutes on a CPU.
    variables = os.environ | ({"TORCH_COMPILE_DISABLE": "1"} if tiny and "_comp" in name else {})
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=_ROOT, env=variables, start_new_session=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
    ) as process:  # fmt: skip
        try:
            output, verdict = process.communicate(timeout=deadline - started)[0], "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # its compilers too
            output, verdict = process.communicate()[0], "out of time"
    if verdict == "passed" and process.returncode:
        missing = re.search(r"No module named '?(?!crossreel)(\w+)'?\s*\Z", output)
        verdict = f"skipped: needs {missing[1]}" if missing else "FAILED"
    print(f"{name}: {verdict}", file=sys.stderr)
    kept = "\n".join(output.splitlines()[0 if name == "machine" else -_LINES_KEPT :])
    return Outcome(name, verdict, time.monotonic() - started, kept)


def _render(outcomes: list[Outcome]) -> str:
    table = [f"| {own.name} | {own.verdict} | {own.seconds:.0f} |" for own in outcomes]
    outputs = [f"\n## {own.name}\n\n````\n{own.output}\n````" for own in outcomes if own.output]
    heading = ["# crossreel's GPU report", "", "| Part | Outcome | Seconds |", "|---|---|---|"]
    return "\n".join([*heading, *table, *outputs, ""]).replace(str(Path.home()), "~")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="Default: all.")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument(
        "--tiny", action="store_true", help="Only exercise the code, on any device."
    )
    options, started = parser.parse_args(), time.monotonic()
    probe = [sys.executable, "-c", "import torch; torch.zeros(1, device='cuda')"]
    if not options.tiny and subprocess.run(probe).returncode:
        parser.error("PyTorch cannot use a GPU here. Add --tiny to try the command on a CPU.")
    with tempfile.TemporaryDirectory() as scratch:
        checks = _checks(scratch, options.tiny)
        rows = {name: ["-m", "benchmarks", name, *["--tiny"] * options.tiny] for name in _ROWS}
        if unknown := set(options.parts) - {*checks, *rows}:
            parser.error(f"no part {unknown.pop()}. Choose from: {', '.join([*checks, *rows])}")
        outcomes = []
        # The checks mostly compile, so they run side by side. Timed rows get the GPU alone.
        for parts, at_once, seconds in (
            (checks, max(1, (os.cpu_count() or 1) // 2), _SECONDS_FOR_CHECKS),
            (rows, 1, _SECONDS),
        ):
            deadline = started + (3600 if options.tiny else seconds)
            with ThreadPoolExecutor(at_once) as pool:
                running = [
                    pool.submit(_run, name, arguments, deadline, options.tiny)
                    for name, arguments in parts.items()
                    if name in options.parts or not options.parts
                ]
            outcomes += [part.result() for part in running]
    options.out.write_text(_render(outcomes))
    print(f"Wrote {options.out}", file=sys.stderr)
    return int(any(outcome.verdict == "FAILED" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
