import deferfuse
from tests.support import assert_matches_cpu


def assert_same_in_a_block(program, **tolerances):
    deferred = deferfuse.defer_and_fuse()(program)
    assert_matches_cpu(lambda device: deferred() if device == "tpu" else program(), **tolerances)
