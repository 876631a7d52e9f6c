"""One optimiser step through DeepSpeed, and its state in a form that no partitioning affects."""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.cluster import environment
from crossreel.core.inference.saved_model import BACKBONE, learned_names
from crossreel.core.models import casts
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.compute.world import World
from crossreel.trainers.engine.config import OptimizerConfig, RunConfig
from crossreel.trainers.engine.schedule import Rates

Losses = Callable[[Any, Any], dict[str, Tensor]]
_ADAPTER_RATE_FACTOR = 10
_ADAM_STATE = ("exp_avg", "exp_avg_sq")


def _import_deepspeed(device: torch.device) -> Any:
    accelerator = {"DS_ACCELERATOR": os.environ.get("DS_ACCELERATOR", device.type)}
    with redirect_stdout(sys.stderr), environment.variables(accelerator):  # read once, on import
        import deepspeed
    # Or it compiles a shared-memory extension, which takes a minute and a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    return deepspeed


class Objective(nn.Module):
    """The model and its losses as one module. Autocast lives here: DeepSpeed turns an outer one
    off, and its own would reduce gradients in bf16."""

    def __init__(self, model: nn.Module, losses: Losses, config: RunConfig, world: World) -> None:
        super().__init__()
        self.model, self.device = model, world.device
        self.bf16 = hardware.uses_bf16(config.engine.precision, world.device)
        self.losses = losses
        # ZeRO sends each gradient off as it appears, and a compiled step fuses its own casts.
        together = self.bf16 and not (config.engine.zero or config.engine.compile)
        self.linears = casts.linear_layers(model) if together and self.device.type == "cuda" else []
        if config.engine.compile:
            # A replayed graph overwrites its outputs, the gradients that accumulation adds to.
            replay = world.device.type == "cuda" and config.engine.accumulation == 1
            self.losses = torch.compile(losses, mode="reduce-overhead" if replay else None)

    def forward(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with (
            casts.cast_together(self.linears, torch.bfloat16),
            hardware.autocast(self.device, self.bf16),
        ):
            terms = self.losses(self.model, batch)
        total = torch.stack(list(terms.values())).sum()
        return total, {name: term.detach() for name, term in terms.items()}


class Engine:
    def __init__(
        self,
        model: nn.Module,
        trains: str | tuple[str, ...],
        losses: Losses,
        config: RunConfig,
        world: World,
    ) -> None:
        self.world, self.zero = world, config.engine.zero or 0
        self.model = model.to(world.device).train()
        state, self.trained = model.state_dict(), {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and name.startswith(trains):
                self.trained[name] = parameter
        # Weights that other phases train are copied before ZeRO 3 partitions them.
        buffers = dict(model.named_buffers())
        self._others = {
            name: buffers[name] if name in buffers else state[name].clone()
            for name in learned_names(model)
            if name not in self.trained
        }
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in self.trained)

        groups = _parameter_groups(self.trained, config.optimizer)
        self._rate_of = [(group.pop("part"), group.pop("factor")) for group in groups]
        self.adam = torch.optim.Adam(
            groups,
            config.optimizer.lr,
            eps=config.optimizer.epsilon,
            decoupled_weight_decay=config.optimizer.name == "adamw",
            fused=True,
        )
        if self.zero == 0:  # DeepSpeed's own exchange makes a launch for each parameter
            self.adam.register_step_pre_hook(lambda *_: world.sum_gradients(self.trained.values()))
        if self.zero == 0 and config.optimizer.clip:
            # DeepSpeed's own makes two launches a parameter, and waits for the device.
            self.adam.register_step_pre_hook(lambda *_: self._clip(config.optimizer.clip))
        self._deepspeed = _import_deepspeed(world.device)
        # Its own copy of the group would not notice a cut link, and would outlive the run.
        self._deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
        self._linear = F.linear
        with redirect_stdout(sys.stderr):
            self._engine, *_ = self._deepspeed.initialize(
                model=Objective(model, losses, config, world),
                optimizer=self.adam,
                config=_deepspeed_config(config),
            )
        self._engine.enable_backward_allreduce = self.zero > 0

    def _clip(self, largest_norm: float) -> None:
        nn.utils.clip_grad_norm_(self.trained.values(), largest_norm, foreach=True)

    def step(self, batches: Sequence[Any], rates: Rates) -> dict[str, Tensor]:
        """Update the weights. Returns this worker's part of each loss term, still on the device."""
        groups = self._engine.optimizer.param_groups
        for group, (part, factor) in zip(groups, self._rate_of, strict=True):
            group["lr"] = factor * getattr(rates, part)
        totals: dict[str, Tensor] = {}
        for batch in batches:
            loss, terms = self._engine(batch)
            # The parts are meant to be summed, and ZeRO averages over workers.
            loss = loss * self.world.size if self.zero else loss
            self._engine.backward(loss, scale_wrt_gas=False)
            self._engine.step()
            totals = {name: totals[name] + terms[name] for name in terms} if totals else terms
        if self.zero in (1, 2) and self._engine.global_steps == 1:
            # DeepSpeed links Adam's state to the parameters when only the first group has any.
            self._engine.optimizer._relink_hp_params_optimizer_state()
        return totals

    def weights(self) -> dict[str, Tensor]:
        """Whole weights and buffers. All workers must call this together."""
        whole = self._deepspeed.utils.safe_get_full_fp32_param
        return self._others | {
            name: (whole(parameter) if self.zero == 3 else parameter).detach()
            for name, parameter in self.trained.items()
        }

    def optimizer_state(self) -> dict[str, Tensor]:
        """Adam's whole state. All workers must call this together."""
        whole = self._deepspeed.utils.safe_get_full_optimizer_state
        return {
            f"{key}/{name}": whole(parameter, key) if self.zero else self.adam.state[parameter][key]
            for name, parameter in self.trained.items()
            for key in _ADAM_STATE
        }

    def restore(
        self, optimizer_state: Mapping[str, Tensor], steps: int, batches: Sequence[Any]
    ) -> None:
        """Load Adam's state. It exists only after a step, so take one at rate zero."""
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        self.step(batches, Rates(0.0, 0.0))
        self.model.load_state_dict(buffers, strict=False)
        for state in self.adam.state.values():
            if "step" in state:
                state["step"].fill_(steps)
        for name, parameter in self.trained.items():
            for key in _ADAM_STATE:
                self._set_state(
                    parameter, key, optimizer_state[f"{key}/{name}"].to(self.world.device)
                )

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        if self.zero == 0:
            self.adam.state[parameter][key].copy_(value)
        elif self.zero < 3:
            self._deepspeed.utils.safe_set_full_optimizer_state(parameter, value, key)
        else:  # the call above fails when the size is no multiple of the worker count
            padded = F.pad(value.flatten(), (0, -value.numel() % self.world.size))
            part = padded.view(self.world.size, -1)[self.world.rank]
            self._deepspeed.utils.safe_set_local_optimizer_state(parameter, part, key)

    def close(self) -> None:
        self._engine.destroy()
        F.linear = self._linear  # ZeRO 3 replaces it for the whole process


def _parameter_groups(
    trained: Mapping[str, nn.Parameter], config: OptimizerConfig
) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for name, parameter in trained.items():
        is_backbone = name.startswith(BACKBONE) and config.backbone_lr is not None
        factor = _ADAPTER_RATE_FACTOR if is_backbone and "lora_" in name else 1
        is_spared = parameter.ndim < 2 or "bias" in name.rpartition(".")[2]
        decay = config.weight_decay if config.decay_all or not is_spared else 0.0
        groups["backbone" if is_backbone else "head", factor, decay].append(parameter)
    return [
        {"params": parameters, "part": part, "factor": factor, "weight_decay": decay}
        for (part, factor, decay), parameters in groups.items()
    ]


def _deepspeed_config(config: RunConfig) -> dict[str, Any]:
    bucket = 1 << 24  # elements; the default would set 2 GB aside
    return {
        "train_micro_batch_size_per_gpu": 1,  # used only for DeepSpeed's own counters
        "gradient_accumulation_steps": config.engine.accumulation,
        "gradient_clipping": config.optimizer.clip if config.engine.zero else 0,
        "zero_optimization": {
            "stage": config.engine.zero or 0,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
        },
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU in every step
    }
