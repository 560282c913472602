"""Jobs of several ranks, as real processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from dsource.cli.main import main
from dsource.launchers import Member, job_member
from dsource.profiling.merging import merge_ranks
from dsource.profiling.reports.profile import AccountRow, Machine, StepTimes, Waste
from dsource.profiling.results import Profile

SCRIPT = """\
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 20_000
    def __getitem__(self, index):
        time.sleep(0.01 * rank)  # slow
        return torch.ones(4)
loader = torch.utils.data.DataLoader(Data(), 8)
model = torch.nn.Linear(4, 1)
for epoch in range(20):
    for step, x in enumerate(loader):
        model(x).sum().backward()
        dist.all_reduce(model.weight.grad)
        with torch.no_grad():
            model.weight -= 0.01 * model.weight.grad
        if rank == 1 and step == 1 and os.environ.get("DIES"):
            os.kill(os.getpid(), 9)
        if step % 500 == 499:
            dist.barrier()
"""


def launch(folder, **variables):
    """Start two ranks as Slurm or Accelerate would, and return each one's status and errors."""
    pytest.importorskip("torch")
    (folder / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "dsource", "profile", "train.py", "--duration", "2s", "--json", "run/{rank}.json"]
    ranks = [
        subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables | {"RANK": rank},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    return [rank.returncode for rank in ranks], errors


@pytest.mark.skipif(sys.platform != "linux", reason="A script trains only under the kernel's protection.")
class TestRealRanks:
    def test_the_merged_report_names_the_slow_rank_and_its_line(self, tmp_path):
        statuses, errors = launch(tmp_path)
        assert statuses == [0, 0], errors
        files = [str(tmp_path / "run" / f"{rank}.json") for rank in "01"]
        report = json.loads(CliRunner().invoke(main, ["report", *files, "--json", "-"]).stdout)
        top = report["waste"][0]
        assert (report["slow_rank"], top["rank"], top["kind"], top["line"]) == (1, 1, "input", 8)
        assert report["fits"][0]["steps"] == 50_000

    def test_a_rank_that_dies_leaves_no_other_waiting(self, tmp_path):
        statuses, errors = launch(tmp_path, DIES="1")
        assert 0 not in statuses
        assert "dist.all_reduce" in errors[0]


def profile_of(rank, ranks=2, waste=(), **shares):
    return Profile(
        target="train.py",
        mode="train",
        rank=rank,
        ranks=ranks,
        run_seconds=100.0,
        account=tuple(AccountRow(part=part, share=share, seconds=100 * share) for part, share in shares.items()),
        waste=tuple(Waste(kind=kind, share=shares[kind], fix="", rank=rank) for kind in waste),
        verdict="compute-bound",
        stall_fraction=0.0,
        step_ms=StepTimes(input=1.0),
        first_batch_ms=1.0,
        stages=(),
        choke=None,
        machine=Machine(cores=2),
    )


def test_waiting_for_another_rank_is_not_the_step():
    saves = profile_of(0, waste=["loop"], step=0.8, loop=0.2)
    reads = profile_of(1, waste=["input"], step=0.5, input=0.5)
    merged = merge_ranks([saves, reads])
    assert [(row.part, row.rank, round(row.seconds)) for row in merged.account] == [
        ("input", 1, 50),
        ("step", None, 30),
        ("loop", 0, 20),
    ]
    assert [(waste.kind, waste.rank) for waste in merged.waste] == [("input", 1), ("loop", 0)]
    assert "Rank 1 of 2 is the slow one" in merged.to_html()


def test_a_waste_that_all_ranks_have_blames_none():
    merged = merge_ranks([profile_of(rank, waste=["input"], step=0.5, input=0.5) for rank in (0, 1)])
    assert (merged.slow_rank, [waste.rank for waste in merged.waste]) == (None, [None])


def test_a_missing_rank_is_named():
    assert "no profile of rank 1." in merge_ranks([profile_of(rank, 3, step=1.0) for rank in (0, 2)]).notes[0]


@pytest.mark.parametrize(
    ("second", "cause"), [((None, None), "not made under a launcher"), ((0, 2), "2 times"), ((1, 4), "different jobs")]
)
def test_other_profiles_are_not_merged(second, cause):
    with pytest.raises(Exception, match=cause):
        merge_ranks([profile_of(0, step=1.0), profile_of(*second, step=1.0)])


CLUSTER = {"cluster": {"chief": ["a:1"], "worker": ["b:1", "c:1"]}, "task": {"type": "worker", "index": 1}}


@pytest.mark.parametrize(
    ("variables", "member"),
    [
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),  # a batch script, without srun
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}, Member(3, 4)),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "9", "WORLD_SIZE": "16"}, Member(9, 16)),
        ({"TF_CONFIG": json.dumps(CLUSTER)}, Member(2, 3)),
    ],
)
def test_the_launcher_tells_the_rank(monkeypatch, variables, member):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert job_member() == member


def test_ranks_may_not_share_one_output(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Put {rank} into its name" in CliRunner().invoke(main, ["profile", "demo", "--json", "a.json"]).stderr
