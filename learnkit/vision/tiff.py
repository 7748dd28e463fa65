"""TIFF files, of which Pillow reads only one page, three bands and eight bits of colour."""

from __future__ import annotations

import io
import os
from typing import Any

import tifffile

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_tiff(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).lower().endswith((".tif", ".tiff"))
    if hasattr(source, "read") and getattr(source, "seekable", bool)():
        source.seek(0)
        source = source.read(4)
    return isinstance(source, bytes) and source[:4] in _MAGIC


def read_bands(source: Any, most_values: int, channels: int | None) -> Any:
    """The values as they are stored, with the bands last. None if Pillow reads all that `channels` asks for."""
    if hasattr(source, "seek"):
        source.seek(0)
    try:
        file = tifffile.TiffFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except tifffile.TiffFileError:
        return None
    with file:
        series, page, n_pages = file.series[0], file.pages.first, _count_pages(file)
        bands = series.size // (page.imagelength * page.imagewidth)
        # Grey pages are bands if an array was saved so, or if `channels` says so, but not in a scanned document.
        is_stack = series.kind in ("shaped", "ome", "imagej") and bands >= 3
        could_be_bands = page.samplesperpixel == 1 and bands == n_pages
        if n_pages > 1 and not (could_be_bands and (is_stack or bands == channels)):
            advice = f", or pass channels={bands} if they are the bands of one image" if could_be_bands else ""
            raise ValueError(f"it has {n_pages} pages. Save each as a file of its own{advice}")
        is_cmyk, is_deep = page.photometric == tifffile.PHOTOMETRIC.SEPARATED, series.dtype.itemsize > 1
        has_more = n_pages > 1 or (bands > 3 and not is_cmyk) or (bands == 3 and is_deep)
        if channels in (None, 1, 3) and not has_more:
            return None
        if series.size > most_values:
            raise ValueError(f"it is past the limit of {most_values:,} values. Shrink it, or cut it into tiles")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise ValueError(
                "its compression needs a decoder for all its bands and bits. Run `pip install imagecodecs`"
            )
        values = series.asarray().reshape((n_pages, *page.shape) if n_pages > 1 else page.shape)
        return values.transpose(1, 2, 0) if values.ndim == 3 and page.axes.endswith("YX") else values


def _count_pages(file: tifffile.TiffFile) -> int:
    """Thumbnails, overviews and transparency masks do not count."""
    images = [series for series in file.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    return sum(series.size // series.keyframe.size for series in images)
