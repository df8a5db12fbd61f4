"""`load_image` returns the pixels that a viewer shows, or an error that names the file."""

import struct
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

import ipt
from ipt_tools.image_directories import configure_pillow
from ipt_tools.tests.helpers import ROOT
from test_ipt import make_images

ORIENTATION_TAG = 0x0112
X_RESOLUTION_TAG = 0x011A
PILLOW_MAX_IMAGE_PIXELS = 89_478_485  # Pillow's default, which `configure_pillow` raises.


@pytest.fixture
def noisy_image():
    (image,), _ = make_images([0], count=1)
    return image


def save_and_load(image, directory, name="image.png", **options):
    """Return the array that `load_image` reads from `image`, once it is saved with `options`."""
    image.save(directory / name, **options)
    return np.asarray(ipt.load_image(directory / name))


# ---- Color and bit depth ----


@pytest.mark.parametrize(
    ("mode", "color", "options", "expected"),
    [
        ("I;16", 0x8000, {}, [128, 128, 128]),
        ("L", 128, {}, [128, 128, 128]),
        ("RGBA", (9, 9, 9, 0), {}, [255, 255, 255]),
        ("P", 0, {"transparency": 0}, [255, 255, 255]),
        ("LA", (0, 128), {}, [127, 127, 127]),
        ("CMYK", (0, 255, 255, 0), {"name": "image.tiff"}, [255, 0, 0]),
    ],
)
def test_load_image_converts_each_mode_to_rgb(tmp_path, mode, color, options, expected):
    pixels = save_and_load(Image.new(mode, (2, 2), color), tmp_path, **options)
    assert pixels[0, 0].tolist() == expected


def test_load_image_puts_a_white_drawing_on_a_gray_background(tmp_path):
    drawing = Image.new("RGBA", (4, 4))
    drawing.putpixel((1, 1), (255, 255, 255, 255))
    pixels = save_and_load(drawing, tmp_path)
    assert pixels[1, 1].tolist() == [255, 255, 255]
    assert pixels[0, 0].tolist() == [128, 128, 128]


