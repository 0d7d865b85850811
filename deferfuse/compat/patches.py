"""Every change that deferfuse makes to another library. tests/compat/ checks each row."""

import enum
import functools
import importlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any


class When(enum.Enum):
    """A program that uses neither the device nor a block gets only the first three and the last."""

    IMPORT = "when deferfuse is imported, since the first use would be too late"
    UNASKED = "as early, but only where the CPU would supply a device that nobody has asked for"
    BESIDE_CUDA = "as early, but only where PyTorch can use a GPU"
    FIRST_USE = "at the first use of the device, a block or a process group"
    OPTION = "by an option, of `deferfuse check` or of a profile"
    RUN = "under `deferfuse run`"
    LIBRARY = "when the library is imported"


@dataclass(frozen=True)
class Patch:
    target: str  # module:attribute
    parameters: str | None  # the first ones of a Python function, on which the patch relies
    reason: str
    when: When = When.FIRST_USE
    versions: str = "torch>=2.11,<2.15"

    def __post_init__(self) -> None:
        TABLE.append(self)

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def name(self) -> str:
        return self.target.partition(":")[2].rpartition(".")[2]

    def owner(self, module: ModuleType | None = None) -> Any:
        """`module` stands in for the target's own, in a library that has several names."""
        module = module or importlib.import_module(self.module)
        path = self.target.partition(":")[2].rpartition(".")[0]
        return operator.attrgetter(path)(module) if path else module

    def current(self, module: ModuleType | None = None) -> Any:
        return getattr(self.owner(module), self.name)

    def replace(self, change: Callable[[Any], Any], module: ModuleType | None = None) -> None:
        setattr(self.owner(module), self.name, change(self.current(module)))

    def supply(self, value: Any) -> None:
        """Add the name, if this release lacks it."""
        if not hasattr(self.owner(), self.name):
            setattr(self.owner(), self.name, value)

    def wrap(self, function: Callable[..., Any], module: ModuleType | None = None) -> None:
        """`function` takes the original, and then the call's arguments."""
        original = self.current(module)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            return function(original, *arguments, **keywords)

        setattr(self.owner(module), self.name, wrapper)


TABLE: list[Patch] = []

# The device

