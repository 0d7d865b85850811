"""vLLM's schedulers, which end a request whose adapter could not be loaded, and go on."""

from typing import Any

from vllm.v1.core.sched import async_scheduler, scheduler


class Scheduler(scheduler.Scheduler):
    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        for name in self.requests.keys() & getattr(model_runner_output, "failed", ()):
            # It ran without its adapter, so no later request may share its pages.
            self.kv_cache_manager.evict_blocks({*self.kv_cache_manager.get_block_ids(name)[0]})
            self.grammar_compile_error_reqs.add(name)  # which it finishes with an error
        return super().update_from_output(scheduler_output, model_runner_output)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
