import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from learnkit.vision import ImageDataLoaders, ImageError, SegmentationDataLoaders, load_image, preprocess_from_json

RED = torch.tensor([1.0, 0, 0])[:, None, None]


def reader(size, resize="crop"):
    return preprocess_from_json({"kind": "image", "size": size, "resize": resize})


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_a_sideways_photo_is_upright_from_every_source(save, suffix):
    stored = np.zeros((20, 40, 3), np.uint8)
    stored[:, :20] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(f"a.{suffix}", stored, exif=exif)
    with Image.open(path) as opened:
        for source in (path, str(path), path.read_bytes(), opened):
            image = load_image(source)
            assert image.shape == (3, 40, 20)
            assert image[:, :16].min() > 0.9 and image[:, 24:].max() < 0.1
    dls = ImageDataLoaders.from_lists(".", [path, path], ["a", "b"], size=(40, 20), augment=False)
    assert torch.equal(dls.one_batch()[0][0], load_image(path))
    assert torch.equal(dls.item_batch(path)[0][0], load_image(path))


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "jpg")])
def test_red_stays_red(save, mode, suffix):
    image = load_image(save(f"a.{suffix}", Image.new("RGB", (6, 4), "red").convert(mode)))
    assert image.dtype == torch.float32
    torch.testing.assert_close(image, RED.expand(3, 4, 6), atol=0.02, rtol=0)


@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_ramps_keep_their_steps_in_one_batch_with_other_modes(save, top):
    ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None].repeat(2, 0))
    deep = np.linspace(0, top, 256).astype(np.uint16)[None].repeat(2, 0)
    files = [save(f"{mode}.png", ramp.convert(mode)) for mode in ("L", "LA", "P", "RGBA")] + [save("deep.png", deep)]
    dls = ImageDataLoaders.from_lists(".", files, list("ababa"), size=(2, 256), valid_pct=0)
    for x in (next(iter(dls.train.ordered()))[0], next(iter(dls.test_dl(files)))[0]):
        assert [len(image.unique()) for image in x] == [256] * 5
        torch.testing.assert_close(x.amax((1, 2, 3)), torch.tensor([1, 1, 1, 1, top / 65535]))
        assert torch.equal(x, torch.stack([load_image(file) for file in files]))


def test_transparent_parts_are_white(save):
    drawing = np.zeros((6, 6, 4), np.uint8)
    drawing[0, :, 3] = 255
    for source in (save("a.png", drawing), drawing):
        assert load_image(source)[0, :, 0].tolist() == [0, 1, 1, 1, 1, 1]


def test_arrays_and_tensors_in_either_layout_agree_with_the_file(save):
    pixels = np.random.randint(0, 256, (5, 7, 3), np.uint8)
    expected = load_image(save("a.png", pixels))
    assert torch.equal(expected, torch.from_numpy(pixels).permute(2, 0, 1) / 255)
    flipped_twice = pixels[::-1].copy()[::-1]
    for source in (flipped_twice, pixels / 255, pixels.astype(int), pixels.transpose(2, 0, 1), torch.tensor(pixels)):
        torch.testing.assert_close(load_image(source), expected)
    torch.testing.assert_close(load_image(expected.half()), expected, atol=1e-3, rtol=0)
    assert torch.equal(load_image(pixels[..., 1]), expected[[1, 1, 1]])
    assert torch.equal(load_image(pixels[..., 1].astype(">u2") * 257), expected[[1, 1, 1]])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.full((5, 5, 3), 200.0), "divide floats"),
        (torch.full((3, 5, 5), -1.5), "not a normalized copy"),
        (torch.full((3, 5, 5), torch.nan), "nan"),
        (torch.zeros(2, 3, 5, 5), r"\(2, 3, 5, 5\)"),
        (b"not an image", "corrupt"),
    ],
)
def test_what_is_no_image_is_refused(source, message):
    with pytest.raises(ImageError, match=message):
        load_image(source)


