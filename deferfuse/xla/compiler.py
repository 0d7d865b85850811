"""Builds StableHLO with JAX, and compiles, stores and launches it through PjRt."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir

from deferfuse.graph.arrays import ArrayType
from deferfuse.xla import buffers, client, cluster, cpu_backend, sparse_cores, tpu_backend

Module = Any
Options = Mapping[str, bool | int | str]

_OPTIONS = {"cpu": cpu_backend.OPTIONS, "tpu": tpu_backend.OPTIONS}
_LOWERING_PARAMETERS = {
    "cpu": cpu_backend.LOWERING_PARAMETERS,
    "tpu": tpu_backend.LOWERING_PARAMETERS,
}
_consume = _jax.ExecuteResults.consume_with_handlers


def default_options() -> Options:
    # XLA would otherwise drop a cast to bfloat16 and back, so fused results would round otherwise.
    options = {"xla_allow_excess_precision": False}
    return {**options, **_OPTIONS.get(client.platform(), {})}


def lower(
    function: Callable[..., Any], arguments: Sequence[ArrayType], donations: Mapping[int, int]
) -> Module:
    """Trace `function`. `donations` gives the output that reuses each donated argument."""
    with (
        jax.enable_x64(True),
        jax.default_device(client.device()),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        specifications = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arguments]
        traced = jax.jit(function, keep_unused=True).trace(*specifications)
        parameters = _LOWERING_PARAMETERS.get(client.platform())
        module: Module = traced.lower(_private_parameters=parameters).compiler_ir()
    if client.platform() == "tpu":
        sparse_cores.unmark_refused(module)
    if donations:
        _mark_donations(module, donations)
    return module


def _mark_donations(module: Module, donations: Mapping[int, int]) -> None:
    # jit would pair donors with outputs by shape alone, and so swap equal-sized parameters around.
    with module.context:
        main: Any = ir.SymbolTable(module.operation)["main"]
        attributes = [{named.name: named.attr for named in each} for each in main.arg_attrs]
        for argument, output in donations.items():
            attributes[argument]["tf.aliasing_output"] = ir.IntegerAttr.get(
                ir.IntegerType.get_signless(32), output
            )
        main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in attributes])


def _placement(options: Options, ranks: Sequence[int]) -> tuple[Any, Any]:
    """The devices to load on, and the options. These outrank what a stored executable says."""
    devices, backend = cluster.devices_of(ranks), client.device().client
    if client.platform() == "cuda":
        # XLA would share the tuning among all processes, and wait for those that never compile.
        options = {**options, "xla_gpu_shard_autotuning": False}
    return xla_client.DeviceList(tuple(devices)), compiler.get_compile_options(
        num_replicas=len(devices),
        num_partitions=1,
        device_assignment=np.array([[device] for device in devices]),
        env_options_overrides=dict(options),  # type: ignore[arg-type]
        detailed_logging=False,
        backend=backend,
    )


def _check_fit(loaded: Any) -> None:
    """A launch that fails for want of memory has already taken its donated inputs."""
    memory = loaded.get_compiled_memory_stats()
    needed = memory.output_size_in_bytes + memory.temp_size_in_bytes
    if needed > (total := client.total_memory()):
        raise MemoryError(f"A launch needs {needed / 2**30:.1f} GiB, of {total / 2**30:.1f} GiB.")


class Executable:
    """A loaded program. One with collectives is loaded for the devices of their `ranks`."""

    def __init__(self, loaded: Any, results: Sequence[ArrayType]) -> None:
        self.loaded = loaded
        self._execute = loaded.execute_sharded
        _check_fit(loaded)
        self._handlers = ([buffers.result_handler(each.shape, each.dtype) for each in results],)

    @classmethod
    def compile(
        cls,
        module: Module,
        options: Options,
        results: Sequence[ArrayType],
        ranks: Sequence[int] = (),
    ) -> "Executable":
        if client.platform() == "cpu":
            options = {**options, **cpu_backend.options_for(module)}
        backend = client.device().client
        return cls(backend.compile_and_load(module, *_placement(options, ranks)), results)

    @classmethod
    def deserialize(
        cls, data: bytes, options: Options, results: Sequence[ArrayType], ranks: Sequence[int] = ()
    ) -> "Executable":
        if b"lapack_" in data or b"hybrid_" in data:
            # JAX binds these kernels when it lowers a call to one, and here nothing is lowered.
            from jaxlib.cpu import _lapack

            _lapack.initialize()
        backend = client.device().client
        return cls(backend.deserialize_executable(data, *_placement(options, ranks)), results)

    def serialize(self) -> bytes:
        return bytes(self.loaded.serialize())

    def launch(
        self, arguments: Sequence[buffers.Buffer], ids: Any, table: dict[int, buffers.Buffer]
    ) -> None:
        """Start the program, and store its results in `table` under `ids`.

        The launch and the store are one C call. Ctrl-C between them would lose donated values.
        """
        results = chain.from_iterable(
            map(_consume, map(self._execute, (arguments,)), self._handlers)
        )
        table.update(zip(ids, results))  # noqa: B905
