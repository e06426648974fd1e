"""Two hosts with their own names and addresses: network namespaces that are joined only to each other."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest

NAMES, ADDRESSES = ("alder", "birch"), ("10.0.0.1", "10.0.0.2")
_COMMANDS = {"treadle": "treadle.cli.main", "treadle-run": "treadle_launcher"}
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


class Hosts:
    def __init__(self, folder, resources):
        """Skips the test where the system refuses. `resources` ends every process, and with them the namespaces."""
        if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name, path=_PATH)]:
            pytest.skip(f"needs {', '.join(missing)}")
        self._folder, self._resources, self._holders = folder, resources, []
        # Each command brings its imports, as an installed one does: the launcher keeps Bazel's from its ranks.
        imports = os.pathsep.join(map(os.path.abspath, sys.path))
        prelude = f'#!/bin/sh\nexport PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{imports}"\n'
        for name, module in _COMMANDS.items():
            (folder / name).write_text(f'{prelude}exec "{sys.executable}" -m {module} "$@"\n')
            (folder / name).chmod(0o755)
        self._environment = os.environ | {"PATH": f"{folder}:{_PATH}", "HF_HUB_OFFLINE": "1"}
        self._hold(["unshare", "--user", "--map-root-user", "--net", "--uts"])
        self._hold([*self._enter(0), "unshare", "--net", "--uts"])
        pair = f"ip link add wire type veth peer name wire netns {self._holders[1].pid}"
        if (made := self.start(0, pair)).wait():
            pytest.skip(f"this system refuses a veth pair: {made.log.read_text()}")
        for host, (name, address) in enumerate(zip(NAMES, ADDRESSES, strict=True)):
            self.run(host, f"ip address add {address}/24 dev wire; ip link set wire up; ip link set lo up")
            self.run(host, f'"{sys.executable}" -c \'import socket; socket.sethostname("{name}")\'')

    def start(self, host, script, **variables):
        """A shell script on that host. Its stdout is a pipe, and its stderr the file `log`."""
        return self._start([*self._enter(host), "sh", "-ec", script], variables)

    def run(self, host, script):
        process = self.start(host, script)
        assert process.wait() == 0, process.log.read_text()

    def _enter(self, host):
        return ["nsenter", f"--target={self._holders[host].pid}", "--user", "--net", "--uts", "--preserve-credentials"]

    def _hold(self, unshare):
        holder = self._start([*unshare, "sh", "-c", "echo; exec cat"], {})
        if not holder.stdout.readline():
            pytest.skip(f"this system refuses network namespaces: {holder.log.read_text()}")
        self._holders.append(holder)

    def _start(self, command, variables):
        log = self._folder / f"{len(list(self._folder.glob('*.log')))}.log"
        with log.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            process = subprocess.Popen(command, env=self._environment | variables, text=True, **pipes)
        process.log = log
        self._resources.enter_context(process)
        self._resources.callback(lambda: process.poll() is None and signal_all(family(process), 9))
        return process


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
