"""Two hosts on one machine. Each has a torchrun, a working folder, a cache and a temporary folder of its own.

Where namespaces are allowed, each also has its own network, joined to the other's by one cable, and its own name, and
cannot see the other's folders. Elsewhere, or with HOSTS_ON_LOOPBACK=1, they share the loopback interface.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.ranks import free_port

PATIENCE = 240  # seconds, for a loaded machine
_ADDRESSES = ("192.0.2.1", "192.0.2.2")


class Host:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.name = socket.gethostname()
        self.address = "127.0.0.1"  # as the other host is told it
        self.cable = None
        self.agent = None
        self._enter = []
        self._seen = set()
        for own in ("cache", "tmp"):
            (self.folder / own).mkdir(parents=True)

    def run(self, *command):
        subprocess.run([*self._enter, *map(str, command)], check=True, capture_output=True)

    def torchrun(self, *arguments, environment=()):
        own = {"XDG_CACHE_HOME": self.folder / "cache", "HF_HOME": self.folder / "cache", "TMPDIR": self.folder / "tmp"}
        command = [*self._enter, "env", "-C", self.folder] if self._enter else []
        command += [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
        with (self.folder / "log").open("a") as log:
            variables = os.environ | dict(environment) | own
            self.agent = subprocess.Popen(command, cwd=self.folder, env=variables, stdout=log, stderr=log)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert (self.agent.poll() is None and time.monotonic() < deadline) or condition(), self.log
            time.sleep(0.02)

    def exit_code(self):
        self.wait_until(lambda: self.agent.poll() is not None)
        return self.agent.returncode

    def signal_all(self, number):
        """The agent and its workers, which torchrun starts in sessions of their own."""
        if self.agent and self.agent.poll() is None:
            agent = psutil.Process(self.agent.pid)
            agent.suspend()  # or it might start others meanwhile
            self._seen |= {agent, *agent.children(recursive=True)}
        for process in self._seen:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        if self.agent:
            self.agent.wait()

    def fall_silent(self):
        """Nothing tells the other host, as nothing would after a power cut."""
        if self.cable:
            self.run("ip", "link", "set", self.cable, "down")
        else:
            self.signal_all(signal.SIGSTOP)


@contextmanager
def two_hosts():
    hosts = [Host("first"), Host("second")]
    with ExitStack() as stack:
        if not os.environ.get("HOSTS_ON_LOOPBACK"):
            try:
                _separate(hosts, stack)
            except (OSError, subprocess.CalledProcessError):
                for host in hosts:
                    host._enter = []
        for host in hosts:
            stack.callback(host.kill)
        yield hosts


def rendezvous(hosts, processes=1):
    """torchrun's flags for each host. The first gets rank 0."""
    meeting = [f"--master_addr={hosts[0].address}", f"--master_port={free_port()}"]
    return [["--nnodes=2", f"--nproc_per_node={processes}", f"--node_rank={at}", *meeting] for at in (0, 1)]


def _separate(hosts, stack):
    """The namespaces have no names, so they and the cable vanish with their last process, however a test ends."""
    names, cable, holders = [f"{host.folder.name}-host" for host in hosts], f"veth{secrets.token_hex(4)}", []
    for host in hosts:
        command = ["unshare", "--net", "--uts", "--mount", "--propagation=private", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        if not stack.enter_context(holder).stdout.readline():
            raise PermissionError("no namespaces")
        holders.append(holder.pid)
        host._enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount"]
    hosts[0].run("ip", "link", "add", f"{cable}0", "type", "veth", "peer", "name", f"{cable}1", "netns", holders[1])
    for at, host in enumerate(hosts):
        # As on Debian and Ubuntu, a host's own name stands for a loopback address.
        known = f"127.0.0.1 localhost\n127.0.1.1 {names[at]}\n{_ADDRESSES[1 - at]} {names[1 - at]}\n"
        (host.folder / "hosts").write_text(known)
        host.run("mount", "--no-mtab", "--bind", host.folder / "hosts", "/etc/hosts")
        host.run("mount", "--no-mtab", "-t", "tmpfs", "hidden", hosts[1 - at].folder)
        host.run("hostname", names[at])
        host.run("ip", "address", "add", f"{_ADDRESSES[at]}/24", "dev", f"{cable}{at}")
        for link in ("lo", f"{cable}{at}"):
            host.run("ip", "link", "set", link, "up")
    for at, host in enumerate(hosts):
        host.name, host.address, host.cable = names[at], names[at], f"{cable}{at}"
