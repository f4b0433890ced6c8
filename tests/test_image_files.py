"""Finding and decoding images: formats, multi-page files, EXIF orientation, limits and symlinks."""

import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import make_noise_image, make_stub_model, save_image

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.formats.images import (
    ImagePage,
    decode_preview,
    find_images,
    list_pages,
    load_pixels,
    read_image,
)
from robustseg.formats.masks import MaskReader

PAGES = np.stack([make_noise_image(16, 24, seed)[..., 0] for seed in range(5)])
COLORS = np.uint8([(128, 64, 128), (0, 0, 142), (70, 130, 180)])
COLOR_BLOCKS = COLORS[[[0, 1, 2], [2, 0, 1]], :].repeat(16, 0).repeat(16, 1)


def write_tiff_stack_dataset(directory, stems, mask_page_count=5):
    for directory_name, pages in (
        ("images", PAGES),
        ("masks", (PAGES[:mask_page_count] > 127).astype(np.uint8)),
    ):
        (directory / directory_name).mkdir()
        for stem in stems:
            tifffile.imwrite(directory / directory_name / f"{stem}.tif", pages, photometric="minisblack")
    (directory / "dataset.yaml").write_text("images: images\nmasks: masks\nclasses: [dark, bright]")
    return directory


@pytest.mark.parametrize("subfiletype", [0, 1], ids=["unflagged", "flagged"])
def test_list_pages_skips_pyramid_levels_and_thumbnails(subfiletype, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for page in PAGES[:2]:
            writer.write(page, metadata=None)
            writer.write(page[::2, ::2], subfiletype=subfiletype, metadata=None)
    np.testing.assert_array_equal([page.read()[..., 0] for page in list_pages(tmp_path / "a.tif")], PAGES[:2])


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}])
def test_list_pages_joins_channel_pages_into_bands(options, tmp_path):
    images = np.stack([make_noise_image(16, 24, seed) for seed in range(2)])
    metadata = {"axes": "ZCYX"} | ({"mode": "composite"} if "imagej" in options else {})
    tifffile.imwrite(
        tmp_path / "a.tif", np.moveaxis(images, 3, 1), photometric="minisblack", metadata=metadata, **options
    )
    np.testing.assert_array_equal([page.read() for page in list_pages(tmp_path / "a.tif")], images)


def test_list_pages_returns_each_gif_frame(tmp_path):
    first_frame, *other_frames = map(Image.fromarray, PAGES)
    path = save_image(tmp_path / "a.gif", first_frame, save_all=True, append_images=other_frames)
    np.testing.assert_array_equal([page.read()[..., 0] for page in list_pages(path)], PAGES)
    with pytest.raises(UserError, match="has 5 pages"):
        load_pixels(path)


def test_read_image_rejects_an_animation_and_extra_bands(tmp_path):
    first_frame, *other_frames = map(Image.fromarray, PAGES)
    with pytest.raises(UserError, match=r"a\.png cannot be read: it is an animation"):
        read_image(save_image(tmp_path / "a.png", first_frame, save_all=True, append_images=other_frames))
    tifffile.imwrite(tmp_path / "b.tif", PAGES, photometric="minisblack", planarconfig="separate")
    with pytest.raises(UserError, match="has 5 bands, but a grey or RGB image is required"):
        read_image(tmp_path / "b.tif")


def test_evaluate_scores_every_page_against_its_own_mask(tmp_path):
    model = make_stub_model(["dark", "bright"], lambda rgb: rgb[..., 0] > 127)
    score = robustseg.evaluate(model, write_tiff_stack_dataset(tmp_path, "abc"), split="all").datasets[
        tmp_path.name
    ]
    assert (score.images, score.miou) == (15, 100)


@pytest.mark.parametrize(("stems", "expected"), [("ab", [0, 1, 2, 3, 4]), ("a", [4])])
def test_dataset_splits_a_stack_only_if_it_is_the_only_file(stems, expected, tmp_path):
    assert [
        sample.page_index for sample in Dataset(write_tiff_stack_dataset(tmp_path, stems)).list_samples("val")
    ] == expected


def test_check_reports_a_page_count_mismatch(tmp_path):
    errors = robustseg.check(write_tiff_stack_dataset(tmp_path, "ab", mask_page_count=2)).errors
    assert len(errors) == 2
    assert "a.tif has 5 page(s), and its mask" in errors[0]


def test_check_reports_a_blank_image(tmp_path):
    write_tiff_stack_dataset(tmp_path, "a")
    save_image(tmp_path / "images/black.png", np.zeros((16, 24, 3), np.uint8))
    save_image(tmp_path / "masks/black.png", np.zeros((16, 24), np.uint8))
    assert any("blank" in text and "black.png" in text for text in robustseg.check(tmp_path).warnings)


@pytest.mark.parametrize(("suffix", "format_name"), [("jfif", "JPEG"), ("avif", "AVIF"), ("jp2", "JPEG2000")])
def test_read_image_decodes_less_common_formats(suffix, format_name, tmp_path):
    rgb = np.full((32, 32, 3), (200, 90, 40), np.uint8)
    path = save_image(tmp_path / f"a.{suffix}", rgb, format=format_name)
    assert find_images(tmp_path) == [path.name]
    np.testing.assert_allclose(read_image(path), rgb, atol=4)


