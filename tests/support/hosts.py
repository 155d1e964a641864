"""Two hosts on one machine, and the real launchers to start one rank on each.

    with hosts.pair() as pair:
        status, output = pair.horovodrun("train.py", "--max_ep=1").wait()

A host has its own network, host name, mounts and process ids. No namespace has a name, so pairs cannot collide, and
each ends, with every process in it, when the process that made it does, however that happens.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

INTERFACE = "lan0"
ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}
NAMESPACES = ["--net", "--uts", "--mount", "--pid"]
SSHD = "/usr/sbin/sshd"
PACKAGES = {"ip": "iproute2", "unshare": "util-linux", "ssh": "openssh-client", SSHD: "openssh-server"}
LAUNCHER_PACKAGES = {
    "mpirun": {"mpirun": "openmpi-bin"},
    "srun": {"slurmctld": "slurmctld", "slurmd": "slurmd", "srun": "slurm-client"},
}

# The shell stays as the first process, to reap orphans, until its input gives a line or ends.
BOOT = """
hostname "$1"
echo "hosts: files" > nsswitch.conf
mount --bind nsswitch.conf /etc/nsswitch.conf
mount --bind "$1.hosts" /etc/hosts
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
ip link set lo up
echo up
head -n 1
exit
"""
SSH_CONFIG = """
IdentityFile {folder}/key
IdentitiesOnly yes
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
"""
SSHD_CONFIG = """
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
AuthenticationMethods publickey
StrictModes no
SetEnv TMPDIR=/dev/shm
"""
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=node1(10.77.0.1)
AuthType=auth/none
CredType=cred/none
# A requeued job waits this many seconds before it starts again; the default is 120.
AuthInfo=cred_expire=5
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
NodeName=node[1-2] NodeAddr=10.77.0.[1-2]
PartitionName=all Nodes=ALL Default=YES
"""


@cache
def unavailable(launcher=None):
    """Why this machine cannot make the hosts, or run `launcher` on them. None if it can."""
    if sys.platform != "linux":
        return "two hosts need Linux's namespaces"
    if os.geteuid() != 0:
        return "two hosts need root"
    for program, package in {**PACKAGES, **LAUNCHER_PACKAGES.get(launcher, {})}.items():
        if not shutil.which(program):
            return f"{program} is missing: apt install {package}"
    probe = ["unshare", *NAMESPACES, "--fork", "--mount-proc", "ip", "link", "add", "type", "veth"]
    done = subprocess.run(probe, capture_output=True, text=True)
    return f"cannot make namespaces and a veth pair: {done.stderr.strip()}" if done.returncode else None


@contextmanager
def pair(loopback_names=False):
    """Two connected hosts. With `loopback_names` each resolves its own name to 127.0.1.1, as a fresh Debian does."""
    if reason := unavailable():
        raise RuntimeError(reason)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
        first, second = (stack.enter_context(Host(name, folder, loopback_names)) for name in ADDRESSES)
        yield Pair(first, second, folder)


class Result(NamedTuple):
    status: int
    output: str


class Job:
    """Commands that run side by side and share one log."""

    def __init__(self, folder, commands):
        descriptor, name = tempfile.mkstemp(suffix=".log", dir=folder)
        self._log = Path(name)
        with os.fdopen(descriptor, "ab") as log:
            self._processes = [
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) for command in commands
            ]

    @property
    def output(self):
        """Standard output and error so far."""
        return self._log.read_text(errors="replace")

    def wait(self, timeout=120):
        """The first status that is not 0, if any, and the output."""
        deadline = time.monotonic() + timeout
        try:
            statuses = [process.wait(deadline - time.monotonic()) for process in self._processes]
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"Still running after {timeout} s:\n{self.output}") from None
        return Result(next(filter(None, statuses), 0), self.output)

    def wait_until(self, condition, timeout=60):
        """Return once `condition()` holds. Raise, with the output, if the job ends or the time runs out first."""
        deadline = time.monotonic() + timeout
        while True:
            ended = all(process.poll() is not None for process in self._processes)
            if condition():
                return
            if ended or time.monotonic() > deadline:
                raise TimeoutError(f"{'Ended' if ended else 'Timed out'} before the condition held:\n{self.output}")
            time.sleep(0.05)

    def signal(self, number):
        """Signal the launcher (under torchrun, both agents)."""
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                # nsenter stays between us and the command, and does not pass signals on.
                for child in psutil.Process(process.pid).children():
                    child.send_signal(number)


class Host:
    """A set of namespaces, which lives while it is entered as a context."""

    def __init__(self, name, folder, loopback_names):
        self.name, self.address, self._folder = name, ADDRESSES[name], folder
        known = {"localhost": "127.0.0.1", **ADDRESSES, **({name: "127.0.1.1"} if loopback_names else {})}
        (folder / f"{name}.hosts").write_text("".join(f"{address} {host}\n" for host, address in known.items()))
        # Launchers name temporary files by host name and process id, which repeat from pair to pair.
        self.environment = {"TMPDIR": "/dev/shm"}

    def __enter__(self):
        command = ["unshare", *NAMESPACES, "--fork", "--mount-proc", "--kill-child", "sh", "-ec", BOOT, "sh", self.name]
        self._unshare = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=self._folder)
        if not self._unshare.stdout.readline():
            raise RuntimeError(f"{self.name} did not start; the reason is on standard error")
        self.pid = psutil.Process(self._unshare.pid).children()[0].pid
        return self

    def __exit__(self, *error):
        # The kernel kills everything in a process namespace along with its first process.
        self._unshare.communicate(b"\n")

    def command(self, *words, env=None):
        """The command line that runs `words` on this host, in the current folder."""
        variables = [f"{name}={value}" for name, value in {**self.environment, **(env or {})}.items()]
        enter = ["nsenter", f"--target={self.pid}", *NAMESPACES, "env", f"--chdir={Path.cwd()}"]
        return [*enter, *variables, *map(str, words)]

    def start(self, *words, env=None):
        return Job(self._folder, [self.command(*words, env=env)])

    def kill(self, word):
        """Kill the Python programs that have `word` among their arguments. A host sees only its own processes."""
        self.run("sh", "-c", 'kill -KILL $(pgrep -f "^$0 .*$1")', sys.executable, word)

    def run(self, *words, env=None):
        """The output of a command that must succeed. A process id that a rank reports is valid only here."""
        status, output = self.start(*words, env=env).wait()
        if status:
            raise RuntimeError(f"{words} exited with {status} on {self.name}:\n{output}")
        return output


