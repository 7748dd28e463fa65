"""TIFF files, of which Pillow reads only three bands and eight bits of colour."""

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


def read_bands(source: Any, most_values: int, always: bool) -> Any:
    """The values as they are stored, with the bands last. Unless `always`, None for a file that Pillow reads whole."""
    if hasattr(source, "seek"):
        source.seek(0)
    try:
        file = tifffile.TiffFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except tifffile.TiffFileError:
        return None
    with file:
        series, page = file.series[0], file.pages.first
        # Pages are bands if an array was saved so, but not in a scanned document.
        stacked = series.ndim == 3 and (page.samplesperpixel > 1 or series.kind in ("shaped", "ome", "imagej"))
        is_cmyk, is_deep = page.photometric == tifffile.PHOTOMETRIC.SEPARATED, series.dtype.itemsize > 1
        bands = series.size // (page.imagelength * page.imagewidth) if stacked else 1
        has_more = (bands > 3 and not is_cmyk) or (
            bands == 3 and is_deep and page.compression in tifffile.TIFF.DECOMPRESSORS
        )
        if not (always or has_more):
            return None
        if series.size > most_values:
            raise ValueError(f"it is past the limit of {most_values:,} values. Shrink it, or cut it into tiles")
        values = series.asarray()
        return values.transpose(1, 2, 0) if values.ndim == 3 and series.axes.endswith("YX") else values
