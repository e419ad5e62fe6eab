import re
import time

import pytest
from click.testing import CliRunner

import jaxinput
from jaxinput.cli.main import main
from jaxinput.measuring import profile


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(jaxinput.write_shapes(tmp_path_factory.mktemp("data"), 9))


def run(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return result.exit_code, result.output


def test_the_demo_prints_sharded_fields_and_a_rate():
    code, output = run("demo", "--steps", "2")
    assert code == 0
    assert "on 8 CPU devices" in output
    assert re.search(r"images +float32 +\(16, 512, 512, 3\) +per device \(2, 512, 512, 3\)", output)
    assert re.search(r"32 images in .* images/s", output)


def test_the_demo_takes_a_config_and_data(data):
    code, output = run("demo", "ssd", "--data", data, "--steps", "1", "--batch-size", "8", "--set", "dtype=bfloat16")
    assert code == 0
    assert "ssd on 9 records" in output
    assert re.search(r"images +bfloat16 +\(8, 300, 300, 3\)", output)


def test_bench_prints_the_floor_the_stages_and_the_cores(data):
    code, output = run(
        "bench",
        "--data",
        data,
        "--seconds",
        "0.01",
        "--set",
        "image_size=64",
        "--set",
        "num_workers=0",
        "--target",
        "4600",
    )
    assert code == 0
    for part in ("of the floor", "decode floor", "label_anchors", "transfer", "Bottleneck: ", "4,600 images/s would"):
        assert part in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench"], "--data PATH"),
        (["demo", "--data", "/no/such/file.json"], "/no/such/file.json"),
        (["demo", "efficientdet_d00"], "Did you mean 'efficientdet_d0'"),
        (["demo", "--set", "imagesize=3"], "Did you mean 'image_size'"),
        (["demo", "--data", None, "--batch-size", "9"], "global_batch_size=16"),
    ],
)
def test_a_failure_is_one_message(data, arguments, message):
    code, output = run(*(argument or data for argument in arguments))
    assert code == 1
    assert output.startswith("Error: ")
    assert message in output


@pytest.mark.parametrize(
    ("cpu", "wait", "transfer", "bottleneck", "advice"),
    [
        ({"decode": 2.0}, 50.0, 0.1, "storage", "reads_in_flight=70"),
        ({"decode": 2.0}, 0.0, 5.0, "transfer", "compact=True"),
        ({"decode": 2.0}, 0.0, 0.1, "decoding", 'cache="decoded"'),
        ({"decode": 2.0, "write": 3.0}, 0.0, 0.1, "rendering into the batch", "smaller image size"),
        ({"decode": 2.0, "flip": 3.0}, 0.0, 0.1, "the transform 'flip'", "recipe.remove('flip')"),
    ],
)
def test_the_bottleneck_is_named_with_its_setting(shapes, cpu, wait, transfer, bottleneck, advice):
    loader = jaxinput.load("efficientdet_d0", data=shapes, global_batch_size=8, image_size=32)
    loader.batch_at(0)
    found = profile.diagnose(loader, {"read": 0.2, **cpu}, wait, transfer)
    assert found[0] == bottleneck
    assert advice in found[1]


def test_a_steps_cpu_time_is_charged_to_it(shapes, monkeypatch):
    clock = [0.0]

    def costly(example):
        clock[0] += 0.25
        return example

    monkeypatch.setattr(time, "thread_time", lambda: clock[0])
    recipe = jaxinput.recipes.EfficientDet(image_size=32).insert(costly, after="flip")
    measured = profile.profile(jaxinput.Loader(shapes, recipe, global_batch_size=8), 0.01)
    assert {stage: seconds for stage, seconds in measured.cpu.items() if seconds} == {"costly": 0.25}
    assert measured.cores_for(100) == 25


def test_bench_from_python_finds_the_users_own_transform():
    def look_up(example):
        time.sleep(0.004)
        return example

    loader = jaxinput.Loader([{"x": x} for x in range(64)], [look_up], global_batch_size=8, num_workers=0)
    measured = jaxinput.bench(loader, seconds=0.1, rounds=1)
    assert measured.profile.bottleneck == "the transform 'look_up'"
    assert measured.rate > 0 and "waiting in look_up" in str(measured)