class Pair:
    """Each launcher takes Python's arguments, starts rank 0 on `first` and rank 1 on `second`, and returns a Job.

    `env` reaches both ranks, and `options` go to the launcher.
    """

    def __init__(self, first, second, folder):
        self.first, self.second, self._folder = first, second, folder
        ends = [["name", INTERFACE, "netns", str(host.pid)] for host in (first, second)]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in (first, second):
            host.run("ip", "address", "add", f"{host.address}/24", "dev", INTERFACE)
            host.run("ip", "link", "set", INTERFACE, "up")
        self._start_sshd()

    def horovodrun(self, *args, env=None, options=("--network-interface", INTERFACE)):
        # By address: horovodrun takes its own host's name for a remote one if it resolves to 127.0.1.1.
        slots = f"{self.first.address}:1,{self.second.address}:1"
        launch = ["-m", "horovod.runner.launch", "--gloo", "--disable-cache", "-np", 2, "-H", slots]
        return self.first.start(sys.executable, *launch, *options, sys.executable, *args, env=env)

    def mpirun(self, *args, env=None, options=()):
        launch = ["mpirun", "--allow-run-as-root", "-np", 2, "-H", "node1:1,node2:1"]
        # Each host would bind its rank to the first core, which is the same core.
        launch += ["--bind-to", "none", *(word for name in env or {} for word in ("-x", name))]
        return self.first.start(*launch, *options, sys.executable, *args, env=env)

    def torchrun(self, *args, env=None, options=()):
        launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={self.first.address}"]
        agents = [
            host.command(*launch, f"--node-rank={rank}", *options, "--no-python", sys.executable, *args, env=env)
            for rank, host in enumerate([self.first, self.second])
        ]
        return Job(self._folder, agents)

    def elastic_horovodrun(self, *args, hosts_file):
        """From `first`, on the hosts whose addresses are in the file, one to a line."""
        launch = ["-m", "horovod.runner.launch", "--gloo", "--disable-cache", "--network-interface", INTERFACE]
        launch += ["-np", 1, "--min-np", 1, "--max-np", 2, "--slots", 1, "--blacklist-cooldown-range", 1, 1]
        launch += ["--host-discovery-script", f"cat {hosts_file}"]
        return self.first.start(sys.executable, *launch, sys.executable, *args)

    def elastic_torchrun(self, host, *args):
        """One host's agent. They meet on `second`, and `first` has rank 0 whenever it takes part."""
        launch = ["-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=5", f"--local-addr={host.address}"]
        launch += ["--rdzv-backend=c10d", f"--rdzv-endpoint={self.second.address}", "--rdzv-id=job"]
        launch += ["--rdzv-conf=last_call_timeout=1,keep_alive_interval=2"]
        return host.start(sys.executable, *launch, *args, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1})

    def srun(self, *args, env=None, options=()):
        self.start_slurm()
        return self.first.start("srun", "--nodes=2", "--ntasks-per-node=1", *options, sys.executable, *args, env=env)

    def start_slurm(self):
        """Start Slurm, once. After this, `first.run` can call sbatch, scontrol, scancel and squeue."""
        config = self._folder / "slurm.conf"
        if config.exists():
            return
        config.write_text(SLURM_CONFIG)
        for host in (self.first, self.second):
            host.environment["SLURM_CONF"] = config
            host.run("mkdir", "/run/slurmctld", "/run/slurmd")
        daemons = [(self.first, "slurmctld"), (self.first, "slurmd"), (self.second, "slurmd")]
        slurm = Job(self._folder, [host.command(daemon, "-D") for host, daemon in daemons])
        slurm.wait_until(lambda: self.first.start("sinfo", "-h", "-o%D %t").wait().output.strip() == "2 idle")

    def hide(self, folder):
        """Give the second host an empty folder of its own in place of `folder`, as with no shared file system."""
        self.second.run("mount", "-t", "tmpfs", "none", folder)

    def cut(self):
        """Pull the cable: packets vanish and no connection is closed."""
        self.second.run("ip", "link", "set", INTERFACE, "down")

    def _start_sshd(self):
        folder = self._folder
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        (folder / "ssh_config").write_text(SSH_CONFIG.format(folder=folder))
        (folder / "sshd_config").write_text(SSHD_CONFIG.format(folder=folder))
        self.first.run("mount", "--bind", folder / "ssh_config", "/etc/ssh/ssh_config")
        self.second.run("mkdir", "/run/sshd")
        sshd = self.second.start(SSHD, "-D", "-e", "-f", folder / "sshd_config")
        sshd.wait_until(lambda: "Server listening" in sshd.output)