ACCELERATOR = [
    Patch(f"torch._C:{name}", None, "It names any outside device, wanted or not.", When.UNASKED)
    for name in ("_accelerator_getAccelerator", "_get_accelerator")
]
MESH = Patch(
    "torch.distributed.device_mesh:DeviceMesh.__init__",
    "self, device_type",
    "It may make the default process group, before any tensor has named the device. Under "
    "`deferfuse run` it is also patched, since it compares that name as text.",
    When.UNASKED,
)
SCATTER, GATHER = (
    Patch(f"torch.nn.parallel.comm:{name}", parameters, "DataParallel calls it, and it needs CUDA.")
    for name, parameters in (
        ("scatter", "tensor, devices"),
        ("gather", "tensors, dim, destination"),
    )
)
GRAPHS = Patch(
    "torch.accelerator:Graph.__new__", "cls", "Its error does not say what to use.", When.IMPORT
)
PRINTING = Patch(
    "torch._tensor_str:_tensor_str", "self, indent", "Formatting takes a dozen ops and reads."
)
STORAGE_SLICES = Patch(
    "torch:UntypedStorage.__getitem__", "self", "A slice knows its whole only by an address."
)
BYTE_SWAPS = Patch(
    "torch:UntypedStorage._byteswap", None, "It writes through the address, whatever the device."
)
DLPACK_DEVICE = Patch("torch:Tensor.__dlpack_device__", "self", "It knows no outside device.")
DLPACK = Patch("torch:Tensor.__dlpack__", "self", "A storage is found only by its first address.")
SHARED_STORAGES = Patch(
    "torch.multiprocessing.reductions:reduce_storage",
    "storage",
    "It shares a storage's memory. The pickler is given another, which copies the device's.",
)
JAX_EXIT = Patch(
    "jax._src.api:clean_up",
    "",
    "It waits for threads that a forked child lacks, so there it is taken off `atexit`.",
    versions="jax>=0.10",
)
OPTIMIZER_STATE = Patch(
    "torch.optim:AdamW._init_group",
    "self, group",
    "Recorded, a new state's zeros would make the first step a graph of its own. This is "
    "shadowed on each optimizer that has it, for one step.",
)
CHUNKED_LOSS = Patch(
    "torch.nn:LinearCrossEntropyOptions._adjust",
    "self, num_batches, in_features, num_classes, dtype, device",
    "On a device that it does not know, it would add up a narrow loss in that narrow dtype.",
    versions="torch>=2.13,<2.15",
)
JAGGED_ATTENTION = Patch(
    "torch.nested._internal.sdpa:_select_sdp_backend",
    "query, key, value",
    "Off CUDA it would take the sequences apart, and refuse a causal call.",
)
BACKWARD = Patch(
    "torch.autograd:_engine_run_backward",
    "t_outputs",
    "Nothing else is told before a backward pass starts, or once it has freed its graph. Beside "
    "CUDA it is also patched at import, since a pass there ends in an internal assertion.",
)
PROFILER = Patch(
    "torch.autograd.profiler:_set_is_profiler_enabled",
    "enable",
    "Nothing else is told when a profile starts or ends.",
)
PROFILE_PREPARATION = Patch(
    "torch.autograd.profiler:profile._prepare_trace",
    "self",
    "It takes CUPTI, which XLA's trace of a GPU needs.",
    When.BESIDE_CUDA,
)
ATTRIBUTES = Patch(
    "torch:__getattr__",
    "name",
    "`torch.tpu` asks for the device. _deferfuse_autoload.py applies this, before any import.",
    When.BESIDE_CUDA,
)
PROFILE_START, PROFILE_STOP = (
    Patch(
        f"torch.profiler.profiler:_KinetoProfile.{method}",
        "self",
        "It tells an outside device nothing of its `experimental_config`.",
        When.OPTION,
    )
    for method in ("start_trace", "stop_trace")
)

# torch.compile

INDUCTOR = Patch(
    "torch:_TorchCompileInductorWrapper.__call__",
    "self, model_, inputs_",
    "The default backend cannot compile for the device, and a graph may be its first use.",
    When.IMPORT,
)
FAKE_KERNELS = Patch(
    "torch._subclasses.fake_impls:register_op_impl",
    "run_impl_check",
    "It is given a rule for `_grouped_mm` on the device, whose meta kernel knows only bfloat16.",
    When.IMPORT,
)

# FlexAttention

FLEX_DEVICES = Patch(
    "torch.nn.attention.flex_attention:_validate_device",
    "query, key, value",
    "It has a fixed list of devices.",
    When.LIBRARY,
)
FLEX_GRADIENTS = Patch(
    "torch._higher_order_ops.flex_attention:create_fw_bw_graph",
    "score_mod, index_values, other_buffers",
    "It would trace the gradient of a `score_mod` again at every eager call.",
    When.LIBRARY,
)

# Process groups

GROUP_PLUGINS = Patch(
    "torch.distributed:Backend._plugins",
    None,
    "If it shows any outside backend, a group such as `cpu:gloo` gets no default one.",
    When.IMPORT,
)
DDP_STREAMS = Patch(
    "torch.nn.parallel._functions:_streams",
    None,
    "With `device_ids=[local_rank]`, DDP looks in this list, which is made for one device.",
)

# deferfuse check

