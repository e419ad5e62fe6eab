import subprocess
import sys


def test_damaged_record_datasets_give_examples_or_a_data_error(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.sources.fuzz_records", tmp_path, "200"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    for kind in ("container", "payload", "features", "metadata", "converted_record"):
        assert f"{kind} read" in result.stdout
        assert f"{kind} refused" in result.stdout
