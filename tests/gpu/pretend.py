"""A pretend GPU, for a CPU build of PyTorch. `install` changes the whole process, for good.

Tensors say `cuda:0`, so the product takes its GPU branches and autocast applies CUDA's rules. Their
memory is the host's, and each operation runs its CPU kernel. It refuses what a GPU would refuse,
and notes each launch, wait and collective. It shows nothing about speed.
"""

import ctypes
import importlib
import threading
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils.checkpoint import DefaultDeviceType

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
_ALLOCATE = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "resize_"}
_RESHAPE = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size", "set_"}
_INDEX = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COLLECTIVES = [
    "allreduce", "allreduce_coalesced", "broadcast", "reduce", "allgather", "_allgather_base",
    "all_gather_single", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
]  # fmt: skip
_here, _kept = threading.local(), SimpleNamespace(host_groups=[])


@contextmanager
def counting():
    """What this thread asks of the GPU in the block, as {(kind, name): times}. An operation is one
    launch, though a GPU splits a few in two."""
    _here.counts = Counter()
    try:
        yield _here.counts
    finally:
        _here.counts = None


def _note(kind, name):
    if getattr(_here, "counts", None) is not None:
        _here.counts[kind, name] += 1


def install(library):
    """`library` is pretend.cpp, loaded before PyTorch was, which looks for a GPU only once."""
    _kept.relabel = library.relabel
    _kept.relabel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_bool]
    with warnings.catch_warnings(action="ignore"):  # of overriding kernels
        _install_operations()
    _install_runtime()
    _install_nccl()
    _install_triton()


def _alias(tensor, on_gpu):
    alias = torch.empty(0, device="cpu")
    _kept.relabel(alias._cdata, tensor._cdata, on_gpu)
    return alias


def _on_host(values):
    return _map(lambda tensor: _alias(tensor, False) if tensor.is_cuda else tensor, values)


def _tensors(values):
    found = []
    _map(found.append, values)
    return found


def _map(function, values):
    """Over the tensors among an operation's arguments. PyTorch's `tree_map` is slower."""
    if isinstance(values, torch.Tensor):
        return function(values)
    if type(values) in (list, tuple):
        return type(values)([_map(function, value) for value in values])
    if type(values) is dict:
        return {key: _map(function, value) for key, value in values.items()}
    return values


def _waits(op, name, args, kwargs):
    """Whether the host would wait for the GPU's queue."""
    if name == "copy_":
        return args[0].device != args[1].device and not (args[2:] and args[2])
    if name == "_to_copy":
        moves = (kwargs.get("device") or args[0].device).type != args[0].device.type
        return moves and not kwargs.get("non_blocking")
    if name in _INDEX:
        return any(index.is_cpu or index.dtype == torch.bool for index in _tensors(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


def _run(op, *args, **kwargs):
    name, given = op.overloadpacket.__name__, _tensors((args, kwargs))
    must_agree = _tensors((args[0], args[2:])) if name in _INDEX else given
    if name not in ("copy_", "_to_copy") and not name.endswith("_like") and "new_" not in name:
        on_cpu = [t for t in must_agree if t.is_cpu and (t.ndim or name == "stack")]
        if on_cpu:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if _waits(op, name, args, kwargs):
        _note("wait", name)
    elif not (op.is_view or torch.Tag.inplace_view in op.tags or name in _ALLOCATE | _RESHAPE):
        _note("launch", name)

    stays = (kwargs.get("device") or GPU).type == "cuda"
    if "device" in kwargs:
        kwargs |= {"device": torch.device("cpu"), "pin_memory": None}
    if name == "_to_copy":
        kwargs["non_blocking"] = False  # or it would ask for pinned memory
    host_args, host_kwargs = _on_host((args, kwargs))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = op(*host_args, **host_kwargs)
    if not op._schema.is_mutable:
        return _map(lambda t: _alias(t, True), result) if stays else result
    written = dict(zip(map(id, _tensors((host_args, host_kwargs))), given, strict=True))

    def hand_back(tensor):
        if id(tensor) not in written:
            return _alias(tensor, True)
        own = written[id(tensor)]
        if own.is_cuda and (torch.Tag.inplace_view in op.tags or own.shape != tensor.shape):
            _kept.relabel(own._cdata, tensor._cdata, True)
        return own

    return _map(hand_back, result)


def _install_operations():
    _kept.operations = torch.library.Library("aten", "IMPL")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    keys = "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for full in torch._C._dispatch_get_all_op_names():
        if full.startswith("aten::") and any(has(full, key) for key in keys):
            name, _, overload = full.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, name), overload or "default")
            if not has(full, "CompositeImplicitAutograd"):
                _kept.operations.impl(op, partial(_run, op), "CUDA")
    torch.autograd.set_multithreading_enabled(False)  # so that the backward pass is counted


