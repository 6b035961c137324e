"""Video files as input."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from skad import CAEDetector, list_images
from skad.cli import main
from skad.inputs import (
    InputFormat,
    Pictures,
    UnreadableImageError,
    _video,
    list_frames,
    open_input,
    read_header,
    samples_in,
)
from tests.data import QUICK

N, HEIGHT, WIDTH, GOP = 60, 80, 144, 12  # x265 crashes on much smaller frames
TEXTURE = np.random.default_rng(0).integers(40, 216, (8, 30, 3), np.uint8)
SCENE = np.asarray(Image.fromarray(TEXTURE).resize((WIDTH + N, HEIGHT)))
FRAMES = np.stack([SCENE[:, at : at + WIDTH] for at in range(N)])  # a camera that pans
X264 = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
KINDS = {
    "h264.mp4": ("libx264", X264),
    "open-gop.mp4": ("libx264", OPEN_GOP),
    "hevc.mov": ("libx265", {"x265-params": "log-level=none:pools=none"}),
    "h264.mkv": ("libx264", X264),
    "open-gop.mkv": ("libx264", OPEN_GOP),
    "vp8.webm": ("libvpx", {}),
    "vp9.webm": ("libvpx-vp9", {}),
    "h264.avi": ("libx264", X264),
    "mpeg4.avi": ("mpeg4", {"bf": "2"}),
    "h264.ts": ("libx264", X264),
    "mpeg2.mpg": ("mpeg2video", {"bf": "2"}),
    "h264.flv": ("libx264", X264),
    "wmv2.wmv": ("wmv2", {}),
}


def write(path, frames=FRAMES, stamps=None, pix_fmt="yuv420p", turn=None, kind=None, **muxer):
    """A video at 25 frames a second, or with `stamps` in 25ths of a second."""
    codec, options = kind or KINDS.get(path.name, KINDS["h264.mp4"])
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, 25, options={"g": str(GOP), "threads": "1", **options})
        context = stream.codec_context
        context.height, context.width = frames.shape[1:3]
        context.pix_fmt = pix_fmt
        if turn:
            stream.set_display_rotation(*turn)
        for at, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else pix_fmt)
            frame.pts = at if stamps is None else int(stamps[at])
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def played(path):
    """What a plain pass of the decoder gives."""
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def read(X, rows=None, on_unreadable=None, shape=(3, HEIGHT, WIDTH), white=255):
    source = open_input(X)
    samples = samples_in(source, InputFormat(shape, shape[1:], file_white=white), on_unreadable)
    rows = np.arange(len(source)) if rows is None else np.asarray(rows)
    return samples.read(rows).movedim(1, -1).numpy()


@pytest.fixture(params=[1, 4], ids=["one thread", "four threads"])
def threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


@pytest.fixture
def decoded(monkeypatch):
    """The index of each frame that leaves the decoder."""
    indices, pictures = [], _video._pictures

    def spy(*args):
        for picture in pictures(*args):
            indices.append(picture.pts)
            yield picture

    monkeypatch.setattr(_video, "_pictures", spy)
    return indices


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write(tmp_path_factory.mktemp("video") / "drive.MP4")


@pytest.fixture(scope="module")
def fitted(video):
    quick = {"max_epochs": 1, "channels": (4,), "precision": "float32", "device": "cpu"}
    return CAEDetector(**quick, validation_fraction=0.25, random_state=0).fit(video)


@pytest.mark.parametrize("name", KINDS)
def test_frames_are_right_in_any_order(tmp_path, name, threads):
    path = write(tmp_path / name)
    expected, frames = played(path), list_frames(path)
    assert [(frame.path, frame.index) for frame in frames] == [(str(path), at) for at in range(N)]
    assert_allclose([frame.time for frame in frames], np.arange(N) / 25, atol=1e-6)
    assert_array_equal(read(path), expected)
    assert_array_equal(read(frames[5::17]), expected[5::17])
    for row in np.random.default_rng(0).permutation(N):
        assert_array_equal(read(frames[row])[0], expected[row])


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "vp9.webm"])
def test_a_variable_frame_rate(tmp_path, name):
    stamps = np.random.default_rng(0).integers(1, 30, N).cumsum()
    path = write(tmp_path / name, stamps=stamps)
    frames = list_frames(path)
    assert_allclose([frame.time for frame in frames], (stamps - stamps[0]) / 25, atol=1e-6)
    for row in (50, 13, 59, 0):
        assert_array_equal(read(frames[row])[0], played(path)[row])


def test_a_recording_without_a_duration_or_an_index(tmp_path):
    path = write(tmp_path / "vp8.webm", live="1")
    frames = list_frames(path)
    assert len(frames) == N
    for row in (50, 13, 59, 0):
        assert_array_equal(read(frames[row])[0], played(path)[row])


def test_frames_that_an_edit_list_hides_are_left_out(tmp_path):
    path = write(tmp_path / "trimmed.mp4", stamps=np.arange(N) - 5)
    assert len(played(path)) == N - 5
    assert_array_equal(read(path), played(path))


def test_a_recording_that_begins_between_keyframes(tmp_path):
    path = write(tmp_path / "h264.ts")
    expected, data = played(path), path.read_bytes()
    with av.open(str(path)) as container:
        second_packet = list(container.demux(video=0))[1].pos
    path.write_bytes(data[second_packet:])
    assert_array_equal(read(path), expected[GOP:])


@pytest.mark.parametrize("name", ["h264.mp4", "open-gop.mkv"])
def test_reading_in_order_decodes_each_frame_once(tmp_path, name, decoded, threads):
    frames = list_frames(write(tmp_path / name))
    assert decoded == []
    for start in range(0, N, 7):
        read(frames[start : start + 7][::-1])
    assert decoded == list(range(N))


def test_a_sparse_read_starts_from_keyframes(video, decoded):
    read(video, [2, 4, 36, 52])
    assert decoded == [0, 1, 2, 3, 4, 36, 48, 49, 50, 51, 52]


def test_a_survey_decodes_one_frame(video, decoded):
    assert open_input(video).survey(np.arange(N), None) == [(HEIGHT, WIDTH, 3, 255, None)] * N
    assert decoded == [0]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_frames_are_upright(tmp_path, degrees, is_mirrored):
    path = write(tmp_path / "a.mp4", FRAMES[:3], turn=(degrees, is_mirrored))
    expected = np.rot90(played(path), degrees // 90, axes=(1, 2))
    expected = expected[:, :, ::-1] if is_mirrored else expected
    assert read_header(list_frames(path)[2])[:2] == expected.shape[1:3]
    assert_array_equal(read(path, shape=(3, *expected.shape[1:3])), expected)


@pytest.mark.parametrize(("pix_fmt", "white"), [("gray", 255), ("gray16le", 65535)])
def test_grey_keeps_every_bit(tmp_path, pix_fmt, white):
    shape, dtype = (3, HEIGHT, WIDTH), np.min_scalar_type(white)
    frames = np.random.default_rng(0).integers(0, white, shape, dtype)
    path = write(tmp_path / "a.mkv", frames, pix_fmt=pix_fmt, kind=("ffv1", {}))
    assert read_header(list_frames(path)[0]) == (HEIGHT, WIDTH, 1, white, None)
    assert_array_equal(read(path, shape=(1, HEIGHT, WIDTH), white=white)[..., 0], frames)


def test_a_video_scores_as_its_frames(video, fitted):
    expected = fitted.anomaly_score(played(video))
    assert fitted.image_size_ == (HEIGHT, WIDTH)
    assert_allclose(fitted.anomaly_score(video), expected, rtol=1e-4)
    frame = open_input(video)[31]
    for X in ([frame], np.array([frame]), Pictures([frame]), pickle.loads(pickle.dumps([frame]))):
        assert_allclose(fitted.inspect(X).scores, expected[31], rtol=1e-4)


def test_videos_and_images_mix(tmp_path, threads):
    first, second = write(tmp_path / "a.mp4", FRAMES[:3]), write(tmp_path / "c.mkv", FRAMES[9:11])
    for name in ("b.png", "d.png"):
        Image.fromarray(FRAMES[20]).save(tmp_path / name)
    (tmp_path / "player.ts").write_text("let frame = 0;")
    paths = list_images(tmp_path)
    assert [Path(path).name for path in paths] == ["a.mp4", "b.png", "c.mkv", "d.png"]
    source = open_input(tmp_path)
    assert source.items == [*list_frames(first), paths[1], *list_frames(second), paths[3]]
    assert source.items == open_input(paths).items
    assert_array_equal(source.sources, [0, 0, 0, -1, 1, 1, -1])
    expected = np.concatenate([played(first), FRAMES[20:21], played(second), FRAMES[20:21]])
    assert_array_equal(read(tmp_path), expected)


def test_a_video_is_one_source_under_any_name(video, monkeypatch):
    monkeypatch.chdir(video.parent)
    assert_array_equal(open_input([video, video.name]).sources, 0)


def test_threads_may_share_frames(video):
    frames = list_frames(video)
    with ThreadPoolExecutor(3) as pool:
        assert_array_equal(np.concatenate(list(pool.map(read, frames))), played(video))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the open files from /proc")
def test_one_file_is_open_at_most_and_none_afterwards(tmp_path):
    def n_open():
        return sum(link.resolve().parent == tmp_path for link in Path("/proc/self/fd").iterdir())

    source = open_input([write(tmp_path / f"{at}.mp4", FRAMES[:3]) for at in range(3)])
    assert n_open() == 0
    read(source)
    assert n_open() == 1
    del source
    assert n_open() == 0


def test_without_the_extra_the_error_names_it(video, fitted, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"skad\[video\]"):
        fitted.anomaly_score(video, on_unreadable=print)


@pytest.mark.parametrize("share", [0, 0.5], ids=["empty", "never closed"])
def test_a_video_that_cannot_be_opened_is_one_unreadable_row(video, fitted, tmp_path, share):
    path, errors = tmp_path / "a.mp4", []
    path.write_bytes(video.read_bytes()[: int(share * video.stat().st_size)])
    with pytest.raises(UnreadableImageError, match=r"video .*a\.mp4.*it is (empty|truncated)"):
        fitted.predict(tmp_path)
    scores = fitted.anomaly_score([path, video], on_unreadable=errors.append)
    assert_array_equal(np.isnan(scores), [True] + [False] * N)
    assert [(error.path, error.frame) for error in errors] == [(str(path), 0)]


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "vp9.webm", "mpeg4.avi"])
def test_a_truncated_video_ends_in_an_unreadable_row(tmp_path, name, threads):
    path = write(tmp_path / name, **({"movflags": "faststart"} if name == "h264.mp4" else {}))
    expected, errors = played(path), {}
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    frames = list_frames(path)
    with pytest.raises(UnreadableImageError, match="truncated after"):
        read(frames)
    pixels = read(frames, on_unreadable=errors.__setitem__)
    assert list(errors) == [len(frames) - 1] and GOP < len(frames) < N
    assert_array_equal(pixels[:-1], expected[[round(frame.time * 25) for frame in frames[:-1]]])


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "hevc.mov", "vp9.webm", "h264.avi"])
def test_damage_costs_the_frames_up_to_the_next_keyframe(tmp_path, name, threads, decoded):
    path = write(tmp_path / name)
    expected, errors = played(path), {}
    with av.open(str(path)) as container:
        packet = bytes(list(container.demux(video=0))[29])
    path.write_bytes(path.read_bytes().replace(packet, b"\xff" * len(packet)))
    pixels = read(path, on_unreadable=errors.__setitem__)
    lost = list(errors)
    assert lost == list(range(lost[0], 3 * GOP)) and lost[0] >= 2 * GOP
    assert [error.frame for error in errors.values()] == lost
    assert_array_equal(np.delete(pixels, lost, 0), np.delete(expected, lost, 0))
    assert len(decoded) <= N


def test_frames_that_are_made_from_a_later_damaged_one_are_unreadable(tmp_path):
    path = write(tmp_path / "open-gop.mp4")
    expected, errors = played(path), {}
    with av.open(str(path)) as container:
        keyframe = [bytes(packet) for packet in container.demux() if packet.is_keyframe][2]
    damaged = keyframe[:-200] + bytes(200)
    path.write_bytes(path.read_bytes().replace(keyframe, damaged))
    pixels = read(path, on_unreadable=errors.__setitem__)
    lost = list(errors)
    assert lost == list(range(2 * GOP - 3, 3 * GOP))
    assert_array_equal(np.delete(pixels, lost, 0), np.delete(expected, lost, 0))


def test_a_file_of_sound_is_named(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        sound.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000).encode(sound))
    with pytest.raises(UnreadableImageError, match="holds no video"):
        read(tmp_path / "a.mkv")


def test_playlists_and_protocols_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "h264.ts")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile h264.ts\n")
    Path("hls.mp4").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nh264.ts\n")
    assert len(played("list.mp4")) == len(played("concat:h264.ts")) == N  # FFmpeg itself would
    for name in ("list.mp4", "hls.mp4", "concat:h264.ts", "file:h264.ts"):
        with pytest.raises(UnreadableImageError, match=name):
            read([name])


def test_a_fit_takes_a_bounded_sample_of_the_frames(video, monkeypatch):
    monkeypatch.setattr("skad.detectors._validation.MOST_FRAMES", 20)
    detector = CAEDetector(image_size=16, **QUICK).fit(video)
    [used] = np.nonzero(~np.isnan(detector.training_scores_))
    assert len(detector.training_scores_) == N
    assert len(used) == 20 and np.diff(used).max() <= 4


def test_the_commands_fit_a_video_and_time_its_worst_moment(video, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = ["--epochs", "10", "--image-size", "24", "--seed", "0"]
    assert main(["fit", str(video), "-o", "d.joblib", *options]) == 0
    printed = capsys.readouterr().out
    assert f"on {N} frames" in printed and "expect more in another" in printed

    frames = FRAMES.copy()
    frames[50, 20:60, 40:100] = 255
    write(tmp_path / "later.mp4", frames)
    assert main(["score", "d.joblib", "later.mp4", "-o", "s.csv", "--report", "r.html"]) == 0
    table = pd.read_csv("s.csv")
    assert_allclose(table["time"], np.arange(N) / 25)
    assert table["frame"][table["anomaly_score"].idxmax()] == 50
    assert "(frame 50)" in Path("r.html").read_text()
