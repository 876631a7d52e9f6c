"""One training step of each model, in the paper's recipe, on a batch that is already loaded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import shapes
from benchmarks.baselines import dual_encoding as padded_dual
from benchmarks.baselines import icca as dense
from benchmarks.baselines import vmrnet as padded_vmrnet
from benchmarks.measure import Bench, Row, require_agreement, stepper
from crossreel.core.models.dual_encoding import config as dual_config
from crossreel.core.models.dual_encoding import losses as dual_losses
from crossreel.core.models.dual_encoding.model import DualEncoder, Packer
from crossreel.core.models.icca import config as icca_config
from crossreel.core.models.icca import losses as icca_losses
from crossreel.core.models.icca import model as icca_model
from crossreel.core.models.moments import Pair, Widths
from crossreel.core.models.vmrnet import config as vmrnet_config
from crossreel.core.models.vmrnet.inputs import collate
from crossreel.core.models.vmrnet.paper import losses as vmrnet_losses
from crossreel.core.models.vmrnet.paper.model import PaperNet
from crossreel.core.runtime import settings
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.runtime.compute.world import World
from crossreel.core.types import Query, Share

CONFIGS = Path(__file__).parents[2] / "configs"
Losses = Callable[[], dict[str, Tensor]]


def recipe(name: str, section: str, config_type: type[settings.Config]) -> settings.Config:
    flat = settings.read_yaml(CONFIGS / f"{name}.yaml")
    own = {
        key.removeprefix(f"{section}."): value
        for key, value in flat.items()
        if key.startswith(f"{section}.")
    }
    return settings.build(config_type, [(name, own)], "benchmarks")


def check_losses(bench: Bench, models: Sequence[nn.Module], ours: Losses, baseline: Losses) -> None:
    """With dropout off, both give the same terms in fp32, and the same total as they are timed."""
    rates = {m: m.p for model in models for m in model.modules() if isinstance(m, nn.Dropout)}
    for module in rates:
        module.p = 0.0
    with torch.no_grad():
        first, second = ours(), baseline()
        require_agreement([first[name] for name in second], second.values(), 5e-3)
        with bench.autocast():
            totals = [torch.stack(list(side().values())).sum() for side in (ours, baseline)]
        require_agreement(totals[:1], totals[1:], max(bench.tolerance, 5e-3))
    for module, rate in rates.items():
        module.p = rate


def _step_rows(
    bench: Bench,
    name: str,
    ours: tuple[nn.Module, Losses],
    baseline: tuple[nn.Module, Losses],
    against: str,
) -> Iterator[Row]:
    check_losses(bench, [ours[0], baseline[0]], ours[1], baseline[1])
    work = {"ours": stepper(bench, *ours), against: stepper(bench, *baseline)}
    if not bench.has_gpu_rows:
        yield bench.race(name, work)
        return
    torch.compiler.reset()
    work["ours, compiled"] = stepper(
        bench, ours[0], bench.compiled(ours[1], mode="reduce-overhead")
    )
    work["compiled"] = stepper(bench, baseline[0], bench.compiled(baseline[1]))
    seconds = bench.seconds(work)
    yield bench.row(
        f"{name}, neither compiled", {"ours": seconds["ours"], against: seconds[against]}
    )
    yield bench.row(name, {"ours": seconds["ours, compiled"], against: seconds[against]}, 4)
    yield bench.row(
        f"{name}, both compiled",
        {"ours": seconds["ours, compiled"], f"{against}, compiled": seconds["compiled"]},
        2,
    )


def vmrnet_case(
    bench: Bench, data_set: str
) -> tuple[PaperNet, Losses, dict[str, Tensor], list[int]]:
    config = recipe("vmrnet_qvhighlights", "model", vmrnet_config.ModelConfig)
    model = PaperNet(config, Widths(512, 768, 512, bank=1)).to(bench.device)
    rng, lengths = (
        np.random.default_rng(0),
        sorted(shapes.frame_counts(data_set, 2 if bench.tiny else 32)),
    )

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(np.float16)

    pairs = [
        Pair(
            {"embedding": normal(n, 512) / 23, "taps": normal(n, 1, 768)},
            {"embedding": normal(512), "tokens": normal(int(rng.integers(8, 20)), 512)},
        )
        for n in lengths
    ]
    targets = [
        vmrnet_losses.sample_targets(model.head, Query(0, "", "", [(n / 4, n / 2)]), n, n, 1)
        for n in lengths
    ]
    inputs = collate(pairs, config, few_shapes=bench.on_gpu)
    packed = vmrnet_losses.collate_targets(
        targets, len(inputs.videos.owner), 1 / len(lengths), 1 / sum(lengths)
    )
    padded = padded_vmrnet.collate(
        [
            {
                "embedding": p.video["embedding"],
                "tap": p.video["taps"][:, 0],
                "tokens": p.text["tokens"],
                **own,
            }
            for p, own in zip(pairs, targets, strict=True)
        ]
    )
    inputs, packed = move((inputs, packed), bench.device)
    ours = partial(
        model.losses,
        inputs,
        packed,
        vmrnet_config.LossConfig(),
    )
    return model, ours, move(padded, bench.device), lengths


def vmrnet_step(bench: Bench) -> Iterator[Row]:
    for data_set in ("qvhighlights", "charades"):
        model, ours, padded, _ = vmrnet_case(bench, data_set)
        plain = padded_vmrnet.PaddedVMRNet(model)
        baseline = plain, partial(plain.losses, padded, vmrnet_config.LossConfig())
        yield from _step_rows(
            bench, f"VMRNet step, {data_set}", (model, ours), baseline, "padded SDPA"
        )


def vmrnet_utilisation(bench: Bench) -> Iterator[Row]:
    """The step's time, against what its matrix products would take at the machine's best rate."""
    yield _utilisation(bench)
    if bench.bf16 and not bench.on_gpu:
        yield _utilisation(replace(bench, bf16=False))


def _utilisation(bench: Bench) -> Row:
    model, ours, _, lengths = vmrnet_case(bench, "qvhighlights")
    side = 64 if bench.tiny else 8192 if bench.on_gpu else 2048
    square = torch.randn(side, side, device=bench.device, dtype=bench.dtype)
    seconds = bench.seconds(
        {"ours": stepper(bench, model, ours), "product": lambda: square @ square}
    )
    ideal = model.flops(torch.tensor(lengths)) / (2 * side**3 / seconds["product"])
    return bench.row(
        f"VMRNet step, share of peak in {bench.precision}",
        {"ours": seconds["ours"], "the large matrix-product rate": ideal},
        0.8,
    )


def icca_step(bench: Bench) -> Iterator[Row]:
    samples = 16 if bench.tiny else 1024
    config, weights = (
        recipe("icca_nus_wide", "model", icca_config.ModelConfig),
        recipe("icca_nus_wide", "loss", icca_config.LossConfig),
    )
    model = icca_model.ICCA(config, icca_config.Widths(4096, 1000, 21, False)).to(bench.device)
    everyone, features = (
        np.arange(samples),
        [torch.rand(samples, n) for n in (4096, 1000)],
    )
    batch = icca_model.collate(
        features[0],
        features[1],
        shapes.multi_labels(samples),
        Share(everyone, everyone, [everyone]),
        0,
    )
    batch = move(batch, bench.device)
    ours = partial(icca_losses.teacher_losses, model, batch, weights, World(device=bench.device))
    baseline = partial(dense.teacher_losses, model, batch, weights)
    yield from _step_rows(
        bench,
        f"ICCA teacher step, batch {samples}",
        (model.teacher, ours),
        (model.teacher, baseline),
        "dense graph",
    )


def dual_encoding_step(bench: Bench) -> Iterator[Row]:
    samples, rng = 4 if bench.tiny else 128, np.random.default_rng(0)
    config = recipe("dual_encoding_msrvtt", "model", dual_config.ModelConfig)
    if bench.tiny:
        config.gru = config.filters = config.latent = 16
    words = [f"w{number}" for number in range(7800)]
    lexicon = dual_config.Lexicon(512, words, words[:512], bank=1)
    model, packer = (
        DualEncoder(config, lexicon).to(bench.device),
        Packer(config, lexicon, bench.on_gpu),
    )
    frames, lengths = shapes.msrvtt_lengths(samples, rng)
    batch: Any = dual_losses.Batch(
        packer.videos([rng.normal(size=(n, 512)).astype(np.float16) for n in frames]),
        packer.texts([" ".join(rng.choice(words[:2000], n)) for n in lengths]),
        None,
        (torch.rand(samples, 512) < 0.02).float(),
        torch.full((samples, 1), 1 / samples),
        torch.zeros(samples, 1, dtype=torch.bool),
        torch.ones(samples, dtype=torch.bool),
        torch.zeros(samples, dtype=torch.bool),
        ~torch.eye(samples, dtype=torch.bool),
    )
    batch = move(batch, bench.device)
    ours = partial(dual_losses.losses, model, batch, World(device=bench.device))
    plain = padded_dual.with_pytorchs_gru(model)
    baseline = partial(
        padded_dual.losses,
        plain,
        padded_dual.pad(batch.videos),
        padded_dual.pad(batch.texts),
        batch,
    )
    yield from _step_rows(
        bench, "Dual Encoding step", (model, ours), (plain, baseline), "padded, broadcast Jaccard"
    )