class _Stream:
    """A stream, or an event on one."""

    device, cuda_stream = GPU, 0

    def __init__(self, *arguments, **options):
        pass

    def synchronize(self):
        _note("wait", "synchronize")

    def query(self):
        return True

    wait_stream = wait_event = wait = record = __init__


def _install_runtime():
    properties = SimpleNamespace(name="Pretend", major=9, minor=0, total_memory=80 << 30)
    answers = {
        "is_available": True, "device_count": 1, "current_device": 0, "is_bf16_supported": True,
        "get_device_name": properties.name, "get_device_properties": properties,
        "get_device_capability": (9, 0), "mem_get_info": (80 << 30, 80 << 30),
        "is_current_stream_capturing": False, "stream": nullcontext(), "device": nullcontext(),
        "current_stream": _Stream(), "default_stream": _Stream(), "memory_stats": {},
    }  # fmt: skip
    answers |= dict.fromkeys(
        ["_lazy_init", "set_device", "manual_seed", "manual_seed_all", "empty_cache",
         "reset_peak_memory_stats"]
    )  # fmt: skip
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    torch.cuda.Stream = torch.cuda.Event = _Stream
    torch.cuda.synchronize = lambda *_: _Stream().synchronize()
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    torch.accelerator.is_available = lambda: False  # its streams are PyTorch's own C++ ones
    DefaultDeviceType.set_device_type("cuda")
    torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    torch.Tensor.record_stream = lambda *_: None


class _HostWork:
    """A call between hosts. It blocks, unless the GPU was given work since it began."""

    def __init__(self, name, work):
        self.name, self.work, self.began = name, work, self._launches()

    def _launches(self):
        counts = getattr(_here, "counts", None) or {}
        return sum(times for (kind, _), times in counts.items() if kind == "launch")

    def wait(self):
        if self._launches() == self.began:
            _note("wait", f"Gloo's {self.name}")
        return self.work.wait()


def _install_nccl():
    """Gloo carries the data. A group that was asked for as NCCL takes only GPU tensors."""
    init, new_group = dist.init_process_group, dist.new_group

    def init_process_group(backend, *args, device_id=None, **kwargs):
        assert backend == "nccl"
        init("gloo", *args, **kwargs)

    def group(*args, backend=None, **kwargs):
        made = new_group(*args, backend="gloo", **kwargs)
        _kept.host_groups += [made] * (backend == "gloo")
        return made

    def collective(name, real):
        def call(group, *args, **kwargs):
            is_nccl = group not in _kept.host_groups
            if is_nccl and not all(tensor.is_cuda for tensor in _tensors(args)):
                raise RuntimeError(f"NCCL's {name} was given a CPU tensor")
            work = real(group, *_on_host(args), **kwargs)
            if is_nccl:
                _note("collective", name)
                return work
            return _HostWork(name, work)

        return call

    dist.init_process_group, dist.new_group = init_process_group, group
    dist.get_backend = lambda group=None: "gloo" if group in _kept.host_groups else "nccl"
    for name in filter(partial(hasattr, dist.ProcessGroup), _COLLECTIVES):
        setattr(dist.ProcessGroup, name, collective(name, getattr(dist.ProcessGroup, name)))


def _install_triton():
    """Each step prepares and launches its kernels as usual. The launch is only noted, and the
    step's definition then fills the outputs."""
    from triton.runtime.jit import JITFunction

    from tests.gpu import gcn_steps

    def launch(kernel, *args, grid, warmup, **kwargs):
        if not all(tensor.is_cuda for tensor in _tensors((args, kwargs))):
            raise ValueError(f"{kernel.__name__} was given a CPU tensor")
        _note("launch", kernel.__name__)

    def with_values(launching, defined):
        def step(*arguments):
            launching(*arguments)
            defined(*_on_host(arguments))

        return step

    JITFunction.run = launch
    steps = {
        "prompt_attention": ["forward", "backward"], "gru": ["states", "carry_back"],
        "jaccard": ["min_sums", "step_sums"], "gcn": gcn_steps.__all__,
    }  # fmt: skip
    for operation, names in steps.items():
        folder = f"crossreel.kernels.{operation}"
        kernels = importlib.import_module(f"{folder}.in_triton")
        plain = gcn_steps if operation == "gcn" else importlib.import_module(f"{folder}.in_torch")
        for name in names:
            setattr(kernels, name, with_values(getattr(kernels, name), getattr(plain, name)))