ITEM = Patch(
    "torch:Tensor.item", None, "A stand-in that it gives is followed to its uses.", When.OPTION
)
RENDEZVOUS = Patch(
    "torch.distributed.distributed_c10d:rendezvous",
    "url, rank, world_size",
    "It would wait for ranks that are only imagined.",
    When.OPTION,
)
NEW_GROUPS = Patch(
    "torch.distributed.distributed_c10d:_new_process_group_helper",
    "group_size, group_rank, global_ranks_in_group, backend",
    "A group of gloo's would wait for ranks that are only imagined.",
    When.OPTION,
)

# deferfuse run


def _for_scripts(target: str, parameters: str | None, reason: str) -> Patch:
    return Patch(target, parameters, reason, When.RUN)


_BY_TEXT = "It compares the device's name as text."
AUTOCAST = _for_scripts("torch:autocast.__init__", "self, device_type, dtype", _BY_TEXT)
SCALER = _for_scripts("torch.amp:GradScaler.__init__", "self, device", _BY_TEXT)
BACKEND_NAMES = _for_scripts("torch.distributed:Backend.__new__", "cls, name", _BY_TEXT)
GROUP_START = _for_scripts(
    "torch.distributed:init_process_group", "backend", "It refuses a `device_id` other than 0."
)
TENSOR_TYPES = _for_scripts("torch:Tensor.type", None, _BY_TEXT)
DEFAULT_TENSOR_TYPE = _for_scripts("torch:set_default_tensor_type", "t", _BY_TEXT)
_OF_CUDA = "It means CUDA without naming it."
IS_AUTOCASTING = _for_scripts("torch:is_autocast_enabled", None, _OF_CUDA)
AUTOCAST_DTYPE = _for_scripts("torch:get_autocast_gpu_dtype", None, _OF_CUDA)
MOVES_TO_CUDA = [
    _for_scripts(f"torch:{owner}.cuda", None, _OF_CUDA)
    for owner in ("Tensor", "UntypedStorage", "TypedStorage")
]
CUDA_NAMES = _for_scripts("torch.cuda:__all__", None, "Each name is replaced with the device's.")
_A_PROBE = "A script finds out by it whether it is on CUDA."
IS_CUDA = _for_scripts("torch:Tensor.is_cuda", None, _A_PROBE)
DEVICE_TYPE = _for_scripts("torch:device.type", None, _A_PROBE)
HAS_NCCL = _for_scripts("torch.distributed:is_nccl_available", None, _A_PROBE)
KERNEL_KEYS = _for_scripts(
    "torch._C:_dispatch_key_for_device", None, "It would register a CUDA kernel for the device."
)
ATTENTION_BACKENDS = _for_scripts(
    "torch.nn.attention:_sdpa_kernel", "backends", "A script may allow only a kernel of CUDA's."
)
_NEEDS_CUDA = "It needs real CUDA, and its own error would not say what to do."
CUDA_START = _for_scripts("torch.cuda:_lazy_init", "", _NEEDS_CUDA)
EXTENSIONS = _for_scripts("torch.utils.cpp_extension:_jit_compile", "name, sources", _NEEDS_CUDA)
TRITON_LAUNCH = Patch(
    "triton.runtime.jit:KernelInterface.__getitem__",
    "self, grid",
    _NEEDS_CUDA,
    When.RUN,
    "triton>=3",
)

PIPELINES, HAS_TF32 = (
    Patch(f"transformers.{target}", parameters, reason, When.RUN, "transformers>=5.17")
    for target, parameters, reason in (
        ("pipelines.base:Pipeline.__init__", "self, model", "It would stay on the CPU."),
        ("training_args:is_torch_tf32_available", "", "It would refuse `tf32=True`."),
    )
)

# Blocks

FOREACH_DEVICES = Patch(
    "torch.optim.optimizer:_get_foreach_kernels_supported_devices",
    "",
    "On the CPU an optimizer takes ten ops for each tensor, where a block needs ten in all.",
)
PYTHON_DISPATCH = Patch(
    "torch._ops:key_extractor",
    "tensors, key_mask",
    "`cond` and its kind dispatch in Python, and raise at a key that they have no kernel for.",
)
INDUCTOR_KERNELS = Patch(
    "torch._inductor.output_code:CompiledFxGraph.__call__",
    "self, inputs",
    "Inductor's kernels use addresses, of their inputs and of what ATen ops make for them.",
)


