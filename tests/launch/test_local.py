import json
import re
import signal
import sys
from multiprocessing.shared_memory import SharedMemory

import pytest

from jaxinput.launchers.local import GUARD
from tests.launch.harness import AWKWARD, PYTHON, ROOT, assert_ended, assert_refused, finish, shellcheck

PRINTER = [*PYTHON, "-c", "import json,os,sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"]
# Like a JAX host, it survives SIGTERM. So does the child that it starts.
STUBBORN = "trap '' TERM; sleep 100 & echo $$ $!; "


def pids_in(lines):
    return [int(pid) for line in lines for pid in line.split()[2:]]


def test_each_host_gets_its_settings_and_the_exact_arguments(cluster):
    cluster.environment["JAXINPUT_DISTRIBUTED"] = "1"
    result = cluster.run("local.py", "-n", 3, "--devices-per-process", 2, "--", *PRINTER, *AWKWARD)
    assert (result.returncode, result.stderr) == (0, "")
    addresses = set()
    for host, line in zip(range(3), sorted(result.stdout.splitlines()), strict=True):
        arguments, environment = json.loads(line.removeprefix(f"[host {host}] "))
        assert arguments == AWKWARD
        assert environment.items() >= {
            ("JAXINPUT_PROCESS_ID", str(host)),
            ("JAXINPUT_NUM_PROCESSES", "3"),
            ("JAX_NUM_CPU_DEVICES", "2"),
            ("JAX_PLATFORMS", "cpu"),
            ("NO_GCE_CHECK", "true"),
        }
        assert "JAXINPUT_DISTRIBUTED" not in environment
        addresses |= {environment["JAX_COORDINATOR_ADDRESS"], environment["JAX_COORDINATOR_BIND_ADDRESS"]}
    (address,) = addresses
    assert re.fullmatch(r"127\.0\.0\.1:\d+", address)


@pytest.mark.parametrize("proxy", [{}, {"https_proxy": "http://127.0.0.1:9"}])
def test_a_proxy_is_bypassed_only_where_there_is_one(cluster, proxy):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        cluster.environment.pop(name, None)
    cluster.environment.update(proxy)
    printed = cluster.run("local.py", "-n", 1, "--dry-run", "--", "true").stdout
    assert ("no_grpc_proxy=127.0.0.1" in printed) == bool(proxy)


def test_the_hosts_form_one_jax_cluster(cluster):
    program = """
import os, jax
jax.distributed.initialize(
    num_processes=int(os.environ["JAXINPUT_NUM_PROCESSES"]),
    process_id=int(os.environ["JAXINPUT_PROCESS_ID"]),
    cluster_detection_method="deactivate",
)
print("process", jax.process_index(), "sees", jax.device_count())
"""
    result = cluster.run("local.py", "-n", 2, "--devices-per-process", 3, "--", sys.executable, "-c", program)
    assert result.returncode == 0, result.stdout
    assert "[host 0] process 0 sees 6" in result.stdout
    assert "[host 1] process 1 sees 6" in result.stdout


def test_every_line_of_both_streams_arrives_whole(cluster):
    program = "import sys\nfor i in range(2000): print(i, 'x' * 99)\nsys.stderr.write('no newline')"
    lines = cluster.run("local.py", "-n", 2, "--", *PYTHON, "-c", program).stdout.splitlines()
    for label in "[host 0] ", "[host 1] ":
        own = [line.removeprefix(label) for line in lines if line.startswith(label)]
        assert own == [*(f"{i} {'x' * 99}" for i in range(2000)), "no newline"]


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [("exit 3", 3, "host 1 exited with status 3"), ("kill -s KILL $$", 137, "host 1 was killed by signal 9")],
)
def test_one_failure_stops_all(cluster, ending, status, cause):
    script = f"""{STUBBORN}
        if [ "$JAXINPUT_PROCESS_ID" = 0 ]; then : >started; wait; fi
        until [ -e started ]; do sleep 0.02; done; {ending}"""
    result = cluster.run("local.py", "-n", 2, "--", "/bin/sh", "-c", script)
    assert result.returncode == status
    assert cause in result.stderr
    assert_ended(pids_in(result.stdout.splitlines()))


def test_the_deadline_stops_all(cluster):
    result = cluster.run("local.py", "-n", 2, "--deadline", 0.2, "--", "sleep", 100)
    assert result.returncode == 124
    assert "deadline of 0.2 s passed (hosts still running: 0, 1)" in result.stderr


def test_killing_the_launcher_leaves_no_orphan(cluster):
    launcher = cluster.start("local.py", "-n", 2, "--", "/bin/sh", "-c", STUBBORN + "wait")
    pids = pids_in([launcher.stdout.readline(), launcher.stdout.readline()])
    launcher.kill()
    finish(launcher)
    assert_ended(pids)


def test_a_stopped_host_leaves_no_shared_memory(cluster):
    program = """
import time
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(create=True, size=16)
print(memory.name)
time.sleep(100)
"""
    launcher = cluster.start("local.py", "-n", 1, "--", *PYTHON, "-c", program)
    name = launcher.stdout.readline().split()[-1]
    launcher.send_signal(signal.SIGINT)
    assert finish(launcher).returncode == 130
    with pytest.raises(FileNotFoundError):
        SharedMemory(name)


def test_sigterm_reaches_the_hosts_as_a_preemption_notice(cluster):
    script = "trap 'echo saved; exit' TERM; sleep 100 & echo started; wait"
    launcher = cluster.start("local.py", "-n", 2, "--", "/bin/sh", "-c", script)
    assert all("started" in launcher.stdout.readline() for _ in range(2))
    launcher.terminate()
    assert sorted(finish(launcher).stdout.splitlines()) == ["[host 0] saved", "[host 1] saved"]


def test_a_dry_run_prints_commands_that_do_the_same(cluster):
    printed = cluster.run("local.py", "-n", 2, "--dry-run", "--", *PRINTER, *AWKWARD).stdout
    seen = [json.loads(line) for line in cluster.run_script(printed).stdout.splitlines()]
    assert [(arguments, env["JAXINPUT_PROCESS_ID"]) for arguments, env in seen] == [
        (AWKWARD, "0"),
        (AWKWARD, "1"),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", 0, "--", "sleep"], "a whole number above 0"),
        (["-n", 2, "--deadline", "nan", "--", "sleep"], "a number above 0"),
        (["-n", 2], "give the program to run"),
        (["-n", 2, "--", "no-such-program"], "cannot run 'no-such-program'"),
    ],
)
def test_bad_input_is_refused(cluster, words, message):
    assert_refused(cluster.run("local.py", *words), message)


def test_the_guard_passes_shellcheck(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "launch")
    shellcheck(GUARD, "sh")
