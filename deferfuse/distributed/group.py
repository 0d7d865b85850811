"""The process group: `tpu` tensors go to the device's collectives, and all others to gloo."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DistBackendError, ProcessGroup, ReduceOp, Work

from deferfuse import config
from deferfuse.backends.tpu import slices
from deferfuse.compat import patches, process_groups
from deferfuse.compat.untraced import untrace_members, untraced
from deferfuse.config import DEVICE_NAME
from deferfuse.distributed import addresses, alone, functional
from deferfuse.distributed.link import FAILED, LEFT
from deferfuse.distributed.work import CombinedWork
from deferfuse.distributed.world import World
from deferfuse.frontends.device import identity, registration

if TYPE_CHECKING:
    from deferfuse.distributed.calls import Calls

Tensors = Sequence[Tensor]

_CPU = torch.device("cpu")
# What PyTorch asks of a device's backend object.
_ABILITIES = SimpleNamespace(
    supports_splitting=False, supports_coalescing=False, supports_time_estimate=False
)
_world: World | None = None


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _routed(*older_names: str) -> Callable[[Callable[..., Work]], Any]:
    """Run the method for `tpu` tensors. Gloo has it under its own name, or an older one."""

    def decorate(method: Callable[..., Work]) -> Any:
        name = next(each for each in (method.__name__, *older_names) if hasattr(ProcessGroup, each))

        @functools.wraps(method)
        def route(group: "Group", *arguments: Any, **keywords: Any) -> Work:
            kinds = {each.device.type for each in _tensors_in([*arguments, *keywords.values()])}
            if DEVICE_NAME not in kinds:
                return group._on_host(name, arguments, keywords)
            if len(kinds) > 1:
                raise ValueError(f"tpu_dist: {name} got tensors on {' and '.join(sorted(kinds))}.")
            if isinstance(group._world, alone.LoneWorld):
                with alone.passing_integers(
                    functools.partial(group._on_host, name), (arguments, keywords)
                ):
                    work = method(group, *arguments, **keywords)
            else:
                work = method(group, *arguments, **keywords)
            if group._coalesced is not None:
                group._coalesced.append(work)
            return work

        return untraced(route)

    return decorate


def _op_in(options: Any) -> Any:
    return ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)


def _root_in(options: Any) -> int:
    return 0 if options is None else int(getattr(options, "rootRank", options))


class Group(ProcessGroup):
    """`Backend` cannot be subclassed in Python, so this replaces the group that would hold one."""

    def __init__(self, options: Any, store: Any, world: World | None, is_named: bool) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store, self._world, self._is_named = store, world, is_named
        self._seconds = options.timeout.total_seconds()
        members = options.global_ranks_in_group or range(size)
        self._ranks = (0,) if world is None else tuple(map(world.names.index, members))
        self._calls: Calls | None = None
        self._coalesced: list[Work] | None = None
        self._is_shut_down = False
        on_loopback = functools.partial(process_groups.gloo_on, addresses.LOOPBACK)
        gloo = (world.host_backend if world else on_loopback)(store, rank, size, options.timeout)
        # Calls on this object come back to its own methods, so gloo needs a second one.
        self._host = ProcessGroup(store, rank, size)
        for group in (self, self._host):
            process_groups.serve_cpu_tensors(group, gloo)
        if world is not None:
            world.group_count += 1

    def device_calls(self) -> "Calls":
        if self._is_shut_down:
            raise DistBackendError("tpu_dist: this group has been destroyed.")
        if self._calls is None:
            session = None if self._world is None else self._world.open()
            from deferfuse.distributed.calls import Calls

            self._calls = Calls(session, self._ranks, self.rank(), self._seconds)
        return self._calls

    def _on_host(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Work:
        world = self._world
        if world is not None and world.session is not None:
            world.session.flush_own()
        try:
            work: Work = getattr(self._host, name)(*arguments, **keywords)
            if not getattr([*arguments, *keywords.values()][-1], "asyncOp", True):
                work.wait()
        except RuntimeError as error:
            cause = None if world is None else world.explain(self._ranks)
            if cause is None:
                raise
            raise DistBackendError(f"tpu_dist: {name} failed, because {cause}.") from error
        return work

    # PyTorch's C++ and Python call the methods below by these names, with these parameters.

    @_routed()
    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        return self.device_calls().all_reduce(
            _tensors_in(tensors), _op_in(opts if op is None else op)
        )

    @_routed()
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self.device_calls().all_reduce(tensors, _op_in(opts))

    @_routed()
    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        op = op if isinstance(opts, int) else opts
        return self.device_calls().all_reduce(_tensors_in(tensors), _op_in(op), _root_in(opts))

    @_routed()
    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        return self.device_calls().broadcast(_tensors_in(tensors), _root_in(opts))

    @_routed()
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        lists = [outputs] if isinstance(inputs, Tensor) else outputs
        return self.device_calls().all_gather_lists(lists, _tensors_in(inputs))

    @_routed()
    def allgather_coalesced(self, outputs: Any, inputs: Tensors, opts: Any = None) -> Work:
        return self.device_calls().all_gather_lists(list(zip(*outputs, strict=True)), inputs)

    @_routed("_allgather_base")
    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.device_calls().all_gather([output], [source])

    @_routed("allgather_into_tensor_coalesced")
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self.device_calls().all_gather(outputs, inputs)

    @_routed()
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        [output] = _tensors_in(outputs)
        return self.device_calls().reduce_scatter_list(output, _tensors_in(inputs), _op_in(opts))

    @_routed("_reduce_scatter_base")
    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.device_calls().reduce_scatter([output], [source], _op_in(opts))

    @_routed("reduce_scatter_tensor_coalesced")
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self.device_calls().reduce_scatter(outputs, inputs, _op_in(opts))

    @_routed("alltoall_base")
    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_splits: Any, splits: Any, opts: Any = None
    ) -> Work:
        return self.device_calls().all_to_all(output, source, output_splits or (), splits or ())

    @_routed()
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self.device_calls().all_to_all_lists(outputs, inputs)

    @_routed()
    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        [source] = _tensors_in(inputs)
        return self.device_calls().gather(_tensors_in(outputs), source, _root_in(opts))

    @_routed()
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        [output] = _tensors_in(outputs)
        return self.device_calls().scatter(output, _tensors_in(inputs), _root_in(opts))

    @_routed()
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._message("send", tensors, peer, tag)

    @_routed()
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._message("receive", tensors, peer, tag)

    @_routed()
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._message("receive", tensors, None, tag)

    def _message(self, kind: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        [tensor] = tensors
        return self.device_calls().message(kind, tensor, peer, f"{self.group_name} {tag}")

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        """Waits for this rank's device, and then for the other ranks."""
        if self._world is not None and self._world.session is not None:
            self._world.session.wait(self._ranks)
        if identity.is_active():
            registration.synchronize(raises=False)  # or the others would wait for ever
        opts = opts or dist.distributed_c10d.BarrierOptions()
        opts.device, opts.device_ids = _CPU, []
        return self._on_host("barrier", [opts], {})

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return CombinedWork(works)

    def getBackendName(self) -> str:
        # A program that never meets the device must see what it would see without deferfuse.
        return config.BACKEND_NAME if self._is_named or identity.is_active() else "gloo"

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU, torch.device(DEVICE_NAME)]

    def _get_backend(self, where: torch.device) -> Any:
        return (
            _ABILITIES
            if where.type == DEVICE_NAME
            else process_groups.backend_of(self._host, where)
        )

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._host.set_timeout(timeout)
        self._seconds, self._calls = timeout.total_seconds(), None

    def shutdown(self) -> None:
        self._leave(LEFT)

    def abort(self) -> None:
        self._leave(FAILED)

    def _leave(self, how: str) -> None:
        global _world
        if self._is_shut_down:
            return
        self._is_shut_down, world = True, self._world
        if world is not None:
            world.group_count -= 1
            if not world.group_count:
                _world = None
                world.close(how)


