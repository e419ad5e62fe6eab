"""Real hosts, without a launcher to end them: Grain's checkpoints change host count, and failures reach all."""

import os
import socket
import subprocess
import sys

from tests.multihost import small_program


def run_hosts(folder, count, how):
    """Each host's exit code and log."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(8 // count), "no_grpc_proxy": "127.0.0.1"}
    logs, processes = [folder / f"{how}-{number}.log" for number in range(count)], []
    try:
        for number, log in enumerate(logs):
            command = [sys.executable, small_program.__file__, *map(str, (folder, port, count, number, how))]
            with log.open("w") as file:
                processes.append(
                    subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
                )
        # Left to JAX, the others would wait for 300 s.
        return [(process.wait(200), log.read_text()) for process, log in zip(processes, logs, strict=True)]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_state_from_two_hosts_continues_on_four_and_one_failure_ends_every_host(tmp_path):
    for code, log in run_hosts(tmp_path, 2, "program"):
        assert code != 0 and "Failing at" in log, log
        assert "host 1 (" in log and "has failed: ZeroDivisionError: The program's own." in log, log
    for code, log in run_hosts(tmp_path, 4, "record"):
        assert code != 0 and "Failing at" in log, log
        assert "host 3 (" in log and "record 45: It is junk." in log, log
        assert log.count("A Grain dataset wraps this loader") == 1, log


def test_a_host_that_exits_early_ends_every_host(tmp_path):
    for code, log in run_hosts(tmp_path, 2, "exit"):
        assert code != 0 and "host 1 (" in log and "has failed: It has exited" in log, log
        assert "wraps this loader" not in log, log