def _in_c(reason: str, when: When, *targets: str) -> list[Patch]:
    return [Patch(f"torch._C:{target}", None, reason, when) for target in targets]


SERIALIZERS = _in_c(
    "It reads the memory of a whole module's tensors without calling an op.",
    When.FIRST_USE,
    *("ScriptModule.save", "ScriptModule.save_to_buffer", "ScriptModule._save_for_mobile"),
    *("ScriptModule._save_to_buffer_for_mobile", "Graph._export_onnx"),
    *("ScriptFunction.save", "ScriptFunction.save_to_buffer"),
)
# record/csrc/entry_points.h guards these, by what they do with memory.
READERS = _in_c(
    "It reads memory without calling an op.",
    When.FIRST_USE,
    *("TensorBase.tolist", "Generator.set_state", "StorageBase._write_file"),
    *("StorageBase.is_shared", "StorageBase._get_filename"),
)
WRITERS = _in_c(
    "It writes memory without calling an op, or hands out a way to.",
    When.FIRST_USE,
    *("TensorBase.untyped_storage", "TensorBase.apply_", "TensorBase.map_", "TensorBase.map2_"),
    *("StorageBase.resize_", "StorageBase._set_from_file"),
    *("StorageBase.copy_", "StorageBase.fill_"),
    *("StorageBase._share_fd_cpu_", "StorageBase._share_filename_cpu_"),
)
ADDRESSES = _in_c(
    "Native code may use the address at any time, which a later block must know.",
    When.IMPORT,
    *("TensorBase.data_ptr", "TensorBase.const_data_ptr", "StorageBase.data_ptr"),
)
EXPORTERS = _in_c(
    "It shares memory with another library, which a later block must know.",
    When.IMPORT,
    *("TensorBase.numpy", "_to_dlpack", "_to_dlpack_versioned"),
)

# Libraries that have no entry point for a device

ACCELERATE = Patch(
    "accelerate.state:PartialState._prepare_backend",
    "self, cpu",
    "It has a fixed list of devices that can be distributed.",
    When.LIBRARY,
    "accelerate>=1.15",
)
ACCELERATE_STATE = Patch(
    "accelerate.state:AcceleratorState.__init__",
    "self, mixed_precision, cpu, dynamo_plugin, deepspeed_plugin, fsdp_plugin",
    "It has a fixed list of devices that can be sharded.",
    When.LIBRARY,
    "accelerate>=1.16",
)
ACCELERATE_START = Patch(
    "accelerate.accelerator:Accelerator.__init__",
    "self",
    "It refuses float16 on any device that is named tpu.",
    When.LIBRARY,
    "accelerate>=1.16",
)
TORCHAO_INT4 = Patch(
    "torchao.quantization.quant_api:_int4_weight_only_quantize_tensor",
    "weight, config",
    "Its default format needs CUDA kernels of another package, and the other asks CUDA's version.",
    When.LIBRARY,
    "torchao>=0.18",
)
HELION = Patch(
    "helion.runtime:default_pallas_launcher",
    "pallas_kernel, grid",
    "It needs private modules of TorchTPU, and there is no setting for another.",
    When.LIBRARY,
    "helion>=1.5.2,<1.6",
)
RAY_AVAILABLE, RAY_BACKEND = (
    Patch(
        f"ray.air._internal.device_manager.tpu:TPUTorchDeviceManager.{method}",
        None,
        "It imports TorchTPU's package.",
        When.LIBRARY,
        "ray>=2.61",
    )
    for method in ("is_available", "register_custom_torch_dist_backend")
)
SAFETENSORS = Patch(
    "safetensors:safe_open",
    None,
    "Its list of device names is compiled in.",
    When.LIBRARY,
    "safetensors>=0.8",
)
GROUP_TIMEOUT = Patch(
    "torch.distributed:set_timeout",
    None,
    "TorchTitan 0.3 calls it, and it came with torch 2.14.",
    When.LIBRARY,
    "torchtitan>=0.3",
)
TITAN_BACKEND = Patch(
    "torchtitan.config.configs:ParallelismConfig.__post_init__",
    "self",
    "Its default way to shard needs the FSDP of torch 2.14.",
    When.LIBRARY,
    "torchtitan>=0.3",
)
BATCHING_MEMORY = Patch(
    "transformers.generation.continuous_batching.requests:get_device_and_memory_breakdown",
    None,
    "It knows a fixed list of devices, and measures the host for any other.",
    When.LIBRARY,
    "transformers>=5.17",
)
TRAINER_CALLBACKS = Patch(
    "transformers.trainer:DEFAULT_CALLBACKS",
    None,
    "The Trainer saves the generators of a fixed list of devices.",
    When.LIBRARY,
    "transformers>=5.17",
)


