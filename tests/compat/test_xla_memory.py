"""XLA's CPU client still takes its memory through the calls that are redirected."""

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
