"""Fine-tune a classifier on your own images, and draw its results.

    python examples/image_folder.py PATH [--size 224] [--epochs 2] [--arch resnet18] [--export model.safetensors]

PATH holds a folder for each class, or train/ and valid/ folders that do. With --csv, a spreadsheet gives the labels.
"""

import argparse
from pathlib import Path

from learnkit.vision import ImageDataLoaders, vision_learner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--csv", help="the name of a file in PATH that lists images and their labels")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--bs", type=int, default=32, help="images in a batch")
    parser.add_argument("--epochs", type=int, default=2, help="after a stage in which only the new head trains")
    parser.add_argument("--arch", default="resnet18", help="a timm architecture")
    parser.add_argument("--precision", choices=["fp16", "bf16", "fp32"], default="fp16")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--picture", type=Path, default="results.png", help="where to save the results")
    parser.add_argument("--export", type=Path, help="where to save the model, for load_learner")
    args = parser.parse_args()

    if args.csv:
        dls = ImageDataLoaders.from_csv(args.path, args.csv, size=args.size, bs=args.bs)
    else:
        dls = ImageDataLoaders.from_folder(args.path, size=args.size, bs=args.bs)
    learn = vision_learner(dls, args.arch, args.pretrained)
    getattr(learn, f"to_{args.precision}")()
    learn.fine_tune(args.epochs)

    if args.export:
        learn.export(args.export.absolute())
        print(f"Wrote {args.export}")
    args.picture.parent.mkdir(parents=True, exist_ok=True)
    learn.show_results().savefig(args.picture, dpi=150)
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    main()