def _in_vllm(target: str, parameters: str | None, reason: str) -> Patch:
    return Patch(f"vllm.{target}", parameters, reason, When.LIBRARY, "vllm>=0.32,<0.33")


VLLM_BATCHES = _in_vllm(
    "engine.arg_utils:EngineArgs.get_batch_defaults",
    "world_size",
    "Its sizes are for GPUs, and later nothing tells them from the user's own.",
)
VLLM_OPTIONS = _in_vllm(
    "engine.arg_utils:EngineArgs._check_feature_supported",
    "self",
    "A platform is shown only what became of the options.",
)
VLLM_ROUTER = _in_vllm(
    "model_executor.layers.fused_moe.router.fused_topk_router:fused_topk",
    "hidden_states, gating_output, topk, renormalize, indices_type, scoring_func",
    "It calls a CUDA kernel, and a platform has no way to give another.",
)
VLLM_GROUPS = _in_vllm(
    "distributed.parallel_state:init_model_parallel_group",
    "group_ranks",
    "It opens a queue that no step uses, and waits there for ranks that a check only imagines.",
)
VLLM_KERNELS = [
    _in_vllm(f"model_executor.{target}", None, "It refuses a platform that has no kernels listed.")
    for target in (
        "kernels.linear:choose_scaled_mm_linear_kernel",
        "layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16"
        ":choose_mp_linear_kernel",
    )
]
_QUANTIZED_LINEAR = (
    "layers.quantization.fp8:Fp8LinearMethod",
    "layers.quantization.compressed_tensors.compressed_tensors:CompressedTensorsLinearMethod",
)
_REARRANGES, _MULTIPLIES = "It rearranges weights by CUDA's kernels.", "It calls a CUDA kernel."
VLLM_QUANTIZED = [
    (
        _in_vllm(
            f"model_executor.{each}.process_weights_after_loading", "self, layer", _REARRANGES
        ),
        _in_vllm(f"model_executor.{each}.apply", "self, layer, x, bias", _MULTIPLIES),
    )
    for each in _QUANTIZED_LINEAR
]


def _in_sglang(target: str, parameters: str | None, reason: str) -> Patch:
    """SGLang's own registry of hooks applies these."""
    return Patch(f"sglang.srt.{target}", parameters, reason, When.LIBRARY, "sglang>=1.0,<1.1")


