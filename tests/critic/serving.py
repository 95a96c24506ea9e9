"""The real server on a loopback port, in a thread: it starts far sooner than a process."""

import concurrent.futures
import contextlib
import threading

from tests.support import wait_until
from tfrl.critic.config import CriticConfig, ServerConfig
from tfrl_server.serving import open_server


@contextlib.contextmanager
def served(run, address=":0", **flags):
    """Serves the critic of the folder `run` on the port of `address`, and gives its address."""
    file, stop = run / "dqn" / "address", threading.Event()
    file.unlink(missing_ok=True)
    config = ServerConfig.from_flat(flags | {"port": int(address.rpartition(":")[2])})

    def serve():
        with open_server(run, config) as server:
            return server.serve(CriticConfig.from_flat(server.stored_flags | flags), stop)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        serving = thread.submit(serve)
        try:
            wait_until(lambda: file.exists() or serving.done())
            yield file.read_text().strip() if file.exists() else serving.result()
        finally:
            stop.set()
        serving.result()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
