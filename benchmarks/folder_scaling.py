"""How the time to build image loaders grows with the number of files, and how many images building opens.

    python benchmarks/folder_scaling.py [--files 3000] [--rounds 5]

It needs the `vision` extra.
"""

import argparse
import gc
import io
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from PIL import Image

from learnkit.vision import ImageDataLoaders, SegmentationDataLoaders

BUILDERS = {
    "from_folder": lambda path: ImageDataLoaders.from_folder(path / "images"),
    "from_csv": lambda path: ImageDataLoaders.from_csv(path, folder="images"),
    "from_path_func": lambda path: ImageDataLoaders.from_path_func(path / "images", lambda file: file.parent.name),
    "from_folders": lambda path: SegmentationDataLoaders.from_folders(path / "images", path / "masks", codes=[0, 1]),
}


def write_files(path, count):
    png = io.BytesIO()
    Image.new("L", (8, 8)).save(png, "PNG")
    for kind in ("images", "masks"):
        for i in range(count):
            file = path / kind / f"class{i % 10}" / f"{i}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(png.getvalue())
    (path / "labels.csv").write_text("id,label\n" + "".join(f"{i},class{i % 10}\n" for i in range(count)))


def seconds(build, path):
    gc.collect()  # Or one run would pay for the garbage of another.
    start = time.process_time()
    build(path)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=3000, help="in the smaller folder")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write_files(small, args.files)
        write_files(large, 10 * args.files)
        print(f"{'':16}{args.files:>10,} files{10 * args.files:>10,} files{'ratio':>8}{'images opened':>16}")
        for name, build in BUILDERS.items():
            with patch.object(Image, "open", wraps=Image.open) as opened:
                rounds = [(seconds(build, small), seconds(build, large)) for _ in range(args.rounds)]
            few, many = (statistics.median(times) for times in zip(*rounds, strict=True))
            print(f"{name:16}{few:14.3f} s{many:14.3f} s{many / few:8.1f}{opened.call_count:16}")


if __name__ == "__main__":
    main()
