"""Ranks that are late, that die, and that leave. No launcher ends the survivors here."""

import re
import signal
import time
from pathlib import Path

import pytest

from tests.distributed.ranks import spawn_code

LOOP = """
    import time
    init(seconds=120)
    tensor = torch.ones(4).to("tpu")
    for step in range(1000):
        if step == 2 and rank == int(os.environ["VICTIM"]):
            print("killed at", time.time(), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
            tensor.cpu()
        except RuntimeError:
            print("noticed at", time.time(), "with", torch.ones(2).to("tpu").cpu())
            raise
"""


def is_running(process):
    try:
        return bool(Path(f"/proc/{process}/cmdline").read_bytes())
    except OSError:
        return False


def moment(word, ended):
    return float(re.search(rf"{word} at ([\d.]+)", ended.output)[1])


@pytest.mark.parametrize(
    ("size", "victim"),
    [(2, 0), *(pytest.param(*each, marks=pytest.mark.long) for each in [(2, 1), (4, 0), (4, 2)])],
)
def test_a_killed_rank_ends_the_others(size, victim):
    ended = spawn_code(size, LOOP, VICTIM=victim)
    killed = ended.pop(victim)
    assert killed.code == -signal.SIGKILL, killed.output
    for survivor in ended:
        assert survivor.code == 1, survivor.output
        assert f"rank {victim} died: its process was killed" in survivor.output
        if size == 2:
            assert moment("noticed", survivor) - moment("killed", killed) < 20
            assert "with tensor([1., 1.])" in survivor.output


@pytest.mark.long
def test_a_failure_that_nobody_reads_still_fails_the_process():
    survivor, _ = spawn_code(
        2,
        """
        import time
        init()
        dist.all_reduce(tensor := torch.ones(4).to("tpu"))
        dist.barrier()
        if rank == 1:
            time.sleep(2)
            os._exit(3)
        dist.all_reduce(tensor)
        """,
    )
    assert survivor.code == 1 and "all_reduce failed, because rank 1 died" in survivor.output


@pytest.mark.long
def test_a_rank_that_never_comes_times_out():
    waiter, _ = spawn_code(
        2,
        """
        import functools, time
        init()
        group = dist.new_group(timeout=timedelta(seconds=3))
        tensor = torch.ones(4).to("tpu")
        if rank == 0:
            for call in (dist.all_reduce, functools.partial(dist.recv, src=1)):
                try:
                    call(tensor, group=group)
                except dist.DistBackendError as error:
                    print(error)
        dist.barrier()
        dist.all_reduce(tensor)
        assert tensor.tolist() == [2] * 4
        if rank == 0:
            dist.all_reduce(tensor, group=group)
            tensor.cpu()
        time.sleep(15)
        """,
    )
    assert "all_reduce timed out: rank 1 did not come within 3 s" in waiter.output
    assert "a receive timed out: rank 1 posted nothing" in waiter.output
    assert waiter.code == 1 and "not all of ranks 0, 1 joined it within 3 s" in waiter.output


@pytest.mark.long
def test_a_rank_that_compiles_for_a_minute_is_waited_for():
    ended = spawn_code(
        2,
        """
        import time
        init()
        from deferfuse.runtime.compiling import building

        def slowly(program, build=building.build):
            time.sleep(62 if rank == 1 and program.ranks else 0)
            return build(program)

        building.build = slowly
        for length in (3, 4):  # the group's first collective, and a later one
            dist.all_reduce(tensor := torch.ones(length).to("tpu"))
            assert tensor.tolist() == [2] * length
        """,
        TORCH_TPU_TIER2_COMPILATION_CACHE="disabled",
    )
    assert [each.code for each in ended] == [0, 0], ended


@pytest.mark.long
def test_the_others_go_on_after_rank_0_has_left():
    ended = spawn_code(
        3,
        """
        import time
        init()
        pair = dist.new_group([1, 2])
        if rank:
            from deferfuse.distributed import group

            while not group._world.link.gone:
                time.sleep(0.1)
            dist.all_reduce(tensor := torch.ones(4).to("tpu"), group=pair)
            assert tensor.tolist() == [2] * 4
            try:
                dist.all_reduce(tensor)
            except dist.DistBackendError as error:
                print(error)
        """,
    )
    assert [each.code for each in ended] == [0, 0, 0], ended
    assert "has left the group" in ended[1].output


LISTENING = """
    def listening(process):
        files = Path(f"/proc/{process}/fd").iterdir()
        sockets = {os.readlink(each) for each in files if each.exists()}
        tables = Path("/proc/net").glob("tcp*")
        rows = [line.split() for each in tables for line in each.read_text().splitlines()]
        return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]

    children = [path.read_text().split() for path in Path("/proc/self/task").glob("*/children")]
    for process in [os.getpid(), *sum(children, [])]:
        print("process", process, "listens on", *listening(process))
"""


def test_the_default_backend_serves_the_cpu_then_the_device_and_exits_cleanly():
    ended = spawn_code(
        2,
        """
    assert dist.get_default_backend_for_device("tpu") == "tpu_dist"
    assert dist.get_default_backend_for_device("cpu") == "gloo"
    init(None)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([rank + 1.0])).backward()
    assert model.module.weight.grad.item() == 1.5
    assert dist.group.WORLD.name() == "gloo" and "jax" not in sys.modules
    dist.barrier()
    dist.all_reduce(tensor := torch.ones(4).to("tpu"))
    assert tensor.tolist() == [2] * 4
    """
        + LISTENING
        + """
    # Neither rank reads this or destroys the group.
    dist.all_reduce(tensor)
    """,
    )
    assert [each.code for each in ended] == [0, 0], ended
    lines = re.findall(r"process (\d+) listens on (.*)", ended[0].output + ended[1].output)
    assert len(lines) == 3, "two ranks and the coordinator"
    for address in " ".join(addresses for _, addresses in lines).split():
        assert re.fullmatch("(0{16}FFFF0000)?0100007F:....", address)
    deadline = time.monotonic() + 10
    while any(is_running(process) for process, _ in lines):
        assert time.monotonic() < deadline, "the coordinator outlived the ranks"
        time.sleep(0.05)
