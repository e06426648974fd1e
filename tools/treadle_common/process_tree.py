"""Child processes that, with all their descendants, cannot outlive the process that started them.

The children are started by a keeper: this file, run as a script. The keeper is a subreaper, so a descendant stays
below it through any `setsid` or double fork. It holds one end of a pipe from its owner, and kills everything below
itself when that pipe closes, as it does however the owner dies. The owner's own process state is left alone.

Every start pays for the keeper's imports, which is why there are no dataclasses here.
"""

import marshal
import os
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RECORD_BYTES = 48  # Fixed and below PIPE_BUF, so that one read is one record.
_SHELLS = ("sh", "bash", "busybox", "dash", "fish", "ksh", "tcsh", "zsh")
_UNKILLABLE_SECONDS = 30  # A process stuck in a driver survives SIGKILL; its owner must still be able to leave.


class Child:
    """A process to start.

    Attributes:
      command: the program, found on the PATH of `environment`, and its arguments.
      environment: all its variables.
      streams: the owner's descriptors that become its stdin, stdout and stderr.
      keep: other descriptors that it inherits, under the same numbers.
      cores: the CPUs that it may use; empty for all of the owner's.
      group: a process group to join; 0 for a session of its own.
    """

    def __init__(
        self,
        command: list[str],
        environment: dict[str, str],
        streams: tuple[int, int, int] = (0, 1, 2),
        keep: tuple[int, ...] = (),
        cores: tuple[int, ...] = (),
        group: int = 0,
    ) -> None:
        self.command = command
        self.environment = environment
        self.streams = streams
        self.keep = keep
        self.cores = cores
        self.group = group


class ProcessTree:
    """Starts the children, or raises OSError and leaves none. `close` kills whatever is left.

    Attributes:
      pids: the children's process ids, in order.
      empty: whether `exits` has found that every child and descendant is gone.
    """

    def __init__(self, children: list[Child]) -> None:
        import subprocess  # The keeper has no use for it.

        orders, self._lifeline = os.pipe()
        self._news, news = os.pipe()
        shared = {fd for child in children for fd in (*child.streams, *child.keep) if fd > 2}
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(orders), str(news)],
            pass_fds=(orders, news, *shared),
            process_group=0,  # Out of reach of a signal to the owner's group.
        )
        os.close(orders)
        os.close(news)
        self.pids: list[int] = []
        self.empty = False
        self._running: set[int] = set()
        try:
            with open(self._lifeline, "wb", closefd=False) as pipe:
                marshal.dump([vars(child) for child in children], pipe)
            for child in children:
                pid, error, _ = self._receive() or (0, 0, 0)
                if not pid:
                    raise OSError(error, os.strerror(error) if error else "its keeper died", child.command[0])
                self.pids.append(pid)
                self._running.add(pid)
        except BaseException:
            self.close()
            raise

    def fileno(self) -> int:
        """Becomes readable when `exits` has something to say."""
        return self._news

    def exits(self) -> list[tuple[int, int, float]]:
        """The index, return code (-N for signal N) and time of each child that has ended since the last call."""
        ended = []
        while not self.empty and _readable([self._news], 0):
            if record := self._receive():
                records = [record]
            else:
                self.empty = True
                # If the keeper itself was killed, the kernel has killed its children, but not theirs.
                records = [(pid, -signal.SIGKILL, time.time_ns()) for pid in self._running]
                for pid in self._running:
                    send_signal(-pid, signal.SIGKILL)
            for pid, code, nanoseconds in records:
                self._running.remove(pid)
                ended.append((self.pids.index(pid), code, nanoseconds / 1e9))
        return ended

    def members(self) -> dict[int, int]:
        """The process group of every process in the tree, by process id."""
        return {} if self.empty else _descendants(self._keeper.pid)

    def roots(self) -> dict[int, int]:
        """`members`, but only the children and those descendants whose parent has ended."""
        return {} if self.empty else dict(_by_parent().get(self._keeper.pid, []))

    def close(self) -> None:
        """Kills every process in the tree, and waits until they are gone."""
        os.close(self._lifeline)
        deadline = time.monotonic() + _UNKILLABLE_SECONDS
        while _readable([self._news], max(0, deadline - time.monotonic())) and self._receive():
            pass
        os.close(self._news)
        if time.monotonic() < deadline:
            self._keeper.wait()

    def _receive(self) -> tuple[int, int, int] | None:
        record = os.read(self._news, _RECORD_BYTES)
        if not record:
            return None
        pid, code, nanoseconds = map(int, record.split())
        return pid, code, nanoseconds