SGLANG_WORKER = _in_sglang(
    "managers.tp_worker:TpModelWorker", None, "It samples apart from the model, at any size."
)
SGLANG_RUNNER = _in_sglang(
    "model_executor.model_runner:ModelRunner", None, "It keeps the scheduler's books on the device."
)
SGLANG_EXPERTS = _in_sglang(
    "layers.moe.fused_moe_native:moe_forward_native",
    "layer, x, topk_output, moe_runner_config",
    "Its shapes follow the routing.",
)
SGLANG_SOFT_CAP = _in_sglang(
    "layers.logits_processor:fused_softcap", None, "It is a Triton kernel."
)
SGLANG_MEMORY = _in_sglang(
    "mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes",
    "self",
    "It would give the KV cache most of the host's memory.",
)
SGLANG_REQUESTS = _in_sglang(
    "managers.tokenizer_manager:TokenizerManager._validate_one_request",
    "self, obj",
    "A platform has no other way to refuse a request.",
)
SGLANG_OPTIONS = _in_sglang(
    "arg_groups.pipeline:run_resolution_pipeline",
    "server_args",
    "A platform is shown the options only after other rules have changed them.",
)
SGLANG_GRAMMARS = _in_sglang(
    "managers.schedule_batch:ScheduleBatch.grammar_needs_sync",
    "self",
    "It counts on sampling apart from the model, when the grammar has had the last token.",
)
SGLANG_NGRAM_OPTIONS = _in_sglang(
    "arg_groups.speculative_hook:_handle_ngram", "server_args", "It refuses other devices."
)
SGLANG_NGRAM_WORKER = _in_sglang(
    "speculative.spec_info:SpeculativeAlgorithm.create_worker",
    "self, server_args",
    "Its worker for n-grams verifies trees of drafts, by CUDA's kernels.",
)
SGLANG_DRAFT_PLACES = _in_sglang(
    "mem_cache.allocation:assign_req_to_token_pool_func",
    "req_pool_indices, req_to_token, start_offset, end_offset, out_cache_loc, batch_size",
    "It is a Triton kernel.",
)
_COMPRESSED = "layers.quantization.compressed_tensors.compressed_tensors:CompressedTensorsConfig"
SGLANG_CAPABILITY = _in_sglang(
    f"{_COMPRESSED}._check_scheme_supported", "self, min_capability", "It asks CUDA."
)
SGLANG_ACTIVATIONS = _in_sglang(
    f"{_COMPRESSED}.get_supported_act_dtypes", None, "CUDA's kernels lack float32, so it does too."
)
SGLANG_QUANTIZED = [
    (
        _in_sglang(f"{each}.process_weights_after_loading", "self, layer", _REARRANGES),
        _in_sglang(f"{each}.apply", "self, layer, x, bias", _MULTIPLIES),
    )
    for each in _QUANTIZED_LINEAR
]
SGLANG_PROCESS = _in_sglang(
    "managers.scheduler:Scheduler.__init__",
    "self",
    "A rank must know its chip before anything opens the device.",
)


def _in_lightning(method: str, reason: str, *classes: str) -> list[Patch]:
    """The same method of the Trainer's class and of Fabric's."""
    targets = (f"lightning.{each}.{method}" for each in classes)
    return [Patch(each, "", reason, When.LIBRARY, "lightning>=2.6") for each in targets]


_CONNECTORS = (
    "pytorch.trainer.connectors.accelerator_connector:_AcceleratorConnector",
    "fabric.connector:_Connector",
)
LIGHTNING_ACCELERATOR = _in_lightning(
    "_choose_auto_accelerator", "It looks only for its own accelerators.", *_CONNECTORS
)
LIGHTNING_STRATEGY = _in_lightning("_choose_strategy", "To it, `tpu` is PyTorch/XLA.", *_CONNECTORS)
LIGHTNING_PRECISION = _in_lightning(
    "_check_and_init_precision", "It autocasts on the CPU or on CUDA.", *_CONNECTORS
)
_ON_A_STREAM = "With ids, it builds the DDP module on a CUDA stream."
LIGHTNING_DEVICE_IDS = [
    *_in_lightning("determine_ddp_device_ids", _ON_A_STREAM, "pytorch.strategies:DDPStrategy"),
    *_in_lightning("_determine_ddp_device_ids", _ON_A_STREAM, "fabric.strategies:DDPStrategy"),
]
