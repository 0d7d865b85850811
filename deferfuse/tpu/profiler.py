"""The `torch.tpu.profiler` module: XProf's trace of the device, taken along with a profile."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from deferfuse import config
from deferfuse.compat import patches
from deferfuse.compat.torch_internals import ProfilerConfig
from deferfuse.frontends.device import registration

__all__ = ["TpuProfilerConfig"]


class TpuProfilerConfig(ProfilerConfig):
    """For `torch.profiler.profile(experimental_config=...)`."""

    def __init__(
        self,
        *,
        host_tracer_level: int = 2,
        device_tracer_level: int = 1,
        python_tracer_level: int = 0,
        run_dir: os.PathLike[str] | str | None = None,
        worker_rank: str | None = None,
        experimental_options: Mapping[str, int | bool | str] | None = None,
        check_experimental_options: bool = True,
    ) -> None:
        super().__init__()
        for name, level, highest in (
            ("host", host_tracer_level, 3),
            ("device", device_tracer_level, 1),
            ("python", python_tracer_level, 1),
        ):
            if level not in range(highest + 1):
                raise ValueError(f"{name}_tracer_level must be from 0 to {highest}, not {level!r}.")
        if worker_rank is not None and (not isinstance(worker_rank, str) or os.sep in worker_rank):
            raise ValueError(
                f"worker_rank must be a string for a file's name, not {worker_rank!r}."
            )
        self._levels = host_tracer_level, python_tracer_level
        self._advanced = dict(experimental_options or {})
        if not device_tracer_level:
            self._advanced["tpu_trace_mode"] = "TRACE_ONLY_HOST"
        self._is_checked = check_experimental_options
        self._folder, self._rank = run_dir, worker_rank
        _follow_profiles()

    def _start(self) -> None:
        registration.activate()
        import jax

        options = jax.profiler.ProfileOptions()
        options.host_tracer_level, options.python_tracer_level = self._levels
        options.advanced_configuration = self._advanced
        options.raise_error_on_start_failure = self._is_checked
        options.session_id = config.profile_session()
        self._scratch = tempfile.TemporaryDirectory()
        jax.profiler.start_trace(self._scratch.name, profiler_options=options)

    def _stop(self) -> None:
        import jax

        registration.synchronize(raises=False)
        folder = Path(self._folder or config.profile_folder() or tempfile.gettempdir()).expanduser()
        with self._scratch as scratch:
            jax.profiler.stop_trace()
            # The ranks of one host would all write a file with its name.
            suffix = "" if self._rank is None else f"_{self._rank}"
            for path in Path(scratch).rglob("*.xplane.pb"):
                name = f"{path.name.removesuffix('.xplane.pb')}{suffix}.xplane.pb"
                target = folder / path.relative_to(scratch).with_name(name)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)


@cache
def _follow_profiles() -> None:
    def start(original: Callable[[Any], None], profile: Any) -> None:
        if isinstance(profile.experimental_config, TpuProfilerConfig):
            profile.experimental_config._start()
        original(profile)

    def stop(original: Callable[[Any], None], profile: Any) -> None:
        try:
            original(profile)
        finally:
            if isinstance(profile.experimental_config, TpuProfilerConfig):
                profile.experimental_config._stop()

    patches.PROFILE_START.wrap(start)
    patches.PROFILE_STOP.wrap(stop)
