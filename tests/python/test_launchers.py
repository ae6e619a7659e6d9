"""The launchers of docs/frameworks.md, each on several nodes of which one is lost."""

import contextlib
import os
import re
import shutil
import signal
import socket
import sys

import psutil
import pytest

from support import GRADPOOL, PATIENCE, ROOT, attempt, reserve_ports, run, wait_until

# Weight i counts how often sample i was trained on. Training goes on once the file "go" exists.
COUNTS = """
import os, time, torch
from gradpool.accelerate import Accelerator

accelerator = Accelerator(pool={"reduction": "sum", "start_quorum": 4, "start_wait": None})
net = torch.nn.Embedding.from_pretrained(torch.zeros(32, 1), freeze=False)
loader = torch.utils.data.DataLoader(range(32))
net, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1), loader)
for _ in range(2):
    for batch in loader:
        if accelerator.global_step == 2:
            open(f"halted-{os.getpid()}", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.01)
        accelerator.backward(-net(batch).mean())
        optimizer.step()
        optimizer.zero_grad()
print(f"counts {set(net.weight.flatten().tolist())}, DDP {torch.distributed.is_initialized()}")
"""
FINISHED = "counts {2.0}, DDP False"

# It makes its arguments before it imports gradpool, unless it is told otherwise.
TRAINER = """
import sys, torch, transformers
if "early" in sys.argv:
    import gradpool.transformers
args = transformers.TrainingArguments("out", use_cpu=True, report_to=[], max_steps=3)
from gradpool.transformers import Trainer
class Net(torch.nn.Linear):
    def forward(self, x): return {"loss": super().forward(x).square().mean()}
Trainer(model=Net(1, 1), args=args, train_dataset=[{"x": [1.0]}] * 64).train()
print("DDP", torch.distributed.is_initialized())
"""

PLAIN_ACCELERATOR = """
import accelerate, torch, gradpool.torch
net = torch.nn.Linear(1, 1)
optimizer = gradpool.torch.DistributedOptimizer(torch.optim.SGD(net.parameters(), 1), net)
accelerate.Accelerator(cpu=True).prepare(net, optimizer)
"""

# The second rank is killed once, and torchrun starts both again.
NODE = """
import os, torch, gradpool.torch, torch.distributed as dist
dist.init_process_group("gloo")
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
net = torch.nn.Embedding.from_pretrained(torch.zeros(32, 1), freeze=False)
parallel = torch.nn.parallel.DistributedDataParallel(net)
plain = torch.optim.SGD(net.parameters(), 1)
options = {"group": dist.group.WORLD, "reduction": "sum"}
with gradpool.torch.DistributedOptimizer(plain, net, **options) as optimizer:
    for number, batch in enumerate(gradpool.torch.ElasticLoader(range(32))):
        (-parallel(batch).sum()).backward()
        if (number, dist.get_rank(), restarts) == (3, 1, "0"):
            os.kill(os.getpid(), 9)
        optimizer.step()
        optimizer.zero_grad()
print(f"counts {set(net.weight.flatten().tolist())} after {restarts}")
"""

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return tmp_path


def documented(launcher):
    """The page's command for a machine, with two workers."""
    page = (ROOT / "docs/frameworks.md").read_text()
    program, *words = re.search(rf"`({launcher} [^`]*train\.py)`", page)[1].split()
    program = os.path.join(os.path.dirname(sys.executable), program)
    return [program, *("2" if word == "4" else word for word in words)]


def kill_node(launcher):
    for process in [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_a_job_outlives_one_of_two_nodes(server, spawn, folder, launcher):
    (folder / "train.py").write_text(COUNTS)
    program, *words = documented(launcher)
    sockets, addresses = reserve_ports(2)
    nodes = []
    for reserved, address in zip(sockets, addresses, strict=True):
        reserved.close()
        # These nodes share a host, and so cannot both have the default port.
        port = ["--main_process_port", address.split(":")[1]] if launcher == "accelerate" else []
        nodes.append(spawn(program, *words[:-1], *port, words[-1]))
    wait_until(lambda: len(list(folder.glob("halted-*"))) == 4)
    kill_node(nodes[0])
    (folder / "go").touch()
    assert nodes[1].communicate(timeout=PATIENCE)[0].count(FINISHED) == 2
    assert nodes[1].returncode == 0


@pytest.mark.full
def test_a_node_that_is_one_worker_comes_back_after_a_rank_is_killed(server, folder):
    (folder / "train.py").write_text(NODE)
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "docs/nodes.md").read_text(), re.DOTALL)[1]
    path = f"PATH={os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    output = run("env", path, "sh", "-c", commands.replace(" 8 ", " 2 "), timeout=3 * PATIENCE)
    assert output.count("counts {1.0} after 1") == 2


SLURM = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdTimeout=5
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName=node[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[{ports[1]},{ports[2]}] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid(), reason="needs Slurm, and root")
def test_a_slurm_job_outlives_one_of_two_nodes(spawn, folder, monkeypatch):
    sockets, addresses = reserve_ports(3)
    for reserved in sockets:
        reserved.close()
    ports = [address.split(":")[1] for address in addresses]
    settings = SLURM.format(host=socket.gethostname(), ports=ports, folder=folder)
    (folder / "slurm.conf").write_text(settings)
    (folder / "train.py").write_text(COUNTS)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    run("mungekey", "--keyfile=key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "seed")]
    spawn("munged", "--foreground", "--force", "--key-file=key", f"--socket={folder}/munge", *files)
    wait_until((folder / "munge").exists)
    spawn("slurmctld", "-D")
    nodes = [spawn("slurmd", "-D", "-N", name) for name in ("node1", "node2")]
    wait_until(lambda: attempt("sinfo", "-ho%D %t").stdout == "2 idle\n")

    script = [ROOT / "deploy/slurm.sh", "python", "train.py"]
    run("sbatch", "--nodes=2", "--ntasks-per-node=2", "--output=log", *script)
    wait_until(lambda: len(list(folder.glob("halted-*"))) == 4)
    workers = [psutil.Process(int(file.name.split("-")[1])) for file in folder.glob("halted-*")]
    lost = [worker for worker in workers if worker.environ()["SLURMD_NODENAME"] == "node2"]
    for process in [nodes[1], lost[0].parent(), *lost]:
        process.kill()
    wait_until(lambda: "down" in run("sinfo", "-ho%t"))
    (folder / "go").touch()
    wait_until(lambda: "RUNNING" not in run("squeue", "-ho%T"))
    assert (folder / "log").read_text().count(FINISHED) == 2


@pytest.mark.full
def test_a_trainer_has_no_ddp_beside_it(server, folder):
    (folder / "train.py").write_text(TRAINER)
    ours = [*GRADPOOL, "run", "-n", "2", "--", sys.executable, "train.py"]
    assert run(*ours, "early").count("DDP False") == 2
    assert run(*TORCHRUN, "train.py").count("DDP False") == 2


def test_a_worker_that_starts_a_process_group_is_told_the_line_to_change():
    script = "import torch; torch.distributed.init_process_group('gloo')"
    crash = attempt(*GRADPOOL, "run", "--", sys.executable, "-c", script)
    assert crash.returncode != 0
    assert "from gradpool.transformers import Trainer" in crash.stderr


@pytest.mark.full
def test_a_plain_accelerator_under_ddp_stops_with_the_line_to_change(server, folder):
    (folder / "train.py").write_text(PLAIN_ACCELERATOR)
    crash = attempt(*TORCHRUN, "train.py")
    assert crash.returncode != 0
    assert "from gradpool.accelerate import Accelerator" in crash.stderr