def test_bad_files_are_named(save):
    whole = save("whole.jpg", np.random.randint(0, 256, (64, 64, 3), np.uint8)).read_bytes()
    for name, content in {"cut.jpg": whole[: len(whole) // 2], "empty.png": b"", "page.jpg": b"<html>"}.items():
        Path(name).write_bytes(content)
        with pytest.raises(ImageError, match=name):
            load_image(name)
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        load_image("gone.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "PNG")
    png = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    Path("huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(ImageError, match=r"huge\.png.*80,000,000 pixels"):
        load_image("huge.png")


def test_a_large_photo_is_shrunk_as_pillow_would(save):
    smooth = Image.fromarray(np.random.randint(0, 256, (6, 8, 3), np.uint8)).resize((1600, 1200), Image.BICUBIC)
    path = save("big.jpg", smooth, quality=95)
    expected = load_image(smooth.crop((200, 0, 1400, 1200)).resize((64, 64), Image.BILINEAR))
    torch.testing.assert_close(reader(64)(path) / 255, expected, atol=0.03, rtol=0)
    torch.testing.assert_close(reader(64)(load_image(path)), expected, atol=0.03, rtol=0)


def test_ways_to_fit_another_shape():
    wide = torch.arange(1, 9, dtype=torch.uint8).expand(3, 4, 8) * 20
    assert reader(4)(wide)[0, 0].tolist() == [60, 80, 100, 120]
    assert reader(8, "pad")(wide)[0, :, 0].tolist() == [0, 0, 20, 20, 20, 20, 0, 0]
    assert torch.equal(reader(8, "stretch")(wide), wide[:, :1].expand(3, 8, 8))


@pytest.mark.parametrize("size", [0, 1.5, [3], [4, 10**6], "64", None])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="height, width"):
        reader(size)


@pytest.mark.parametrize(
    "options", [{"photometric": "rgb"}, {"photometric": "rgb", "extrasamples": [0]}, {"photometric": "minisblack"}]
)
def test_a_fourth_band_needs_the_channels_option(options):
    bands = np.random.default_rng(0).integers(256, size=(6, 7, 4), dtype=np.uint8)
    tifffile.imwrite("scene.tif", bands if options["photometric"] == "rgb" else bands.transpose(2, 0, 1), **options)
    with pytest.raises(ImageError, match=r"scene\.tif: it has 4 bands.*channels=4"):
        load_image("scene.tif")
    assert torch.equal(load_image("scene.tif", 4), torch.from_numpy(bands).permute(2, 0, 1) / 255)
    assert torch.equal(load_image("scene.tif", 3), load_image("scene.tif", 4)[:3])


def test_colour_of_16_bits_keeps_its_depth():
    tifffile.imwrite("scene.tif", np.full((4, 5, 3), (200, 900, 4000), np.uint16), photometric="rgb")
    assert (load_image("scene.tif")[:, 0, 0] * 65535).round().tolist() == [200, 900, 4000]


def test_colour_of_16_bits_under_lzw_is_exact_or_asks_for_the_decoder():
    values = np.random.default_rng(0).integers(65536, size=(4, 5, 3), dtype=np.uint16)
    # LZW at its plainest: a clear code, each byte as its own 9-bit code, and an end code.
    bits = "".join(f"{code:09b}" for code in (256, *values.tobytes(), 257))
    strip = np.packbits(list(map(int, bits))).tobytes()
    options = {"shape": values.shape, "dtype": values.dtype, "photometric": "rgb", "compression": "zlib"}
    tifffile.imwrite("scene.tif", iter([strip]), **options)
    with tifffile.TiffFile("scene.tif", mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.LZW)
    with Image.open("scene.tif") as opened:
        assert np.array_equal(opened, values >> 8)
    if tifffile.COMPRESSION.LZW in tifffile.TIFF.DECOMPRESSORS:
        assert torch.equal(load_image("scene.tif"), torch.from_numpy(values).permute(2, 0, 1).float() / 65535)
    else:
        with pytest.raises(ImageError, match=r"scene\.tif.*pip install imagecodecs"):
            load_image("scene.tif")


@pytest.mark.parametrize("options", [{"photometric": "minisblack"}, {"imagej": True}])
def test_an_array_that_was_saved_as_three_pages_is_read_whole(options):
    bands = np.random.default_rng(0).integers(256, size=(3, 6, 7), dtype=np.uint8)
    tifffile.imwrite("scene.tif", bands, **options)
    assert torch.equal(load_image("scene.tif"), torch.from_numpy(bands) / 255)


@pytest.mark.parametrize("n", [2, 3, 5])
def test_other_pages_are_bands_only_if_the_channels_option_says_so(save, n):
    bands = np.random.default_rng(0).integers(256, size=(n, 6, 7), dtype=np.uint8)
    file = save("scan.tif", bands[0], save_all=True, append_images=list(map(Image.fromarray, bands[1:])))
    for channels in (None, 1, 4):
        with pytest.raises(ImageError, match=rf"scan\.tif: it has {n} pages.*channels={n}"):
            load_image(file, channels)
    assert torch.equal(load_image(file, n), torch.from_numpy(bands) / 255)
    dls = SegmentationDataLoaders.from_pairs([(save("a.png", bands[0]), file)], [], codes=["a", "b"], size=8)
    with pytest.raises(ImageError, match=f"it has {n} pages"):
        dls.one_batch()


@pytest.mark.parametrize("second", [Image.new("RGB", (16, 16)), Image.new("L", (20, 11))])
def test_pages_in_colour_or_of_several_sizes_are_refused(save, second):
    with pytest.raises(ImageError, match=r"it has 2 pages\. Save each as a file of its own\.$"):
        load_image(save("scan.tif", save_all=True, append_images=[second]), 3)


@pytest.mark.parametrize("metadata", [None, {}])
def test_overviews_and_thumbnails_are_no_pages(metadata):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    with tifffile.TiffWriter("map.tif") as file:
        for level in (pixels, pixels[::2, ::2], pixels[:5, :9]):
            file.write(level, photometric="rgb", subfiletype=int(level is not pixels), metadata=metadata)
    assert torch.equal(load_image("map.tif"), torch.from_numpy(pixels).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_many_bands_of_16_bits_keep_their_values(planar):
    bands = np.random.default_rng(0).integers(65536, size=(13, 6, 7), dtype=np.uint16)
    stored = bands if planar == "separate" else bands.transpose(1, 2, 0)
    tifffile.imwrite("scene.tif", stored, photometric="minisblack", planarconfig=planar)
    for item in ("scene.tif", Path("scene.tif").read_bytes(), stored):
        assert torch.equal(load_image(item, 13), torch.from_numpy(bands).float() / 65535)
    with pytest.raises(ImageError, match="with 5 channels"):
        load_image("scene.tif", 5)


def test_one_channel_is_pillows_grey(save):
    file = save("a.png", np.random.default_rng(0).integers(256, size=(6, 7, 3), dtype=np.uint8))
    expected = torch.from_numpy(np.array(Image.open(file).convert("L")))[None] / 255
    torch.testing.assert_close(load_image(file, 1), expected, atol=1.01 / 255, rtol=0)
