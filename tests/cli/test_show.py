import shlex

import pytest
from click.testing import CliRunner
from PIL import Image

import jaxinput
from jaxinput.cli.main import main


def run(*arguments):
    return CliRunner().invoke(main, ["show", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return jaxinput.write_shapes(tmp_path_factory.mktemp("specks"), 12, image_sides=(100, 140), object_sides=(6, 6))


def test_the_page_gives_a_verdict_and_its_suggested_flags_deliver(data, tmp_path):
    out = tmp_path / "new" / "report.html"
    arguments = ["retinanet", "--data", data, "--set", "image_size=128", "--out", out, "--rows", 2]
    lines = run(*arguments).stdout.splitlines()
    assert lines[0].startswith("The anchors don't fit this data. 0% of")
    assert "The anchors don&#x27;t fit this data." in out.read_text(encoding="utf-8")
    share, flags = lines[-2].strip().split(" with ")
    assert run(*arguments, *shlex.split(flags)).stdout.startswith(f"The anchors fit this data. {share} of")


def test_the_sheet_is_that_of_the_given_step_seed_and_rows(data, tmp_path):
    out = tmp_path / "sheet.PNG"
    options = "--step 7 --step 90 --seed 3 --batch-size 24 --rows 20:22 --columns 4 --width 500 --set image_size=128"
    assert run("efficientdet-d0", "--data", data, "--out", out, *options.split()).exit_code == 0
    loader = jaxinput.load("efficientdet_d0", data=data, image_size=128, global_batch_size=24, seed=3)
    expected = jaxinput.show(loader, [7, 90], rows=range(20, 22)).sheet(columns=4, width=500)
    assert Image.open(out).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out annotations.json", "ends in .html or .png"),
        ("--rows many", "is not a count or FIRST:END"),
        ("--mode eval --step 1", "There is no step 1"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(data, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    result = run("retinanet", "--data", data, *options.split())
    assert result.exit_code and message in result.stderr
    assert not list(tmp_path.iterdir())


def test_without_a_config_the_records_are_drawn(data, tmp_path):
    assert run("--data", data, "--rows", "3:5", "--out", tmp_path / "a.html").exit_code == 0
    assert "2 of 12 rows, from 3 to 4" in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "Give a CONFIG" in run("--data", data, "--step", 3, "--out", tmp_path / "b.html").stderr
