from tests.parity.replay import BUNDLED


def test_the_bundled_recordings_are_unchanged_and_small(shared):
    files = list(BUNDLED.rglob("*.npz"))
    assert 0 < sum(path.stat().st_size for path in files) < 1_000_000
    for path in files:
        assert path.read_bytes() == (shared / "golden" / path.relative_to(BUNDLED)).read_bytes()
