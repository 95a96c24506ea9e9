"""Serve Q-values over gRPC while a background thread trains the Double DQN critic.

It keeps its networks, its replay and a journal of new episodes in LOG_ROOT/EXP_NAME/dqn, and writes
its address to the file `address` there. After a restart or a kill, it still has every episode that
it acknowledged. It also keeps its stored settings, except for the flags that you give."""

from typing import Any

from tfrl.critic.config import CriticConfig, ServerConfig
from tfrl.flags import Given
from tfrl.settings import Settings
from tfrl.training.devices import start_tensorflow
from tfrl.training.processes import core_count, stop_requests
from tfrl.training.run_dir import RunLocation

COMMON_FLAGS = """
    log_root exp_name host port http_port tls_cert tls_key token_file insecure dqn_network
    dqn_layers dueling_net gamma dqn_lr dqn_batch_size dqn_replay_buffer_size dqn_gpu_num json
"""


class Options(Settings):
    location: RunLocation = RunLocation()
    server: ServerConfig = ServerConfig()
    critic: CriticConfig = CriticConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    with stop_requests() as stop:
        threads = options.server.dqn_threads or max(core_count() // 2, 1)
        # One graph more, so that a query need not wait behind an update.
        start_tensorflow(options.server.dqn_gpu_num, threads=threads, graphs=threads + 1)
        from tfrl_server.serving import open_server

        with open_server(options.location.path, options.server) as server:
            status = server.serve(CriticConfig.from_flat(server.stored_flags | given.values), stop)
    print(f"Stopped after {status.updates:,} updates on {status.episodes:,} episodes.")
    return status._asdict()