untrace_members(Group)


def _allow_local_rank_in_ddp(rank: int) -> None:
    count = max(rank, config.local_rank() or 0) + 1
    streams = patches.DDP_STREAMS.current() or []
    patches.DDP_STREAMS.replace(lambda _: streams + [None] * (count - len(streams)))


def current_world() -> World | None:
    return _world


def create(options: Any) -> Group:
    global _world
    functional.register()
    rank, size = options.group_rank, options.group_size
    members = list(options.global_ranks_in_group or range(size))
    _allow_local_rank_in_ddp(members[rank])
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (rank, size)
    slices.take_place(*place)
    # A store may outlive a group, and the next one is given the same name.
    round_number = options.store.add(f"round/{rank}", 1)
    store = dist.PrefixStore(f"{round_number}/", options.store)
    is_new = _world is None and size > 1
    if is_new:
        kind = World if alone.job_size is None else alone.LoneWorld
        _world = kind(store, rank, members, options.timeout.total_seconds())
    world, is_named = _world if size > 1 else None, process_groups.was_backend_named()
    if world is not None and not set(members) <= set(world.names):
        raise ValueError(
            f"tpu_dist: the group {members} reaches beyond the first tpu_dist group, "
            f"{world.names}. Make a tpu_dist group of all ranks first."
        )
    try:
        group = Group(options, store, world, is_named)
        if world is not None and is_new and (is_named or identity.is_active()):
            world.open()
    except BaseException:
        if world is not None and is_new:
            _world = None
            world.close(FAILED)
        raise
    return group