@pytest.mark.parametrize(
    "entries",
    [
        [(0x0112, 3, 1, b"\6\0\0\0"), (0x011A, 2, 3, b"72\0\0")],  # XResolution as text.
        [(0x0112, 3, 1, b"\6\0\0\0"), (0x0131, 3, 1, b"\1\0\0\0")],  # Software as a number.
        [(0x0112, 2, 2, b"6\0\0\0")],  # The orientation itself as text.
        [(0x0112, 1, 1, b"\6\0\0\0")],
    ],
)
def test_read_image_applies_orientation_despite_a_mistyped_exif_tag(entries, tmp_path):
    tags = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + tags + bytes(4)
    rotated, unrotated = (
        save_image(tmp_path / "a.jpg", make_noise_image(16, 24), exif=exif),
        save_image(tmp_path / "b.jpg", make_noise_image(16, 24)),
    )
    np.testing.assert_array_equal(read_image(rotated), np.rot90(read_image(unrotated), -1))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_orients_a_tiff_as_pillow_does(orientation, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_noise_image(4, 6), extratags=[(274, 3, 1, orientation)])
    with Image.open(tmp_path / "a.tif") as image:
        np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), image)


def test_find_images_lists_mutually_linked_directories_once(tmp_path):
    for name, link_target in ("ab", "ba"):
        save_image(tmp_path / name / "x.png", make_noise_image(2, 2))
        (tmp_path / name / "link").symlink_to(tmp_path / link_target)
    assert find_images(tmp_path) == ["a/x.png", "b/x.png"]


def test_find_images_lists_a_shared_directory_under_each_symlink(tmp_path):
    save_image(tmp_path / "left/x.png", make_noise_image(2, 2))
    (tmp_path / "right").symlink_to(tmp_path / "left")
    assert find_images(tmp_path) == ["left/x.png", "right/x.png"]


def test_read_image_returns_rgb_for_every_mode(tmp_path):
    rgb = COLOR_BLOCKS
    gray = np.repeat(rgb[..., :1], 3, axis=2)
    cv2.imwrite(tmp_path / "16-bit.png", rgb[..., ::-1].astype(np.uint16) * 257)
    for path, expected in {
        save_image(tmp_path / "gray.png", rgb[..., 0]): gray,
        save_image(tmp_path / "16-bit-gray.png", rgb[..., 0].astype(np.uint16) * 257): gray,
        save_image(tmp_path / "16-bit-gray.pgm", rgb[..., 0].astype(np.uint16) * 257): gray,
        tmp_path / "16-bit.png": rgb,
        save_image(tmp_path / "scan.tif", rgb): rgb,
        save_image(tmp_path / "photo.jpeg", rgb, quality=100, subsampling=0): rgb,
        save_image(tmp_path / "alpha.webp", Image.fromarray(rgb).convert("RGBA"), lossless=True): rgb,
        save_image(tmp_path / "print.JPG", Image.fromarray(rgb).convert("CMYK"), quality=100): rgb,
    }.items():
        np.testing.assert_allclose(read_image(path), expected, atol=2, err_msg=path.name)


def test_load_pixels_applies_exif_orientation_to_paths_and_pil_images(tmp_path):
    rgb, exif = make_noise_image(4, 6), Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90° clockwise.
    path = save_image(tmp_path / "rotated.png", rgb, exif=exif)
    with Image.open(path) as image:
        for source in (path, str(path), image):
            np.testing.assert_array_equal(load_pixels(source), np.rot90(rgb, -1))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_read_image_and_decode_preview_report_a_truncated_file(suffix, tmp_path):
    path = save_image(tmp_path / f"truncated.{suffix}", make_noise_image(64, 64))
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(UserError, match=f"truncated.{suffix} cannot be read"):
        read_image(path)
    with pytest.raises(UserError, match=f"truncated.{suffix} cannot be read"):
        decode_preview(ImagePage(path), 8)


@pytest.mark.parametrize("side", [12_300, 100_000])
@pytest.mark.parametrize("read", [read_image, MaskReader({0: 0}, Path("dataset.yaml")).read_mask])
def test_open_image_enforces_the_pixel_limit_from_the_header(side, read, tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    (tmp_path / "large.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT")
    with pytest.raises(UserError, match=r"large\.png has more than 150,000,000 pixels"):
        read(tmp_path / "large.png")


@pytest.mark.parametrize(
    "array", [np.zeros((4, 4, 3), bool), np.zeros((3, 4, 4), np.uint8), np.zeros((0, 4, 3), np.uint8)]
)
def test_load_pixels_rejects_an_invalid_dtype_or_shape(array):
    with pytest.raises(UserError, match="H × W × 3 RGB"):
        load_pixels(array)


def test_find_images_skips_hidden_files_and_symlink_cycles(tmp_path):
    for name in ("a.JPG", "sub/b.c.png", "._a.JPG", ".DS_Store", "Thumbs.db", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/up").symlink_to(tmp_path)
    assert find_images(tmp_path) == ["a.JPG", "sub/b.c.png"]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_decode_preview_matches_the_full_image_in_size_and_content(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(tmp_path / f"a.{suffix}", COLOR_BLOCKS.repeat(4, 0).repeat(4, 1), exif=exif)
    rgb, (size, preview) = read_image(path), decode_preview(ImagePage(path), 16)
    assert size == rgb.shape[:2] == ((128, 192) if orientation < 5 else (192, 128))
    assert np.abs(cv2.resize(rgb, preview.shape[1::-1]) - preview.astype(int)).mean() < 5
