import re
import shlex

from tests.launch.harness import AWKWARD, REPORTER, ROOT, assert_refused, shellcheck


def test_the_manuals_commands_are_accepted(cluster):
    for upload in "dist/jaxinput-0.1.0-py3-none-any.whl", "examples/train_detector.py":
        (cluster.folder / upload).parent.mkdir()
        (cluster.folder / upload).touch()
    manual = (ROOT / "docs" / "launching.md").read_text()
    commands = re.findall(r"^jaxinput launch .*(?:\n .*)*", manual, re.MULTILINE)
    assert len(commands) == 7
    for command in commands:
        _, _, *words = shlex.split(command.replace("\\\n", ""))
        result = cluster.run_command(words[0], "--dry-run", *words[1:])
        assert result.returncode == 0, result.stderr
        assert "train_detector.py" in result.stdout


def test_the_command_hands_on_the_exact_arguments_and_the_status(cluster):
    job = "slurm", "--nodes", 2, "--cpus-per-task", 8, "--"
    assert cluster.run_command(*job, *REPORTER, *AWKWARD, "--help").returncode == 0
    assert [arguments for arguments, _ in cluster.seen()] == [[*AWKWARD, "--help"]] * 2
    assert cluster.run_command("local", "-n", 2, "--", "bash", "-c", "exit 7").returncode == 7
    assert "jaxinput launch gke [options] -- PROGRAM" in cluster.run_command("gke", "--help").stdout
    assert_refused(cluster.run_command("tpu-vm", "--name", "pod", "--", "true"), "--zone")
    assert_refused(cluster.run_command("kubernetes"), "No such command")


def test_a_dry_run_prints_no_terminal_escapes_and_still_works(cluster):
    words = ["\x1b[2J", "a\rb'\u202e", "\x9b"]
    printed = cluster.run("slurm.py", "--nodes", 2, "--cpus-per-task", 1, "--dry-run", "--", *REPORTER, *words).stdout
    assert printed.replace("\n", "").isprintable()
    assert cluster.run_script(printed).returncode == 0
    assert cluster.seen()[0][0] == words


def test_the_peers_setup_script_passes_shellcheck():
    shellcheck((ROOT / "benchmarks" / "peers" / "setup.sh").read_text(), "sh")
