import shlex
import sys

import pytest

from tests.launch.harness import AWKWARD, REPORTER, assert_ended, assert_refused, finish, shellcheck

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers' scripts use Linux tools")

POD = "tpu_vm.py", "--name", "pod", "--zone", "us-west4-a", "--poll-seconds", 0.001
SPOT = *POD, "--accelerator-type", "v5litepod-8", "--runtime-version", "v2-alpha-tpuv5-lite", "--spot"
FAILS_ONCE = "bash", "-c", "echo run >>log; [ -e failed ] || { : >failed; exit 9; }"
LINGERS = "bash", "-c", "trap '' TERM; sleep 100 & echo $$ $!; wait"


def set_states(cluster, states):
    (cluster.folder / "states").write_text(states)


def verbs(cluster):
    return " ".join(call["words"][3] for call in cluster.calls("gcloud"))


def logs(cluster):
    return [" ".join((home / "log").read_text().split()) for home in cluster.workers]


def start_lingering(cluster):
    launcher = cluster.start(*POD, "--", *LINGERS)
    return launcher, [int(pid) for _ in cluster.workers for pid in launcher.stdout.readline().split()[1:]]


def test_every_worker_gets_the_exact_arguments_and_variables(cluster):
    result = cluster.run(*POD, "--project", "p", "--env", "NOTE=" + " ".join(AWKWARD), "--", *REPORTER, *AWKWARD)
    assert result.returncode == 0, result.stderr
    for arguments, environment in cluster.seen():
        assert arguments == AWKWARD
        assert environment["NOTE"] == " ".join(AWKWARD)
        assert environment["JAXINPUT_DISTRIBUTED"] == "1"
    (call,) = cluster.calls("gcloud")
    assert {"pod", "--zone=us-west4-a", "--project=p"} <= set(call["words"])


def test_workers_get_uploads_then_setup_then_the_mount(cluster):
    (cluster.folder / "my notes").write_text("uploaded\n")
    data = cluster.folder / "it's data"
    options = "--upload", "my notes", "--setup", "sed '' 'my notes' >log", "--mount", f"gs://coco:{data}"
    result = cluster.run(*POD, *options, "--file-cache-mb", 500, "--", "bash", "-c", "echo run >>log")
    assert result.returncode == 0, result.stderr
    assert logs(cluster) == ["uploaded run"] * 2
    first, second = (call["words"] for call in cluster.calls("gcsfuse"))
    assert first == second
    assert first[-2:] == ["coco", str(data)]
    assert {"ro", "--file-cache-max-size-mb=500", "--file-cache-cache-file-for-range-read"} <= set(first)
    assert data.is_dir()


def test_a_preempted_slice_is_replaced_and_prepared_again(cluster):
    set_states(cluster, "missing WAITING_FOR_RESOURCES error ACTIVE SUSPENDING SUSPENDED ACTIVE")
    result = cluster.run(*SPOT, "--restarts", 3, "--setup", "echo setup >>log", "--", *FAILS_ONCE)
    assert result.returncode == 0, result.stderr
    assert verbs(cluster) == "list create list list list ssh ssh ssh list list delete create list ssh ssh"
    assert logs(cluster) == ["setup run setup run"] * 2
    assert {"--spot", "--node-id=pod", "--accelerator-type=v5litepod-8"} <= set(cluster.calls("gcloud")[1]["words"])
    assert "billed until you delete it" in result.stderr


def test_a_crash_restarts_on_the_same_slice(cluster):
    set_states(cluster, "ACTIVE")
    assert cluster.run(*SPOT, "--restarts", 1, "--setup", "echo setup >>log", "--", *FAILS_ONCE).returncode == 0
    assert logs(cluster) == ["setup run run"] * 2
    assert "delete" not in verbs(cluster)


def test_restarts_run_out_with_the_programs_status(cluster):
    result = cluster.run(*POD, "--restarts", 1, "--", "bash", "-c", "echo run >>log; echo oops >&2; exit 9")
    assert result.returncode == 9
    assert logs(cluster) == ["run run"] * 2
    assert result.stdout.count("] oops\n") == 4


