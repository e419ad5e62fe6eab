import pickle
import wave

import numpy as np
import pytest
import soundfile
from PIL import Image

from jaxinput import counters, open_source
from jaxinput.errors import ConfigError, DataError

SAMPLES = np.float32([0, 0.5, -0.5, -1, 0.25, 0.125])


def write(path, samples=SAMPLES, rate=16000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **{"format": "WAV", **options})
    return path


def test_a_file_of_the_standard_library_reads_exactly(tmp_path):
    with wave.open(str(tmp_path / "take 1.WAV"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.array([0, 16384, -32768, 1], "<i2").tobytes())
    (tmp_path / "._take 1.WAV").write_bytes(b"\0\5\26\7")
    (tmp_path / "notes.txt").write_text("A take.")
    source = pickle.loads(pickle.dumps(open_source(tmp_path)))
    assert (len(source), source.id_at(0), source.fields) == (1, "take 1.WAV", {"audio", "sample_rate"})
    assert source[0]["sample_rate"] == 8000
    np.testing.assert_array_equal(source[0]["audio"], np.float32([0, 0.5, -1, 1 / 32768]), strict=True)


@pytest.mark.parametrize(
    "options",
    [
        *({"subtype": subtype} for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        {"format": "WAVEX"},
        {"format": "RF64"},
        {"endian": "BIG"},
    ],
    ids=str,
)
def test_every_encoding_gives_the_same_samples_and_is_refused_when_cut_short(tmp_path, options):
    path = write(tmp_path / "sound", **options)
    np.testing.assert_array_equal(open_source(path)[0]["audio"], SAMPLES, strict=True)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(DataError, match=f"{path}: .*cut short"):
        open_source(path)[0]


def test_a_file_that_was_written_to_a_pipe_reads_to_its_end(tmp_path):
    content = bytearray(write(tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(content)
    np.testing.assert_array_equal(open_source(tmp_path)[0]["audio"], SAMPLES)


def test_channels_are_averaged_and_counted(tmp_path):
    write(tmp_path / "a.wav", np.stack([SAMPLES, 0 * SAMPLES], axis=1))
    with counters.collecting() as tally:
        np.testing.assert_array_equal(open_source(tmp_path)[0]["audio"], SAMPLES / 2)
    assert tally.counts == {"audio_mixed_to_mono": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda good: b"", "is empty"),
        (lambda good: b"ID3\4 an MP3 in disguise", "starts with b'ID3"),
        (lambda good: good[:30], "cannot be decoded"),
        (lambda good: good[:40] + bytes(4), "holds no samples"),
    ],
)
def test_a_bad_file_is_named_and_the_others_still_read(tmp_path, content, message):
    (tmp_path / "a.wav").write_bytes(content(write(tmp_path / "b.wav").read_bytes()))
    source = open_source(tmp_path)
    with pytest.raises(DataError, match=f"a.wav: .*{message}"):
        source[0]
    np.testing.assert_array_equal(source[1]["audio"], SAMPLES)


def labels(source):
    return [source[index]["label"] for index in range(len(source))]


def test_nsynth_names_give_the_pitch(tmp_path):
    for name in ("test/audio/bass_synthetic_009-025-100", "test/audio/synth_lead_synthetic_000-060-050"):
        write(tmp_path / f"nsynth-{name}.wav")
    write(tmp_path / "nsynth-valid/audio/reed_acoustic_011-084-050.wav")
    assert labels(open_source(tmp_path, split="test")) == [25, 60]
    assert labels(open_source(tmp_path, split="validation")) == [84]
    assert labels(open_source(tmp_path / "*/audio/*.wav")) == [25, 60, 84]


def test_folders_give_labels_on_which_the_splits_agree(tmp_path):
    for name in ("train/cat/1.wav", "train/dog/more/2.wav", "val/dog/3.wav"):
        write(tmp_path / name)
    train, val = open_source(tmp_path, split="train"), open_source(tmp_path / "val")
    assert train.class_names == val.class_names == {0: "cat", 1: "dog"}
    assert (labels(train), labels(val)) == ([0, 1], [1])
    assert [part.tolist() for part in train.instance_classes()] == [[0, 1], [0, 1]]
    assert labels(open_source(tmp_path / "train", class_names=["dog", "cat"])) == [1, 0]
    with pytest.raises(DataError, match=r"'cat' .* not among the given class_names"):
        open_source(tmp_path / "train", class_names=["dog"])
    with pytest.raises(DataError, match="several splits"):
        open_source(tmp_path)
    with pytest.raises(ConfigError, match="no split 'test'"):
        open_source(tmp_path, split="test")


def test_what_is_left_out_is_said(tmp_path, caplog):
    write(tmp_path / "cat/1.wav"), write(tmp_path / "2.wav"), write(tmp_path / "3.flac", format="FLAC")
    assert "label" not in open_source(tmp_path)[0]
    assert "2.wav is in no folder of a class" in caplog.text
    assert "not WAV are left out (1: '3.flac')" in caplog.text


def test_the_fingerprint_survives_a_move_but_not_another_file(tmp_path):
    write(tmp_path / "here/a.wav")
    before = open_source(tmp_path / "here").fingerprint
    (tmp_path / "here").rename(tmp_path / "there")
    assert open_source(tmp_path / "there").fingerprint == before
    write(tmp_path / "there/a.wav", SAMPLES[:4])
    assert open_source(tmp_path / "there").fingerprint != before


def test_a_stray_sound_does_not_hide_a_folder_of_pictures(tmp_path):
    write(tmp_path / "shutter.wav")
    for name in "ab":
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
    assert "image" in open_source(tmp_path).fields
    assert "audio" in open_source(tmp_path, format="wav").fields


def test_one_real_sound_in_four_encodings(shared):
    source = open_source(shared / "data/foreign/audio/wav_encodings")
    examples = [source[index] for index in range(len(source))]
    assert [(example["audio"].shape, example["sample_rate"]) for example in examples] == [((14336,), 44100)] * 4
    assert np.abs(examples[0]["audio"]).max() > 0.05
    for example in examples[1:]:
        np.testing.assert_allclose(example["audio"], examples[0]["audio"], atol=2 / 128)
