import re
import shlex

from tests.launch.harness import ROOT, shellcheck


def test_the_manuals_commands_are_accepted(cluster):
    for upload in "dist/jaxinput-0.1.0-py3-none-any.whl", "examples/train_detector.py":
        (cluster.folder / upload).parent.mkdir()
        (cluster.folder / upload).touch()
    manual = (ROOT / "docs" / "launching.md").read_text()
    commands = re.findall(r"^python launch/.*(?:\n .*)*", manual, re.MULTILINE)
    assert len(commands) == 5
    for command in commands:
        _, launcher, *words = shlex.split(command.replace("\\\n", ""))
        result = cluster.run(launcher.removeprefix("launch/"), "--dry-run", *words)
        assert result.returncode == 0, result.stderr
        assert "train_detector.py" in result.stdout


def test_the_peers_setup_script_passes_shellcheck():
    shellcheck((ROOT / "benchmarks" / "peers" / "setup.sh").read_text(), "sh")
