import argparse
import itertools
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist

import deferfuse
from tests.distributed import ranks
from tests.fuzzing.running import KINDS, WAYS

parser = argparse.ArgumentParser(prog="python -m tests.fuzzing", description="Random programs")
parser.add_argument("--seed", type=int, default=0, help="of the first program")
parser.add_argument("--minutes", type=float, default=60, help="0 runs one program")
parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
parser.add_argument("--ranks", type=int, default=1, help="with more, jobs train under DDP")
options = parser.parse_args()
if options.ranks > 1 and "RANK" not in os.environ:
    seconds = 60 * options.minutes + 900
    ended = ranks.spawn(options.ranks, "-m", "tests.fuzzing", *sys.argv[1:], seconds=seconds)
    print(*(f"Rank {rank}: {each.output}" for rank, each in enumerate(ended)), sep="")
    sys.exit(any(each.code for each in ended))
if options.ranks > 1:
    ranks.init(seconds=120)
    # DDP's reducer reads a gradient's memory without calling an op, which a block refuses.
    options.kinds = [kind for kind in options.kinds if kind != "repeats"]
    options.ways = [way for way in options.ways if way != "block"]
end, failures = time.monotonic() + 60 * options.minutes, 0
for seed in itertools.count(options.seed):
    for kind, way in itertools.product(options.kinds, options.ways):
        try:
            KINDS[kind](seed, way)
        except Exception as error:
            failures += 1
            print(*traceback.format_exception(error, limit=-4), sep="", flush=True)
    is_over = torch.tensor(int(time.monotonic() >= end))
    if options.ranks > 1:
        dist.broadcast(is_over, 0)
    if is_over:
        break
counts = deferfuse.stats()
print(f"{counts.guesses} guesses, of which {counts.misses} missed, and {counts.replays} replays.")
print(f"Seeds {options.seed} to {seed}, each in {len(options.ways)} ways: {failures} failed.")
sys.exit(bool(failures))
