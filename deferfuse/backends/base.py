"""All that the rest of the code may ask of a platform. Nothing else compares platforms' names."""

import contextlib
import importlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array, lax

from deferfuse import config
from deferfuse.compat import jax_internals
from deferfuse.graph.plan import Plan
from deferfuse.numerics.kernels import Build, Kernel

Options = Mapping[str, bool | int | str]

INEXACT = tuple(map(np.dtype, (np.float32, np.float64, np.complex64, np.complex128)))

_SLACK_BYTES = 2**22


class Backend:
    """The defaults are those of an accelerator with nothing unusual about it."""

    name: ClassVar[str]  # as JAX and DEFERFUSE_PLATFORM have it
    cure: ClassVar[str]  # what to try when it does not start
    options: ClassVar[Options] = {}
    # For its code generator, LLVM.
    llvm_flags: ClassVar[tuple[str, ...]] = ()
    # Wrap JAX's rules for these primitives, in deferfuse's own programs only.
    lowering_rules: ClassVar[tuple[tuple[Any, Any], ...]] = ()
    # An op on one of these falls back, whatever its lowering.
    refused_dtypes: ClassVar[tuple[np.dtype, ...]] = ()
    # By op, the dtypes for which its compiler refuses, aborts or crawls. They fall back too.
    refusals: ClassVar[Mapping[str, Collection[np.dtype]]] = {}
    # Of float32 products, unless the user has chosen one.
    default_precision: ClassVar[str] = "highest"
    # The same for convolutions and recurrent layers, while `cudnn.allow_tf32` is on.
    layer_precision: ClassVar[str] = "highest"
    # Options with these prefixes are known to its compiler alone.
    own_options: ClassVar[tuple[str, ...]] = ()
    # Its buffers are ordinary memory, which the host can lend and take over without a copy.
    is_host: ClassVar[bool] = False
    # ATen's CPU kernels can work on its buffers, in place of a compile that would not pay.
    interprets: ClassVar[bool] = False
    # A launch takes its memory once it runs, so running out shows only in its results.
    fails_late: ClassVar[bool] = False
    # But not one that needs at most this much, unless the one item of the next is true.
    sure_bytes: ClassVar[int] = 0
    is_short_of_memory: Sequence[int] = (False,)
    # A round of a loop costs next to nothing, so work is done in parts that stay in its cache.
    has_cheap_loops: ClassVar[bool] = False
    # Its kernels can compute a user's function only with integers below this.
    largest_kernel_integer: ClassVar[float] = math.inf
    sorts_slowly: ClassVar[bool] = False
    # Its compiler is slow for each kernel, so a foreach op treats its small tensors as one.
    joins_small_tensors: ClassVar[bool] = False
    # The most elementwise ops in a row that one kernel should have.
    longest_fused_chain: ClassVar[float] = math.inf
    # An optimizer's tensors of at most this many elements share a buffer, at the cost of a copy.
    largest_packed: ClassVar[int] = 2**14
    # Whether it compiles Pallas kernels. Elsewhere they are interpreted.
    has_mosaic: ClassVar[bool] = False
    # What `torch.use_deterministic_algorithms(True)` adds to the options.
    deterministic_options: ClassVar[Options] = {}
    # JAX's name for the cores that a pinned stream's ops are kept on.
    cores: ClassVar[Mapping[str, str]] = {}

    # Round figures for estimates: FLOPs and bytes in a second, and the least that an op takes.
    flop_rate: ClassVar[float] = 4e14
    byte_rate: ClassVar[float] = 2e12
    op_seconds: ClassVar[float] = 2e-6
    # What any compile takes, what each distinct op adds, and each repeat of one.
    compile_seconds: ClassVar[tuple[float, float, float]] = 0.3, 0.02, 0.0015
    # What the host spends on an op that runs by itself.
    piece_seconds: ClassVar[float] = 1e-4
    # Work that takes this long is worth starting while the host still records it.
    overlap_seconds: ClassVar[float] = 1e-3

    _supplied = 0

    def kernels(self, build: Build) -> list[Kernel]:
        """Those that `kernels.py` in its folder lists. Importing Pallas would slow every start."""
        listed = importlib.import_module(f"{__package__}.{self.name}.kernels")
        return list(listed.kernels_for(build))

    def cached_token(self, heads: int, features: int, dtype: np.dtype) -> tuple[int, ...]:
        """The shape of a token's keys and values in a paged cache that its kernels can read."""
        return 2 * heads, features

    def options_for(self, module: Any) -> Options:
        """What a lowered module adds to the options, unless the user has chosen otherwise."""
        return {}

    def seconds_for(self, plans: Iterable[Plan]) -> float:
        """Roughly how long the device takes over these."""
        flop_rate, byte_rate, least = self.flop_rate, self.byte_rate, self.op_seconds
        works = [plan.work for plan in plans]
        return sum([max(least, flops / flop_rate, size / byte_rate) for flops, size in works])

    def seconds_to_compile(self, plans: Sequence[Plan]) -> float:
        least, each, repeat = self.compile_seconds
        distinct = len({plan.id for plan in plans})
        return least + each * distinct + repeat * (sum([p.step_count for p in plans]) - distinct)

    @property
    def rounds_products(self) -> bool:
        """Whether float32 products lose bits unless the user asks, and pays, for more."""
        return self.default_precision != "highest"

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """JAX starts all its backends at once, and would load libtpu wherever it is installed."""
        if jax_internals.tpu_chips()[0] and not config.is_set("JAX_PLATFORMS"):
            # Beside a chip JAX insists on it, and would take it or fail for want of it.
            jax.config.update("jax_platforms", ",".join(dict.fromkeys([self.name, "cpu"])))
        # The `cuda-compiler` extra has JAX's GPU plugin, which would log that it lacks cuDNN.
        quiet = {} if jax_internals.has_nvidia_gpu() else {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
        with jax_internals.without_libtpu_unless_asked(), config.defaults(quiet):
            yield

    def own_device(self, devices: Sequence[Any]) -> Any:
        """There are several if the user's own JAX code has opened them."""
        return devices[0]

    def why_unavailable(self) -> str:
        return self.cure

    def identity(self) -> tuple[Any, ...]:
        """What decides, beside the chip's kind, whether an executable may be loaded here."""
        return (config.xla_flags().split(),)

    def place(self, device: Any) -> tuple[Any, ...]:
        """Where the device stands among others, if the compiler's code depends on that."""
        return ()

    def can_group(self, devices: Sequence[Any]) -> bool:
        """Whether it compiles a module for these alone. They are None if they are only imagined."""
        return True

    def take_kernels(self, shim: Any) -> None:
        """Called once, with the shim, which holds the kernels of the host's library."""

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """The scope of one compile."""
        return contextlib.nullcontext()

    def always_grants(self, size: int) -> bool:
        """Whether asking for this many bytes cannot fail, whatever is in use."""
        return False

    def make_sure_of(self, size: int, used: int, upload: Callable[[np.ndarray], Any]) -> None:
        """Take this many bytes and give them back, or raise. `used` bytes are taken already.

        The allocator keeps what it has once been given, and so is asked only for more.
        """
        if used + size > self._supplied:
            upload(np.zeros(size + _SLACK_BYTES, np.uint8)).block_until_ready()
            self._supplied = used + size + _SLACK_BYTES

    def give_back_memory(self) -> None:
        """Free what is only kept for later launches."""

    def finish(self, module: Any) -> None:
        """Edit any module that has been lowered."""

    def call_library(self, module: Any) -> None:
        """Edit a module that is about to be compiled here."""

    def computed_once(self, array: Array) -> Array:
        """`array`, kept out of its readers' kernels where fusing would repeat or reorder it."""
        return array

    def part_of(self, vector: Array, start: int, shape: tuple[int, ...]) -> Array:
        """Neighbouring elements of a vector, such as one of a launch's numbers."""
        return lax.reshape(lax.slice_in_dim(vector, start, start + math.prod(shape)), shape)

    def join(self, own: Any, service: Any, host: str, rank: int, size: int) -> Any:
        """The device `own`, on a client that also knows the other processes' devices."""
        raise NotImplementedError