def test_the_program_does_not_start_after_a_failed_setup(cluster):
    result = cluster.run(*POD, "--setup", "false; true", "--", *FAILS_ONCE)
    assert_refused(result, "preparing the workers failed")
    assert verbs(cluster) == "ssh"


def test_an_interrupted_launch_ends_the_program_on_the_workers(cluster):
    launcher, pids = start_lingering(cluster)
    launcher.terminate()
    assert finish(launcher).returncode == 130
    assert_ended(pids)


def test_an_earlier_launch_is_ended_only_on_request(cluster):
    earlier, pids = start_lingering(cluster)
    assert_refused(cluster.run(*POD, "--", "sleep", 0), "still running here. Add --replace")
    assert earlier.poll() is None
    assert cluster.run(*POD, "--replace", "--", "sleep", 0).returncode == 0
    assert_ended(pids)
    finish(earlier)


@pytest.mark.parametrize(
    ("states", "message"), [("missing FAILED", "the request failed"), ("error", "cannot list the queued")]
)
def test_a_slice_that_cannot_be_had_is_an_error(cluster, states, message):
    set_states(cluster, states)
    assert_refused(cluster.run(*SPOT, "--restarts", 3, "--", "sleep", 0), message)
    assert "ssh" not in verbs(cluster)


def test_a_dry_run_runs_nothing_and_prints_commands_that_work(cluster):
    printed = cluster.run(*SPOT, "--dry-run", "--", *REPORTER, *AWKWARD).stdout
    assert verbs(cluster) == ""
    assert cluster.run_script(printed).returncode == 0
    assert verbs(cluster) == "create ssh"
    assert [arguments for arguments, _ in cluster.seen()] == [AWKWARD, AWKWARD]


def test_every_script_passes_shellcheck(cluster):
    options = *POD, "--replace", "--setup", "echo hi", "--mount", f"coco:{cluster.folder}/my data"
    # The dry run quotes the workers' scripts, whose variables must indeed not expand here.
    shellcheck(cluster.run(*options, "--dry-run", "--", "python", "a b").stdout, "sh", exclude="SC2016")
    cluster.run(*options, "--", *FAILS_ONCE)
    commands = [word for call in cluster.calls("gcloud") for word in call["words"] if word.startswith("--command=")]
    assert len(commands) == 5
    for command in commands:
        shellcheck(shlex.split(command)[-1], "bash")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--spot"], "both --accelerator-type and --runtime-version"),
        (["--upload", "nothing.whl"], "'nothing.whl' does not exist"),
        ([], "gcloud is not on the PATH"),
    ],
)
def test_bad_input_is_refused(cluster, options, message):
    (cluster.bin / "gcloud").unlink()
    assert_refused(cluster.run(*POD, *options, "--", "python"), message)


def test_any_option_reaches_the_command_that_takes_it(cluster):
    options = ["--create=--autocheckpoint-enabled", "--create=--labels=a b", "--ssh=--internal-ip", "--scp=--compress"]
    options += ["--gcloud=--account=me", "--gcsfuse=--billing-project=p", "--mount=data:/data", "--upload=bin"]
    request = "--accelerator-type=v5p-8", "--runtime-version=v2", "--track=alpha"
    printed = cluster.run(*POD, *options, *request, "--dry-run", "--", "true").stdout
    create, copy, mount, run = [shlex.split(text, comments=True) for text in printed.split("\n\n")]
    assert all(words[1] == "alpha" and "--account=me" in words for words in (create, copy, mount, run))
    assert {"--autocheckpoint-enabled", "--labels=a b"} < set(create) and "--labels=a b" not in run
    assert "--compress" in copy and "--internal-ip" in set(mount) & set(run) - set(copy)
    assert "--billing-project=p data /data" in " ".join(mount)
    assert_refused(cluster.run(*POD, options[0], "--", "true"), "--accelerator-type")
