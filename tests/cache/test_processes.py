import pytest

from deferfuse.cache.tiers import tier2_root
from tests.cache.programs import counts, start

pytestmark = pytest.mark.smoke


def test_four_processes_compile_each_graph_once_between_them(tier2_name):
    processes = [start(tier2=tier2_name) for _ in range(4)]
    compiles, hits, _ = map(sum, zip(*map(counts, processes), strict=True))
    entries = list((tier2_root() / tier2_name).glob("*.deferfuse"))
    assert compiles == len(entries) > 0
    assert hits == 3 * compiles
    assert (tier2_root() / tier2_name).stat().st_mode & 0o077 == 0


def test_a_tier_3_hit_needs_no_lowering_and_fills_tier_2(tier2_name, tmp_path):
    compiles, _, _ = counts(start(tier3=tmp_path))
    assert compiles == len(list(tmp_path.iterdir())) > 0
    assert counts(start(tier2=tier2_name, tier3=tmp_path, may_lower=False)) == (0, 0, compiles)
    assert counts(start(tier2=tier2_name, may_lower=False)) == (0, compiles, 0)
