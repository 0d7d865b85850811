"""Each engine's own lists of its options and of a request's fields, with their types."""

import dataclasses


def _typed(kind):
    import msgspec

    if hasattr(kind, "model_fields"):
        return {name: each.annotation for name, each in kind.model_fields.items()}
    fields = dataclasses.fields if dataclasses.is_dataclass(kind) else msgspec.structs.fields
    return {each.name: each.type for each in fields(kind)}


def of_vllm():
    from vllm import SamplingParams
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    return {
        "options": AsyncEngineArgs,
        "SamplingParams": SamplingParams,
        "/v1/completions": CompletionRequest,
        "/v1/chat/completions": ChatCompletionRequest,
    }


def of_sglang():
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.server_args import ServerArgs

    return {
        "options": ServerArgs,
        "sampling_params": SamplingParams,
        "/generate": GenerateReqInput,
        "/v1/completions": CompletionRequest,
        "/v1/chat/completions": ChatCompletionRequest,
    }


def of(engine):
    kinds = {"vllm": of_vllm, "sglang": of_sglang}[engine]()
    return {place: _typed(kind) for place, kind in kinds.items()}
