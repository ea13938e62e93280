"""Reading audio, its spectra and time warping."""

import itertools
import math

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from megatrain import InputError
from megatrain.recipes.audio.clips import Recordings, find_clips, read_audio
from megatrain.recipes.audio.spectra import Spectra, cepstral_distortion
from megatrain.recipes.parts import shuffled_splits
from megatrain.recipes.voice_conversion.data import perturbed, warped, warping_path


def tone(pitch, rate=8000, seconds=0.25):
    return 0.9 * np.sin(math.tau * pitch * np.arange(round(rate * seconds)) / rate, dtype=np.float32)


def pitch_of(waveform):
    return torch.fft.rfft(waveform, 8000).abs().argmax().item()


@given(
    st.sampled_from([8000, 11025, 16000, 44100, 96000]),
    st.sampled_from(["wav PCM_U8", "wav PCM_16", "WAV PCM_24", "wav FLOAT", "flac PCM_16", "flac PCM_24"]),
    st.integers(1, 6),
)
def test_any_rate_depth_and_channels_give_the_same_waveform(tmp_path_factory, rate, form, channels):
    suffix, depth = form.split()
    path = tmp_path_factory.mktemp("clip") / f"a.{suffix}"
    soundfile.write(path, np.tile(0.8 * tone(440, rate)[:, None], channels), rate, depth)
    assert read_audio(path, 8000)[50:1950].numpy() == pytest.approx(tone(440)[50:1950], abs=0.04)


texts = st.text(st.sampled_from("ab \"',;é"), min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(texts, texts), min_size=1, max_size=3), st.sampled_from([1, 2]), st.sampled_from(["\n", "\r\n"])
)
def test_ljspeech_metadata_keeps_its_quotes_and_prefers_the_last_column(tmp_path_factory, rows, columns, end):
    (wavs := tmp_path_factory.mktemp("lj") / "wavs").mkdir()
    for number in range(len(rows)):
        soundfile.write(wavs / f"c{number}.wav", tone(300), 8000)
    lines = ("|".join([f"c{number}", *row[:columns]]) + end for number, row in enumerate(rows))
    (wavs.parent / "metadata.csv").write_bytes("".join(lines).encode("utf-8-sig"))
    for path in (wavs.parent, wavs.parent / "metadata.csv"):
        assert [clip.text for clip in find_clips(str(path))] == [row[columns - 1] for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        '"c"|"a, ""b"""',
        'c|a, "b"||',
        'c|a, "b",,',
        'c|"a, ""b"""',
        'id,text\nc,"a, ""b"""',
        'Clips\nID;Text\nc;"a, ""b"""',
    ],
)
def test_metadata_that_a_spreadsheet_has_saved(tmp_path, text):
    soundfile.write(tmp_path / "c.flac", tone(300), 8000)
    (tmp_path / "metadata.csv").write_text(text, encoding="utf-16")
    assert [(clip.path.name, clip.text) for clip in find_clips(str(tmp_path))] == [("c.flac", 'a, "b"')]


@pytest.mark.parametrize(("samples", "message"), [(None, "can't be read"), ([], "is empty"), ([math.nan], "holds")])
def test_a_bad_clip_is_named(tmp_path, samples, message):
    soundfile.write(tmp_path / "good.wav", tone(300), 8000)
    (tmp_path / "bad.wav").write_text("not audio")
    if samples is not None:
        soundfile.write(tmp_path / "bad.wav", np.array(samples), 8000, "FLOAT")
    with pytest.raises(InputError, match=rf"bad\.wav {message}"):
        Recordings(find_clips(str(tmp_path)), 8000)


@given(st.integers(10, 300))
def test_each_clip_is_in_one_split(count):
    splits = shuffled_splits(count, "8,1,1", "clips")
    assert sorted(itertools.chain(*splits)) == list(range(count))
    assert abs(len(splits[0]) - 0.8 * count) <= 1


@given(arrays(float, st.tuples(st.integers(1, 5), st.integers(1, 5)), elements=st.integers(1, 9)))
def test_the_warping_path_is_a_cheapest_one(costs):
    def paths(row, column):
        if (row, column) == (0, 0):
            yield [(0, 0)]
        for before in [(row - 1, column - 1), (row - 1, column), (row, column - 1)]:
            if min(before) >= 0:
                yield from ([*path, (row, column)] for path in paths(*before))

    priced = [(sum(costs[place] for place in path), path) for path in paths(*np.subtract(costs.shape, 1))]
    least = min(cost for cost, _ in priced)
    cheapest = [path for cost, path in priced if cost == least]
    means = [[np.mean([c for r, c in path if r == row]) for row in range(len(costs))] for path in cheapest]
    assert warping_path(costs).tolist() in means


def test_warping_moves_time_and_perturbing_moves_pitch():
    source, target = (
        torch.from_numpy(np.r_[tone(400, seconds=first), tone(1200, seconds=last)])
        for first, last in [(0.5, 0.2), (0.2, 0.4)]
    )
    fitted = warped(source, target, 8000)
    assert len(fitted) == len(target)
    assert [pitch_of(fitted[:1400]), pitch_of(fitted[1900:])] == pytest.approx([400, 1200], abs=10)
    torch.manual_seed(0)
    pitches = [pitch_of(perturbed(torch.from_numpy(tone(1000)), 8000)) for _ in range(20)]
    assert 1000 / 1.31 < min(pitches) < 900 < 1100 < max(pitches) < 1310


def test_a_spectrogram_is_inverted_and_distortion_leaves_out_loudness():
    spectra, waveform = Spectra.every(16, 8000, 48), torch.from_numpy(tone(500))
    assert spectra.magnitudes(waveform).max().item() == pytest.approx(0.45, abs=0.01)
    assert pitch_of(spectra.invert(mel := spectra.log_mel(waveform))) == pytest.approx(500, abs=20)
    assert cepstral_distortion(mel, mel + 3).max() < 1e-4
    ripple = 2 * torch.cos(math.pi * (torch.arange(48)[:, None] + 0.5) / 48)  # whose first coefficient is 1
    assert cepstral_distortion(mel, mel + ripple)[0].item() == pytest.approx(6.1418, abs=1e-3)


def test_the_fingerprint_follows_the_sound_and_not_the_file(tmp_path):
    def fingerprint(name, pitch):
        soundfile.write(tmp_path / name, (tone(pitch) * 2**15).astype(np.int16), 8000)
        return Recordings(find_clips(str(tmp_path / name)), 16000).fingerprint

    assert fingerprint("a.wav", 440) == fingerprint("b.flac", 440) != fingerprint("a.wav", 220)
