"""Compile every launch configuration for one GPU architecture, with no GPU, and print its needs.

A script, because a process that has loaded Triton's interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from crossreel.kernels.gcn import in_triton as gcn_triton
from crossreel.kernels.gru import in_triton as gru_triton
from crossreel.kernels.jaccard import in_triton as jaccard_triton
from crossreel.kernels.prompt_attention import in_triton as prompt_attention_triton

TYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def configurations():
    """(kernel, element type, types of the other pointers, settings, whether it multiplies)."""
    yield from attention_configurations()
    yield from gcn_configurations()
    wide = dict.fromkeys(["Bias", "Out", "Kept", "Totals", "Slopes", "Update"], "fp32")
    for dtype, kernel in product(
        [torch.float32, torch.bfloat16], [gru_triton.states_kernel, gru_triton.carry_back_kernel]
    ):
        yield kernel, dtype, wide | {"offsets": "i32"}, gru_triton.launch_config(dtype), True
    for outputs, kernel in product([1, 1 << 30], ["min_sums_kernel", "step_sums_kernel"]):
        settings = jaccard_triton.launch_config(outputs)
        yield getattr(jaccard_triton, kernel), torch.float32, {}, settings, False


def gcn_configurations():
    module = gcn_triton
    wide = dict.fromkeys(["Sums", "DSums", "Roots", "Pulls", "Parts"], "fp32")
    for dtype in (torch.float32, torch.bfloat16):
        rows = ["unit_rows", "scale_by_degree", "degree_gradient", "feature_gradient"]
        for name, width in product(rows, [528, 1056, 8288] if dtype.itemsize == 2 else [1056]):
            yield getattr(module, f"{name}_kernel"), dtype, wide, module.row_config(width), False
        for gated in (False, True):
            for kernel, extra in (
                (module.pool_kernel, {"SPLIT": 1024}),
                (module.spread_kernel, {"RELU": not gated}),
                (module.factor_gradient_kernel, module.matmul_config(dtype, matmuls=2)),
            ):
                yield (
                    kernel,
                    dtype,
                    wide,
                    {"GATED": gated, **module.matmul_config(dtype), **extra},
                    True,
                )


def attention_configurations():
    module = prompt_attention_triton
    others = {"LogSum": "fp32", "frame_offsets": "i32", "prompt_offsets": "i32"}
    # fp16 takes bf16's configurations, and the modes differ only by loops that are left out.
    cases = [
        (*pair, True, True) for pair in product([torch.float32, torch.bfloat16], [16, 32, 64, 128])
    ]
    cases += [(torch.bfloat16, 32, True, False), (torch.bfloat16, 32, False, True)]
    cases += [(torch.float16, 64, True, True)]
    for (dtype, width, frames, prompts), kernel in product(
        cases, [module.forward_kernel, module.backward_kernel]
    ):
        settings = {"FRAME_KEYS": frames, "PROMPT_KEYS": prompts, "WIDTH": width}
        yield kernel, dtype, others, settings | module.launch_config(dtype, width), True


def measure(architecture, kernel, dtype, others, settings, multiplies):
    options = {name: settings.pop(name) for name in ("num_warps", "num_stages") if name in settings}
    signature, aligned = {}, {}
    for position, parameter in enumerate(kernel.params):
        name, annotation = parameter.name, kernel.fn.__annotations__[parameter.name]
        if name in settings:
            signature[name] = "constexpr"
            continue
        scalar = {int: "i32", float: "fp32"}.get(annotation)
        signature[name] = scalar or "*" + others.get(name, TYPE_NAMES[dtype])
        if not scalar or name.endswith(("stride", "width")):
            aligned[position,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, settings, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": f"{kernel.fn.__module__.split('.')[-1]}.{kernel.__name__} {dtype} {settings}",
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "multiplies": multiplies,
        "half": dtype.itemsize == 2,
        "mma": "mma.sync" in compiled.asm["ptx"],
        "wgmma": "wgmma.mma_async" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    for configuration in configurations():
        print(json.dumps(measure(int(sys.argv[1]), *configuration)), flush=True)
