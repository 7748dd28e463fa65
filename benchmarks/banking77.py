"""`fine_tune(1)` in fp16 on BANKING77, beside logistic regression on frozen features and transformers' Trainer.

    python benchmarks/banking77.py banking77.csv [--model NAME] [--rows 2000] [--no-trainer]

A fifth of the rows are held out. Each time is that of one training epoch, without validation.
"""

import argparse
import sys
import tempfile
import time

import pandas as pd
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from learnkit import Callback
from learnkit.text import TextDataLoaders, text_classifier_learner


class Stopwatch(Callback):
    predictable = True

    def before_train(self, run):
        self.start = time.perf_counter()

    def after_train(self, run):
        self.seconds = time.perf_counter() - self.start


@torch.no_grad()
def mean_pooled(encoder, dl):
    features, labels = [], []
    for batch in dl:
        labels.append(batch.pop("labels").cpu())
        mask = batch["attention_mask"][..., None]
        features.append(((encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).cpu())
    return torch.cat(features), torch.cat(labels)


def trainer_seconds(name, learn):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(learn.dls.vocab))
    items = [{**learn.tokenizer(text), "labels": int(y)} for text, y in learn.dls.train.dataset.raw]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(folder, num_train_epochs=1, save_strategy="no", disable_tqdm=True)
        trainer = transformers.Trainer(model, options, train_dataset=items, processing_class=learn.tokenizer)
        return trainer.train().metrics["train_runtime"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trainer", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    df = pd.read_csv(args.file)
    dls = TextDataLoaders.from_df(df.sample(args.rows, random_state=0) if args.rows else df, seed=args.seed)
    learn, watch = text_classifier_learner(dls, args.model), Stopwatch()
    encoder = transformers.AutoModel.from_pretrained(args.model).to(learn.device)
    train, valid = (mean_pooled(encoder, dl) for dl in (learn.dls.train, learn.dls.valid))
    reference = LogisticRegression(max_iter=1000).fit(*train).score(*valid)
    start = time.perf_counter()
    learn.to_fp16().fine_tune(1, cbs=watch)
    accuracy, whole = learn.recorder.history[-1]["accuracy"], time.perf_counter() - start
    print(f"Accuracy: {accuracy:.4f}; logistic regression {reference:.4f}.")
    print(f"An epoch: {watch.seconds:.0f} s. All of fine_tune(1): {whole:.0f} s.", flush=True)
    if args.trainer:
        print(f"An epoch over Trainer's: {watch.seconds / trainer_seconds(args.model, learn):.2f}")
    return 0 if accuracy >= reference else 1


if __name__ == "__main__":
    sys.exit(main())
