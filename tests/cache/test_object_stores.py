"""Tier 3 against real servers on loopback."""

import socket
import urllib.request

import pytest
from gcp_storage_emulator.server import create_server
from moto.server import ThreadedMotoServer

from deferfuse.cache.remote import Remote
from tests.cache.programs import counts, start
from tests.support import run_python

# No client may look for credentials or a project anywhere else.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def s3():
    port = free_port()
    server, endpoint = (
        ThreadedMotoServer("127.0.0.1", port, verbose=False),
        f"http://127.0.0.1:{port}",
    )
    server.start()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()
    yield "s3://bucket/cache", {"AWS_ENDPOINT_URL": endpoint, **OFFLINE}
    server.stop()


@pytest.fixture
def gcs():
    port = free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    yield "gs://bucket/cache", {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}", **OFFLINE}
    server.stop()


@pytest.mark.parametrize(
    "store",
    [pytest.param("s3", marks=pytest.mark.smoke), pytest.param("gcs", marks=pytest.mark.long)],
)
def test_a_second_process_compiles_nothing(request, store):
    root, variables = request.getfixturevalue(store)
    compiles, _, _ = counts(start(tier3=root, **variables))
    assert compiles > 0
    assert counts(start(tier3=root, may_lower=False, **variables)) == (0, 0, compiles)

    tiers = {
        "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": root,
        "TORCH_TPU_TIER2_COMPILATION_CACHE": "disabled",
    }
    clear = "from deferfuse.cli import main; raise SystemExit(main(['cache', 'clear']))"
    assert f"deleted {compiles}, kept 0" in run_python(clear, **tiers, **variables).output


@pytest.mark.long
def test_a_store_that_never_answers_costs_one_warning():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        process = start(tier3="s3://bucket/cache", AWS_ENDPOINT_URL=endpoint, **OFFLINE)
        assert counts(process)[0] > 0
    assert process.errors.count("CacheWarning:") == 1


def test_gcs_needs_no_permission_to_list(gcs, monkeypatch):
    root, variables = gcs
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    listings = []
    monkeypatch.setattr("gcsfs.core.GCSFileSystem._list_objects", listings.append)
    store = Remote(root)
    assert store.size("entry") is None
    store.write("entry", b"code")
    assert (store.size("entry"), store.read("entry"), listings) == (4, b"code", [])
