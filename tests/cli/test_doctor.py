import shutil
import subprocess
import sys
import time

import msgspec
import pytest
from click.testing import CliRunner

import jaxinput
from jaxinput.cli.main import main
from jaxinput.doctor import advice, examination

SMALL = ["--set", "image_size=64", "--set", "max_level=4"]


def doctor(*arguments):
    return CliRunner().invoke(main, ["doctor", *SMALL, *map(str, arguments)])


def test_one_host_without_data():
    result = doctor("--mesh", "data=4, model=2")
    assert result.exit_code == 0, result.output
    assert "8 x cpu on 1 host, as the mesh {'data': 4, 'model': 2}" in result.output
    assert "128 rows a step, dense" in result.output and "GB/s" in result.output
    assert "JAX has only CPU devices" in result.output and "Problems" not in result.output


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--mesh", "data=3"], 2, "has 3 devices, and JAX finds 8"),
        (["--mesh", "data=4,data=2"], 2, "distinct axes"),
        (["--batch-size", 12], 1, "global_batch_size=12 cannot be split over the 8 shards"),
        (["--data", "nowhere\x1b"], 1, "does not exist"),
    ],
)
def test_bad_input(arguments, status, message):
    result = doctor(*arguments)
    assert (result.exit_code, message in result.output, "\x1b" in result.output) == (status, True, False)


@pytest.fixture(scope="module")
def host():
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.02)
            return super().__getitem__(index)

    return examination.examine(lambda: jaxinput.Loader(Slow([{"x": 1}] * 8), [], global_batch_size=8))


def changed(host, name="host 1", work=(), **fields):
    return msgspec.structs.replace(host, name=name, work=msgspec.structs.replace(host.work, **dict(work)), **fields)


def test_a_slow_mount_is_measured_and_the_advice_silences_itself(host):
    assert host.work.read_seconds >= 0.02
    slow = changed(host, cores=100, work={"read_seconds": 0.05, "cpu_seconds": 0.01, "transfer_seconds": 1e-9})
    (note,) = advice.advice([slow], "gpu")
    assert "A mounted bucket" in note and "reads_in_flight=512" in note
    assert advice.advice([changed(slow, work={"reads_in_flight": 512})], "gpu") == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shared_bytes": 64 << 20, "work": {"shared_bytes": 7 << 30}, "memory": 1 << 40}, "need 7 GiB"),
        ({"memory": 1 << 20, "work": {"batch_bytes": 1 << 20}}, "over half of the free memory"),
        ({"work": {"transfer_seconds": 1e6}}, "transfer is slower than building. Use compact=True"),
        ({"work": {"transposed": ["images"]}}, "transposes images on the host"),
        ({"work": {"rows": 8}}, "builds 3 times its share"),
        ({"cores": 3}, "under half the cores"),
        ({"versions": {"jax": "0.1"}}, "jax is 0.1, where host 0 has 0.2"),
    ],
)
def test_each_kind_of_advice_names_its_host(host, changes, message):
    work = {"rows": 2, "read_seconds": 0, "transfer_seconds": 1e-9, "shared_bytes": 0}
    sound = changed(host, "host 0", work, cores=8, versions={"jax": "0.2"})
    assert advice.advice([sound] * 3, "gpu") == []
    (note,) = advice.advice([sound, changed(sound, **changes), sound], "gpu")
    assert note.startswith("host 1: ") and message in note


def test_other_settings_or_bytes_are_problems(host):
    assert advice.problems([host, changed(host)]) == []
    (problem,) = advice.problems([host, changed(host, work={"facts": host.work.facts | {"seed": "5"}}), host])
    assert problem.startswith("host 1: seed is 5, where host 0")
    (problem,) = advice.problems([host, changed(host, work={"digests": host.work.digests | {"x": "0"}}), host])
    assert problem.startswith("host 1: other bytes than the rest in x.")


def test_of_three_hosts_one_has_other_pixels_and_one_has_no_data(tmp_path):
    jaxinput.write_shapes(tmp_path / "0", 2, image_sides=(64, 96), object_sides=(16, 32))
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    for picture in (tmp_path / "1").rglob("*.jpg"):  # Another quantisation table, in a file of the same size.
        content = bytearray(picture.read_bytes())
        content[content.index(b"\xff\xdb") + 5] += 1
        picture.write_bytes(content)
    program = [sys.executable, "-m", "jaxinput"]
    script = f'JAX_TRANSFER_GUARD=disallow exec "$@" --data {tmp_path}/$JAXINPUT_PROCESS_ID/annotations.json'
    launcher = [*program, "launch", "local", "-n", "3", "--deadline", "300", "--", "sh", "-c", script, "sh"]
    done = subprocess.run([*launcher, *program, "doctor", *SMALL, "--batch-size=6"], capture_output=True, text=True)
    assert done.returncode == 1, done.stdout
    assert "3 x cpu on 3 hosts" in done.stdout and "Traceback" not in done.stdout
    problems = done.stdout.partition("Problems:")[2].partition("To change")[0].splitlines()[1:3]
    assert "host 2" in problems[0] and "does not exist" in problems[0]
    assert "host 1" in problems[1] and "other bytes than the rest in images." in problems[1]
