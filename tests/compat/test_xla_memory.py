"""XLA's CPU client still holds and gives back memory as `compat` expects."""

import numpy as np
import pytest

from deferfuse.backends.pjrt import buffers
from tests.support import run_python


def test_a_large_block_is_reused_until_the_cache_is_emptied():
    code = """
        import resource, numpy, torch
        from bench.worker import resident_bytes
        x, faults = torch.rand(2**24).to("tpu"), []
        for _ in range(12):
            assert (x + 1)[0].item() >= 1
            torch.tpu.synchronize()
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        kept = resident_bytes("VmRSS")
        torch.tpu.empty_cache()
        print(numpy.median(numpy.diff(faults)), (kept - resident_bytes("VmRSS")) / x.nbytes)
    """
    faults, given_back = map(float, run_python(code, DEFERFUSE_PLATFORM="cpu").output.split())
    # Even in huge pages, each new block would take 32 faults.
    assert faults < 32 and given_back > 0.9


def test_a_download_leaves_no_copy_on_the_host():
    """Only an array of int4 is copied by the CPU client, as every array is by an accelerator's."""
    code = """
        import ml_dtypes, numpy, jax, time
        from bench.worker import resident_bytes
        from deferfuse.backends.pjrt import buffers

        def settled():
            for _ in range(10):
                time.sleep(0.05)
                buffers.upload(numpy.ones(1))  # JAX frees what its threads are done with at a call
            return resident_bytes("VmRSS")

        source = numpy.ones(2**26, ml_dtypes.int4)  # kept, or JAX would free it in its own time
        buffer = jax.device_put(source).block_until_ready()
        before = settled()
        assert buffers.download(buffer)[-1] == 1
        print((settled() - before) / 2**26)
    """
    assert abs(float(run_python(code, DEFERFUSE_PLATFORM="cpu").output)) < 0.25


def test_a_download_of_a_deleted_buffer_is_an_error():
    (buffer := buffers.upload(np.ones(3))).delete()
    with pytest.raises(RuntimeError, match="deleted"):
        buffers.download(buffer)
