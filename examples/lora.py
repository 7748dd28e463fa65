"""Train LoRA adapters on a language model in fp16, and write them for peft.

    python examples/lora.py FILE [--prompt-col question --text-col answer] [--model NAME] [--out adapters]

FILE is plain text, or a CSV or JSON Lines file of conversations or of prompts and answers.
The same command resumes an interrupted run.
"""

import argparse
from pathlib import Path

from learnkit.callbacks import Checkpoint, GradientAccumulation
from learnkit.text import TextDataLoaders, language_model_learner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--prompt-col")
    parser.add_argument("--text-col")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--bs", type=int, default=4, help="items per batch; gradients are accumulated over 16 items")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--load-in-4bit", action="store_true")
    parser.add_argument("--out", type=Path, default="adapters")
    args = parser.parse_args()

    if args.file.suffix.lower() == ".txt":
        dls = TextDataLoaders.from_folder(args.file, is_lm=True, bs=args.bs)
    else:
        columns = {"prompt_col": args.prompt_col, "text_col": args.text_col}
        is_json = args.file.suffix.lower() in (".json", ".jsonl")
        dls = (TextDataLoaders.from_json if is_json else TextDataLoaders.from_csv)(
            args.file, is_lm=True, bs=args.bs, **columns
        )
    options = {"lora": args.rank, "checkpointing": args.checkpointing, "load_in_4bit": args.load_in_4bit}
    learn = language_model_learner(dls, args.model, **options).to_fp16()
    learn.fine_tune(args.epochs, cbs=[GradientAccumulation(16), Checkpoint(f"{args.out}.pth", every=50)])
    learn.show_results(2)
    print(f"Wrote {learn.save_pretrained(args.out)}")


if __name__ == "__main__":
    main()
