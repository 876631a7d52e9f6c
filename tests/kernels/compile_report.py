"""Compile the kernels for one GPU architecture, with no GPU, and print what each needs.

The operations are called as the models call them, and Triton's own launcher specialises and
compiles each launch against a stub driver. A script, because a process that has loaded Triton's
interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from crossreel.kernels.gcn import Graph
from crossreel.kernels.gru import bidirectional_gru
from crossreel.kernels.jaccard import jaccard
from crossreel.kernels.prompt_attention import prompt_attention

OFFSETS = torch.tensor([0, 32], dtype=torch.int32)


def calls():
    """Each output, of inputs whose values do not matter."""

    def rows(dtype, *shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    fp32, bf16 = types = torch.float32, torch.bfloat16
    # fp16 takes bf16's configurations, and the modes differ only by loops that are left out.
    cases = [(*pair, True, True) for pair in product(types, [32, 64, 128])]
    for dtype, width, *has in [*cases, (bf16, 16, True, False), (bf16, 32, False, True)]:
        query = rows(dtype, 32, 4, width)
        frames, prompts = ((query, query) if own else None for own in has)
        yield prompt_attention(query, OFFSETS, frames, OFFSETS, prompts, "triton")
    for dtype, width in [(fp32, 1024), (bf16, 512), (bf16, 1024), (bf16, 8192)]:
        graph = Graph(rows(dtype, 32, width), torch.zeros(32, 21), 0.5, backend="triton")
        yield graph.aggregate(graph.aggregate(rows(dtype, 32, 512), relu=True))
    for dtype in types:
        parts = rows(dtype, 32, 2, 768), rows(dtype, 2, 768, 256), rows(fp32, 2, 768)
        yield bidirectional_gru(*parts, OFFSETS, "triton")
    for count in (128, 2048):
        yield jaccard(rows(fp32, count, 512), rows(fp32, count, 512), "triton")


def needs(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    matmul = re.search(r"tt\.dot .*: tensor<(\d+)x\d+x(\w+)>", compiled.asm["ttir"])
    return {
        "name": f"{compiled.name} {list(compiled.src.constants.values())}",
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "multiplies": bool(matmul),
        "suits_wgmma": bool(matmul) and int(matmul[1]) >= 64 and matmul[2] == "bf16",
        "mma": "mma.sync" in compiled.asm["ptx"],
        "wgmma": "wgmma.mma_async" in compiled.asm["ptx"],
    }


def main(architecture):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch, kernels = JITFunction.run, {}

    def only_compile(kernel, *arguments, **options):
        compiled = launch(kernel, *arguments, **options | {"warmup": True})
        kernels[compiled.hash] = compiled

    JITFunction.run = only_compile
    for output in calls():
        output.sum().backward()
    for compiled in kernels.values():
        print(json.dumps(needs(compiled)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
