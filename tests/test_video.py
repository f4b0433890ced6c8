"""Decoding and encoding video, and `predict` on video files."""

import json
import os
import struct
from itertools import pairwise

import cv2
import numpy as np
import pytest
from PIL import Image
from support import make_noise_image, make_stub_model, save_image, snapshot_directory

import robustseg
from robustseg import UserError
from robustseg.formats.video import VideoReader
from robustseg.formats.video_encoding import encode_video
from robustseg.formats.video_timing import Gap, find_unexpected_gaps, measure_timing

# Classifies each pixel by thresholding its green channel at 86 and 172.
THRESHOLD_MODEL = make_stub_model(["dark", "middle", "light"], lambda rgb: rgb[..., 1] // 86)
# One bright quadrant and one grey quadrant, so that all eight orientations differ.
QUADRANTS = np.uint8([[220, 128], [40, 40]]).repeat(16, 0).repeat(24, 1)[..., None].repeat(3, 2)


def write_video(path, frames, frame_rate=12.5, codec="MJPG"):
    """Write `frames` to `path`. Each is an array, or a grey level to which noise is added."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), frame_rate, (48, 32))
    for seed, frame in enumerate(frames):
        writer.write(frame if np.ndim(frame) else make_noise_image(32, 48, seed) // 32 + np.uint8(frame))
    writer.release()
    return path


def encode_ebml_element(element_id, *children):
    """Return a Matroska element with the hexadecimal `element_id`. Each child is bytes or an integer."""
    payload = b"".join(child.to_bytes(4) if isinstance(child, int) else child for child in children)
    return bytes.fromhex(element_id) + (1 << 28 | len(payload)).to_bytes(4) + payload


def encode_cluster(milliseconds, rgb=QUADRANTS):
    block = encode_ebml_element("A3", b"\x81\0\0\x80", cv2.imencode(".jpg", rgb)[1].tobytes())
    return encode_ebml_element("1F43B675", encode_ebml_element("E7", milliseconds), block)


def write_matroska(path, clusters, *video_elements):
    """Write Motion JPEG to `path`. Each of `clusters` is encoded bytes, or a timestamp in milliseconds."""
    size = encode_ebml_element("B0", 48), encode_ebml_element("BA", 32)
    track = [
        encode_ebml_element("D7", 1),
        encode_ebml_element("83", 1),
        encode_ebml_element("86", b"V_MJPEG"),
    ]
    tracks = encode_ebml_element(
        "1654AE6B", encode_ebml_element("AE", *track, encode_ebml_element("E0", *size, *video_elements))
    )
    info = encode_ebml_element("1549A966", encode_ebml_element("2AD7B1", 1_000_000))
    clusters = [item if isinstance(item, bytes) else encode_cluster(round(item)) for item in clusters]
    header = encode_ebml_element("1A45DFA3", encode_ebml_element("4282", b"matroska"))
    path.write_bytes(header + encode_ebml_element("18538067", info, tracks, *clusters))
    return path


def patch_mp4_box(path, box_type, offset, struct_format, *values):
    """Overwrite the payload of the last MP4 box of `box_type` with `values`, at `offset`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(struct_format, data, data.rindex(box_type) + 4 + offset, *values)
    path.write_bytes(data)


def list_frame_indices(directory):
    return sorted(int(path.stem) for path in directory.iterdir())


def decode_frame_indices(video):
    return [index for index, _ in video.decode_frames()]


@pytest.mark.parametrize(
    ("name", "codec", "frame_rate"),
    [("a b.v2.AVI", "MJPG", 12.5), ("été.mp4", "mp4v", 29.97), ("a.mkv", "mp4v", 60)],
)
def test_predict_writes_each_frames_mask_and_an_av1_overlay_at_the_same_rate(
    name, codec, frame_rate, tmp_path
):
    video = write_video(tmp_path / "in" / name, [40, 220, 128] * 4, frame_rate, codec)
    directory = robustseg.predict(THRESHOLD_MODEL, tmp_path / "in", tmp_path / "out")[video]
    assert directory == tmp_path / "out/masks" / video.stem
    assert [np.unique(Image.open(file)).tolist() for file in sorted(directory.iterdir())] == [
        [0],
        [2],
        [1],
    ] * 4
    overlay = VideoReader(tmp_path / "out/overlays" / f"{video.stem}.mp4")
    assert b"av01" in overlay.path.read_bytes()
    assert overlay.timing.frame_rate == pytest.approx(frame_rate, abs=0.01)
    mean_green_levels = [rgb[..., 1].mean() for _, rgb in overlay.decode_frames()]
    assert np.allclose(mean_green_levels, [(level + 3 + 0x20) / 2 for level in [40, 220, 128] * 4], atol=6)


def test_predict_numbers_masks_by_timestamp_and_reports_a_damaged_cluster(tmp_path):
    clusters = [encode_cluster(100 * index, np.full_like(QUADRANTS, 10 * index)) for index in range(20)]
    clusters[8:11] = [bytes(len(cluster)) for cluster in clusters[8:11]]
    video = write_matroska(tmp_path / "a.mkv", clusters)
    for _ in range(2):
        with pytest.raises(UserError, match="only 17 of its 20 frames could be read, and frames 8–10 are"):
            robustseg.predict(THRESHOLD_MODEL, video, tmp_path / "out")
    masks = {int(path.stem): np.max(Image.open(path)) for path in (tmp_path / "out/masks/a").iterdir()}
    assert masks == {index: 10 * index // 86 for index in (*range(8), *range(11, 20))}
    assert len(decode_frame_indices(VideoReader(tmp_path / "out/overlays/a.mp4"))) == 20


def test_encode_video_concatenates_segments_in_order_and_fills_gaps(tmp_path):
    frames = [
        (index, np.full((15, 17, 3), 37 * index % 250, np.uint8)) for index in (*range(30), *range(34, 70))
    ]
    encode_video(tmp_path / "a.mp4", frames, 9000 / 101, "comment")
    decoded = dict(VideoReader(tmp_path / "a.mp4").decode_frames())
    expected = {index: 37 * (29 if 30 <= index < 34 else index) % 250 for index in range(70)}
    assert {index: rgb.mean() for index, rgb in decoded.items()} == pytest.approx(expected, abs=10)
    assert decoded[0].shape == (16, 18, 3)


def test_predict_accepts_one_dropped_frame_at_90_fps(tmp_path, capsys):
    expected = [*range(10), *range(11, 21)]
    video = write_matroska(tmp_path / "a.mkv", [index * 1000 / 90 for index in expected])
    assert list_frame_indices(robustseg.predict(THRESHOLD_MODEL, video, tmp_path / "out")[video]) == expected
    assert "at the indices 10." in capsys.readouterr().err


def test_video_reader_reports_lost_frames_in_a_valid_container(tmp_path):
    expected = [*range(6), *range(12, 18)]
    video = VideoReader(write_matroska(tmp_path / "a.mkv", [40 * index for index in expected]))
    assert decode_frame_indices(video) == expected
    with pytest.raises(UserError, match="frames 6–11 are missing"):
        video.check_frames()


@pytest.mark.parametrize(
    ("milliseconds", "expected"),
    [
        pytest.param([0, 30, 200, 230, 1500, 1600, 1630, 2400], [*range(8)], id="variable rate"),
        pytest.param([0, 36, 84, 118, 165, 200], [*range(6)], id="jitter"),
        pytest.param([5000, 5040, 5080], [0, 1, 2], id="start offset"),
        pytest.param([*range(0, 800, 40), 1000, 1240, 1480, 1720], [*range(20), 25, 31, 37, 43], id="slower"),
        pytest.param([*range(0, 400, 40), 560], [*range(10), 14], id="stream copy without the last B-frames"),
    ],
)
def test_video_reader_accepts_irregular_timestamps(milliseconds, expected, tmp_path):
    video = VideoReader(write_matroska(tmp_path / "a.mkv", milliseconds))
    assert decode_frame_indices(video) == expected
    video.check_frames()


@pytest.mark.parametrize(("start", "stop"), [(7, 40), (17, 40), (5, 15)])
def test_video_reader_accepts_a_stream_copy_whose_edit_list_hides_frames(start, stop, tmp_path):
    """`ffmpeg -ss START -c copy` keeps the packets from the preceding key frame, and writes an edit list."""
    path = write_video(tmp_path / "a.mp4", range(0, 200, 5), 10, "mp4v")
    data = path.read_bytes()
    movie_scale, media_scale = (
        struct.unpack_from(">I", data, data.rindex(box) + 16)[0] for box in (b"mvhd", b"mdhd")
    )
    patch_mp4_box(path, b"elst", 8, ">II", (stop - start) * movie_scale // 10, start * media_scale // 10)
    patch_mp4_box(path, b"tkhd", 20, ">I", (stop - start) * movie_scale // 10)
    video = VideoReader(path)
    levels = {index: rgb.mean() for index, rgb in video.decode_frames()}
    assert levels == pytest.approx({index: 5 * (start + index) + 2 for index in range(stop - start)}, abs=2.4)
    assert video.check_frames() is None


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("x_sign", "y_sign"), [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_video_reader_applies_each_display_matrix(x_sign, y_sign, is_transposed, tmp_path):
    """ISO 14496-12 displays the pixel (x, y) at (a x + c y, b x + d y)."""
    path = write_video(tmp_path / "a.mp4", [QUADRANTS], codec="mp4v")
    a, b, c, d = (0, x_sign, y_sign, 0) if is_transposed else (x_sign, 0, 0, y_sign)
    patch_mp4_box(path, b"tkhd", 40, ">5i", *(value << 16 for value in (a, b, 0, c, d)))
    y, x = np.indices((32, 48))
    columns, rows = a * x + c * y, b * x + d * y
    expected = np.zeros((48, 32) if is_transposed else (32, 48), int)
    expected[rows - rows.min(), columns - columns.min()] = QUADRANTS[..., 0]
    [(_, rgb)] = VideoReader(path).decode_frames()
    np.testing.assert_allclose(rgb[..., 0], expected, atol=20)


def test_video_reader_applies_a_mirrored_matroska_projection(tmp_path):
    projection = encode_ebml_element("7670", encode_ebml_element("7673", struct.pack(">d", 180)))
    [(_, rgb)] = VideoReader(write_matroska(tmp_path / "a.mkv", [0], projection)).decode_frames()
    np.testing.assert_allclose(rgb, QUADRANTS[:, ::-1], atol=20)


def test_predict_separates_a_video_from_its_frames_and_removes_stale_frames(tmp_path):
    write_video(tmp_path / "in/clip.avi", [40] * 5)
    save_image(tmp_path / "in/clip/000000.jpg", np.full((8, 8, 3), 220, np.uint8))
    robustseg.predict(THRESHOLD_MODEL, tmp_path / "in", tmp_path / "out", formats="coco")
    assert np.all(np.asarray(Image.open(tmp_path / "out/masks/clip/000000.png")) == 2)
    edited_mask = save_image(tmp_path / "out/masks/clip.avi/000004.png", np.ones((32, 48), np.uint8))
    write_video(tmp_path / "in/clip.avi", [40] * 2)
    with pytest.raises(UserError, match="an edited result for an input of the same name"):
        robustseg.predict(THRESHOLD_MODEL, tmp_path / "in", tmp_path / "out", overwrite=True)
    edited_mask.unlink()
    with pytest.raises(UserError, match="overwrite=True"):
        robustseg.predict(THRESHOLD_MODEL, tmp_path / "in", tmp_path / "out")
    robustseg.predict(THRESHOLD_MODEL, tmp_path / "in", tmp_path / "out", overwrite=True)
    assert list_frame_indices(tmp_path / "out/masks/clip.avi") == [0, 1]
    images = json.loads((tmp_path / "out/coco.json").read_text())["images"]
    assert [image["file_name"] for image in images] == ["clip/000000.jpg"]


def test_predict_resumes_a_video_without_repeating_inference(tmp_path):
    levels, inputs = [40, 220, 128] * 4, []

    def predict_until_interrupted(rgb):
        inputs.append(rgb)
        if len(inputs) == 10:
            raise KeyboardInterrupt
        return rgb[..., 1] // 86

    model, video = (
        make_stub_model(THRESHOLD_MODEL.classes, predict_until_interrupted),
        write_video(tmp_path / "a.avi", levels),
    )
    with pytest.raises(KeyboardInterrupt):
        robustseg.predict(model, video, tmp_path / "out")
    stored_count = len(list_frame_indices(tmp_path / "out/masks/a"))
    assert stored_count
    assert not (tmp_path / "out/overlays/a.mp4").exists()
    for _ in range(2):
        robustseg.predict(model, video, tmp_path / "out")
    assert len(inputs) == 10 + 12 - stored_count
    robustseg.predict(THRESHOLD_MODEL, video, tmp_path / "expected")
    for name in ("overlays/a.mp4", *(f"masks/a/{index:06}.png" for index in range(12))):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()


def test_predict_never_replaces_an_input_video(tmp_path):
    video = write_video(tmp_path / "overlays/a.mp4", [40], codec="mp4v")
    before = snapshot_directory(tmp_path)
    with pytest.raises(UserError, match="replace the input"):
        robustseg.predict(THRESHOLD_MODEL, video, tmp_path, overwrite=True)
    assert snapshot_directory(tmp_path) == before


def test_predict_reports_damaged_videos_and_playlists_after_the_other_files(tmp_path):
    valid = write_video(tmp_path / "in/valid.avi", [40] * 20).read_bytes()
    (tmp_path / "in/cut.avi").write_bytes(valid[: len(valid) * 3 // 4])
    truncated = write_matroska(tmp_path / "in/cut.mkv", range(0, 400, 40))
    truncated.write_bytes(truncated.read_bytes()[: -len(encode_cluster(0))])
    (tmp_path / "in/empty.mp4").touch()
    (tmp_path / "in/list.mkv").write_text("ffconcat version 1.0\nfile valid.avi\n")
    expected = r"(?s)cut.avi is damaged: only \d+ of its 20.*cut.mkv is damaged.*empty.mp4.*list.mkv.*1 of 5"
    with pytest.raises(UserError, match=expected):
        robustseg.predict(THRESHOLD_MODEL, tmp_path / "in", tmp_path / "out")
    assert list_frame_indices(tmp_path / "out/masks/valid") == [*range(20)]
    assert not (tmp_path / "out/masks/list").exists()


def test_predict_keeps_the_results_of_a_video_that_became_unreadable(tmp_path):
    video = write_video(tmp_path / "a.mp4", [40] * 3, codec="mp4v")
    robustseg.predict(THRESHOLD_MODEL, video, tmp_path / "out", formats="coco")
    before = snapshot_directory(tmp_path / "out")
    video.write_bytes(video.read_bytes()[:200])
    with pytest.raises(UserError, match="is damaged"):
        robustseg.predict(THRESHOLD_MODEL, video, tmp_path / "out", formats="coco", overwrite=True)
    assert snapshot_directory(tmp_path / "out") == before


def test_predict_leaves_the_environment_unchanged(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OPENCV_")]:
        monkeypatch.delenv(name)
    before = dict(os.environ)
    robustseg.predict(THRESHOLD_MODEL, write_video(tmp_path / "a.avi", [40]), tmp_path / "out")
    assert dict(os.environ) == before


def test_video_reader_rejects_a_path_that_is_not_utf8(tmp_path):
    with pytest.raises(UserError, match="UTF-8"):
        VideoReader(tmp_path / "caf\udce9.webm")


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([index for index in range(180) if index % 4 != 3 and not 30 <= index < 150], [Gap(30, 150)]),
        ([*range(20), 80, 141, *range(202, 240)], [Gap(20, 80), Gap(81, 141), Gap(142, 202)]),
        ([*range(22), 38, 39], [Gap(22, 38)]),
    ],
)
def test_find_unexpected_gaps_reports_outages_among_other_irregularities(indices, expected):
    timing = measure_timing([index / 30 for index in indices], 30)
    assert (timing.frame_rate, timing.is_variable) == (30, False)
    gaps = [Gap(before + 1, after) for before, after in pairwise(indices) if after > before + 1]
    assert find_unexpected_gaps(gaps, indices[-1] + 1, has_b_frames=False) == expected