def test_load_image_applies_a_color_profile_and_ignores_a_damaged_one(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    red = Image.new("RGB", (2, 2), (200, 0, 0))
    for image in red, red.quantize():
        pixels = save_and_load(image, tmp_path, icc_profile=swapped)
        assert pixels[0, 0] == pytest.approx([0, 200, 0], abs=2)
    assert save_and_load(red, tmp_path, icc_profile=b"damaged")[0, 0].tolist() == [200, 0, 0]


def test_load_image_rescales_a_12_bit_tiff(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    pixels = bytes.fromhex("800fff00")  # 2048 and 4095
    data = b"II*\0" + struct.pack("<I", 12) + pixels + struct.pack("<H", len(tags)) + entries
    (tmp_path / "12.tiff").write_bytes(data + bytes(4))
    assert np.asarray(ipt.load_image(tmp_path / "12.tiff"))[0, :, 0].tolist() == [128, 255]


@pytest.mark.parametrize("mode", ["I", "F"])
def test_load_image_rejects_32_bit_pixels(tmp_path, mode):
    with pytest.raises(ValueError, match=r"32\.tiff.*no agreed range"):
        save_and_load(Image.new(mode, (2, 2), 200), tmp_path, "32.tiff")


def test_load_image_rejects_10_bits_stored_in_16(tmp_path):
    with pytest.raises(ValueError, match=r"image\.png.*rescale"):
        save_and_load(Image.new("I;16", (2, 2), 1023), tmp_path)


def test_load_image_rejects_12_bits_stored_in_16_in_a_color_ppm_and_a_heic(tmp_path):
    def write_ppm(value, max_value):
        path = tmp_path / "scan.ppm"
        path.write_bytes(b"P6 2 2 %d\n" % max_value + np.full(12, value, ">u2").tobytes())
        return path

    def write_heic(value):
        path = tmp_path / "scan.heic"
        pixels = np.full((64, 64, 3), value, np.uint16).tobytes()
        pillow_heif.from_bytes("RGB;16", (64, 64), pixels).save(path)
        return path

    configure_pillow()
    for path in write_ppm(4095, 65535), write_heic(4095):
        with pytest.raises(ValueError, match=r"scan\..*rescale"):
            ipt.load_image(path)
    for path in write_ppm(4095, 4095), write_heic(65535):
        assert np.min(ipt.load_image(path)) > 250
    dark_image = Image.new("RGB", (64, 64), (9, 9, 9))
    assert np.max(save_and_load(dark_image, tmp_path, "night.heic")) < 16


# ---- EXIF ----


@pytest.mark.parametrize("name", ["image.png", "image.jpg", "image.tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_image_applies_the_exif_orientation_once(noisy_image, tmp_path, name, orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    pixels = save_and_load(noisy_image, tmp_path, name, exif=exif)
    with Image.open(tmp_path / name) as image:
        assert np.array_equal(pixels, ImageOps.exif_transpose(image))
    assert np.array_equal(pixels, ipt.load_image(ipt.load_image(tmp_path / name)))


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK"])
@pytest.mark.parametrize(("orientation", "angle"), [(6, 90), (8, 270)])
def test_load_image_rotates_an_uncompressed_tiff(noisy_image, tmp_path, mode, orientation, angle):
    upright = noisy_image.crop((0, 0, 32, 20)).convert(mode)
    rotated = upright.rotate(angle, expand=True)
    pixels = save_and_load(rotated, tmp_path, "image.tiff", tiffinfo={ORIENTATION_TAG: orientation})
    assert np.array_equal(pixels, upright.convert("RGB"))
    with Image.open(tmp_path / "image.tiff") as undecoded_image:
        assert np.array_equal(pixels, ipt.load_image(undecoded_image))


def test_load_image_rotates_despite_an_exif_tag_of_the_wrong_type(tmp_path):
    orientation = struct.pack("<HHII", ORIENTATION_TAG, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", X_RESOLUTION_TAG, 2, 3, b"72")
    header = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
    exif = header + orientation + resolution_as_text + bytes(4)
    pixels = save_and_load(Image.new("RGB", (8, 4)), tmp_path, "image.jpg", exif=exif)
    assert pixels.shape == (8, 4, 3)


def test_load_image_ignores_damaged_exif(tmp_path):
    pixels = save_and_load(Image.new("L", (2, 2), 9), tmp_path, exif=b"Exif\0\0not a TIFF header")
    assert (pixels == 9).all()


# ---- Sizes and formats ----


@pytest.mark.parametrize("size", [(1, 20_000), (11_000, 11_000), (14_000, 14_000)])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_load_image_rejects_a_size_beyond_the_limits(tmp_path, size):
    with pytest.raises(ValueError, match=r"image\.png.*limit"):
        save_and_load(Image.new("1", size), tmp_path)


def test_load_image_rejects_the_thumbnail_of_a_raw_file(tmp_path):
    thumbnail = Image.new("RGB", (2, 2))
    tags = {ipt.TIFF_SUBFILE_TYPE: 1}
    with pytest.raises(ValueError, match=r"shot\.dng.*raw"):
        save_and_load(thumbnail, tmp_path, "shot.dng", format="TIFF", tiffinfo=tags)


def test_load_image_reads_the_main_image_of_a_heic_with_a_preview(tmp_path):
    configure_pillow()
    image = Image.new("RGB", (1200, 1200))
    options = {"thumbnails": [1024], "enc_params": {"preset": "ultrafast"}}
    assert save_and_load(image, tmp_path, "phone.heic", **options).shape == (1200, 1200, 3)


def test_load_image_names_the_pillow_limit_that_an_avif_exceeds(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2 * 256 * 256)
    pixels = save_and_load(Image.new("RGB", (256, 256)), tmp_path, "large.avif")
    assert pixels.shape == (256, 256, 3)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2 * 256 * 255)
    with pytest.raises(ValueError, match=r"large\.avif.*MAX_IMAGE_PIXELS: raise"):
        ipt.load_image(tmp_path / "large.avif")
    with Image.open(tmp_path / "large.avif") as image, pytest.raises(Exception, match="decode"):
        image.load()  # Pillow itself still has this limit.


def test_configure_pillow_enables_a_200_megapixel_jpeg(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", PILLOW_MAX_IMAGE_PIXELS)
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "large.jpg")
    with pytest.raises(ValueError, match="MAX_IMAGE_PIXELS"):
        ipt.load_image(tmp_path / "large.jpg")
    configure_pillow()
    assert ipt.load_image(tmp_path / "large.jpg").size == (2040, 1530)


def test_configure_pillow_enables_heic_and_the_error_without_it_names_the_plugin(tmp_path):
    configure_pillow()
    pixels = save_and_load(Image.new("RGB", (64, 64), (200, 40, 40)), tmp_path, "phone.heic")
    assert pixels[9, 9] == pytest.approx([200, 40, 40], abs=4)
    program = f"import ipt; ipt.load_image({str(tmp_path / 'phone.heic')!r})"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=ROOT)
    assert b"install pillow-heif" in process.stderr


# ---- Through the backbone ----


@pytest.mark.parametrize("byte_count", [0, 10, 1500])
def test_encode_names_a_truncated_file(tiny_backbone, noisy_image, tmp_path, byte_count):
    path = tmp_path / "truncated.png"
    noisy_image.save(path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(ValueError, match=r"truncated\.png"):
        tiny_backbone.encode([path])


def test_encode_accepts_one_undecoded_image_many_times(tiny_backbone, noisy_image, tmp_path):
    path = tmp_path / "image.png"
    noisy_image.resize((900, 900)).save(path)
    expected = tiny_backbone.encode([path] * 8)
    with Image.open(path) as undecoded_image:
        torch.testing.assert_close(tiny_backbone.encode([undecoded_image] * 8), expected)
