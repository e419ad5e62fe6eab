from tests.launch.harness import AWKWARD, REPORTER, assert_refused, shellcheck

JOB = "slurm.py", "--nodes", 2, "--cpus-per-task", 8


def test_every_node_gets_the_exact_arguments_and_variables(cluster):
    result = cluster.run(*JOB, "--env", "NOTE=" + ",".join(AWKWARD), "--", *REPORTER, *AWKWARD)
    assert result.returncode == 0, result.stderr
    for arguments, environment in cluster.seen():
        assert arguments == AWKWARD
        assert environment["NOTE"] == ",".join(AWKWARD)
        assert environment["JAXINPUT_DISTRIBUTED"] == "1"


def test_srun_gets_the_shape_of_the_job_and_gives_its_status(cluster):
    result = cluster.run(*JOB, "--tasks-per-node", 4, "--srun=--comment=a b", "--", "bash", "-c", "exit 7")
    assert result.returncode == 7
    (call,) = cluster.calls("srun")
    assert set(call["words"]) >= {
        *("--nodes=2", "--ntasks=8", "--ntasks-per-node=4", "--cpus-per-task=8"),
        *("--label", "--kill-on-bad-exit=1", "--comment=a b"),
    }
    shellcheck(call["words"][-1], "sh")


def test_a_dry_run_runs_nothing_and_prints_a_command_that_works(cluster):
    printed = cluster.run(*JOB, "--dry-run", "--", *REPORTER, *AWKWARD).stdout
    assert cluster.calls("srun") == []
    assert cluster.run_script(printed).returncode == 0
    assert [arguments for arguments, _ in cluster.seen()] == [AWKWARD, AWKWARD]
    shellcheck(cluster.run(*JOB, "--dry-run", "--", "python", "my train.py").stdout, "sh")


def test_bad_input_is_refused(cluster):
    assert_refused(cluster.run(*JOB, "--env", "A B=1", "--", "sleep"), "expected NAME=VALUE")
    (cluster.bin / "srun").unlink()
    assert_refused(cluster.run(*JOB, "--", "sleep"), "srun is not on the PATH")
