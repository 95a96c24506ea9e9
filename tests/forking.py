"""Starts the tests' tfrl commands by forking a process that has already imported TensorFlow.

The import takes most of a short command's time. A forked command is still a child of the tests'
process, with its own pipes, signals and exit status. It is started afresh if it has a prefix or
other settings for TensorFlow. So are the commands that a forked one starts, and all scripts.
"""

import atexit
import ctypes
import functools
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import threading

_SET_CHILD_SUBREAPER = 36  # From linux/prctl.h.
_READ_AT_IMPORT = ("TF_", "XLA_", "KERAS_", "CUDA_", "OMP_", "PYTHON")
_WITHOUT_TENSORFLOW = ("evolve", "impala-actor", "critic-status", "rouge", "compare")
_MAX_REQUEST = 2**17
_lock = threading.Lock()
Popen = subprocess.Popen


def _settings(environment):
    return {name: x for name, x in environment.items() if name.startswith(_READ_AT_IMPORT)}


@functools.cache
def _server():
    """Returns the socket of the process that forks, and the settings that it started with."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = Popen([sys.executable, "-P", __file__], stdin=theirs)
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours, _settings(os.environ)


class ForkingPopen(Popen):
    """`subprocess.Popen`, except for how `python -m tfrl` starts."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        words = [] if given["shell"] else [str(x) for x in given["args"] if x != "-P"]
        environment = dict(given["env"] or os.environ)
        with _lock:
            if (
                words[:3] != [sys.executable, "-m", "tfrl"]
                or set(words[3:4]) & set(_WITHOUT_TENSORFLOW)
                or _settings(environment) != _server()[1]
            ):
                super()._execute_child(*arguments)
                return
            request = [words[3:], environment, os.path.abspath(given["cwd"] or ".")]  # noqa: PTH100
            ends = given["p2cread"], given["c2pwrite"], given["errwrite"]
            streams = [number if end == -1 else end for number, end in enumerate(ends)]
            self.pid = _fork([*request, given["start_new_session"]], streams)
        self._child_created = True
        pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        self._close_pipe_fds(*(given[name] for name in pipes))


def _fork(request, streams):
    """Returns the new process's id. It is born an orphan, and this process adopts it."""
    prctl, (server, _) = ctypes.CDLL(None).prctl, _server()
    prctl(_SET_CHILD_SUBREAPER, 1)
    try:
        socket.send_fds(server, [json.dumps(request).encode()], streams)
        pid = int(server.recv(16))
        server.recv(16)  # The process in between has ended.
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0)
    return pid


def _serve():
    """Forks for each request. It returns only in a new process, which is then ready to run."""
    from tfrl.training.devices import _import_tensorflow, _silenced_stderr

    with _silenced_stderr():
        _import_tensorflow()
    tests = socket.socket(fileno=0)
    while True:
        request, streams, _, _ = socket.recv_fds(tests, _MAX_REQUEST, 3)
        if not request:
            os._exit(0)
        if between := os.fork():
            os.waitpid(between, 0)
            for stream in streams:
                os.close(stream)
            tests.send(b"adopted")
        elif pid := os.fork():
            tests.send(str(pid).encode())
            os._exit(0)
        else:
            break
    tests.detach()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Python's streams remember whether the files that they began with could seek.
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.argv[1:], environment, folder, has_own_session = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    if has_own_session:
        os.setsid()


if __name__ == "__main__":
    _serve()
    runpy.run_module("tfrl", run_name="__main__", alter_sys=True)