def send_signal(target: int, number: int) -> None:
    """Signals a process, or the group `-target`, unless it has gone or is another user's."""
    try:
        os.kill(target, number)
    except (ProcessLookupError, PermissionError):
        return


def ask(pid: int, number: int) -> list[int]:
    """Signals a process and not its children, which it may need in order to end well. Returns who was signalled.

    A shell passes no signal on, so what it is running is asked with it.
    """
    asked = [pid]
    for each in asked:
        if os.path.basename(_program(each)) in _SHELLS:
            asked += [child for child, _ in _by_parent().get(each, [])]
    for each in asked:
        send_signal(each, number)
    return asked


def _program(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return ""  # It has ended, or is another user's.


def _send(news: int, pid: int, code: int) -> None:
    try:
        os.write(news, f"{pid} {code} {time.time_ns()}".ljust(_RECORD_BYTES).encode())
    except BrokenPipeError:
        return  # The owner is dead, which the lifeline shows too.


def _readable(descriptors: list[int], seconds: float) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(seconds * 1000)]


def _by_parent() -> dict[int, list[tuple[int, int]]]:
    """The id and group of every process of the machine."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                _, parent, group = stat.read().rpartition(b")")[2].split()[:3]
        except (OSError, ValueError):
            continue  # It ended while we looked.
        children.setdefault(int(parent), []).append((int(name), int(group)))
    return children


def _descendants(ancestor: int) -> dict[int, int]:
    children = _by_parent()
    found = children.pop(ancestor, [])
    for pid, _ in found:
        found.extend(children.pop(pid, []))
    return dict(found)


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _start(child: Child) -> tuple[int, int]:
    """Returns the process id once the program runs, or 0 and the errno."""
    failure, report_failure = os.pipe()
    if pid := os.fork():
        os.close(report_failure)
        error = os.read(failure, 16)
        os.close(failure)
        return (0, int(error)) if error else (pid, 0)
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if child.group:
            os.setpgid(0, child.group)
        else:
            os.setsid()
        if child.cores:
            os.sched_setaffinity(0, child.cores)
        for target, source in enumerate([os.dup(stream) for stream in child.streams]):
            os.dup2(source, target)
        for descriptor in child.keep:
            os.set_inheritable(descriptor, True)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvpe(child.command[0], child.command, child.environment)
    except OSError as error:
        os.write(report_failure, str(error.errno).encode())
    finally:
        os._exit(127)


def _reap(news: int, children: set[int]) -> bool:
    """Reports the children that have ended, and returns whether any process is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in children:
                children.remove(ended[0])
                _send(news, ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def _keep(lifeline: int, news: int) -> None:
    # A batch scheduler signals every process of a job, and the keeper must be the last to go.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    owner = os.getppid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    with open(lifeline, "rb", closefd=False) as pipe:
        children = [Child(**fields) for fields in marshal.load(pipe)]
    shared = {fd for child in children for fd in (*child.streams, *child.keep) if fd > 2}
    for descriptor in (lifeline, news, *shared):
        os.set_inheritable(descriptor, False)
    running: set[int] = set()
    try:
        for child in children:
            pid, error = _start(child)
            _send(news, pid, error)
            if error:
                return
            running.add(pid)
        for descriptor in shared:
            os.close(descriptor)
        # A fork of the owner can hold the lifeline open, hence the look at the parent.
        while _reap(news, running) and os.getppid() == owner:
            ready = _readable([lifeline, woken], 1)
            if lifeline in ready:
                return
            if ready:
                os.read(woken, 4096)
    finally:
        while _reap(news, running):
            for pid in _descendants(os.getpid()):
                send_signal(pid, signal.SIGKILL)
            time.sleep(0.005)


if __name__ == "__main__":
    _keep(int(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # The owner is waiting, and there is nothing to tidy.
