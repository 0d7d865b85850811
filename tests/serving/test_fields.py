"""Every option, and every field of a request, is either listed as taken or is refused by name."""

import fnmatch
import importlib
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.serving import fields

pytestmark = pytest.mark.smoke
ODD = "an odd value"


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    pytest.importorskip(request.param)
    return request.param


def refusals_of(engine):
    return importlib.import_module(f"deferfuse.serving.{engine}.refusals")


def give_to_vllm(place, changes, model):
    from vllm import SamplingParams
    from vllm.engine.arg_utils import AsyncEngineArgs

    given = AsyncEngineArgs(model) if place == "options" else SamplingParams()
    for name, value in changes.items():
        setattr(given, name, value)
    if place == "options":
        refusals_of("vllm").check_options(lambda _: None, given)
    else:
        refusals_of("vllm").check_request(None, given)


def give_to_sglang(place, changes, model):
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.server_args import ServerArgs

    if place == "options":
        return refusals_of("sglang").check_arguments(ServerArgs(model_path=model, **changes))
    request = GenerateReqInput(sampling_params=changes if place == "sampling_params" else {})
    vars(request).update(changes if place != "sampling_params" else {})
    manager = SimpleNamespace(model_config=SimpleNamespace(vocab_size=9))
    return refusals_of("sglang").check_request(manager, request, [1])


def test_no_field_is_ignored(engine, tmp_path):
    listed = tomllib.loads(Path(__file__).with_name(f"{engine}.toml").read_text())
    give = {"vllm": give_to_vllm, "sglang": give_to_sglang}[engine]
    for place, names in fields.of(engine).items():
        taken = " ".join(listed["options" if place == "options" else "requests"].values()).split()
        give(place, {}, str(tmp_path))
        for name in sorted(names.keys() - taken):
            # A route's field reaches the plugin under the same name.
            with pytest.raises(Exception, match=f"does not support .*{name}|{name}: Expected"):
                give(place, {name: ODD}, str(tmp_path))


def test_the_lists_name_only_fields_that_there_are(engine):
    listed = tomllib.loads(Path(__file__).with_name(f"{engine}.toml").read_text())
    names, refusals = (
        {name for each in fields.of(engine).values() for name in each},
        refusals_of(engine),
    )
    own = [name for table in listed.values() for each in table.values() for name in each.split()]
    assert [
        e
        for e in (*own, *refusals.OPTIONS.split(), *refusals.IN_REQUESTS.split())
        if not fnmatch.filter(names, e)
    ] == []
