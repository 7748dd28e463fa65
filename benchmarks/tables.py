"""`tabular_learner` at its defaults in fp16, beside scikit-learn's boosted trees and fastai.

    python benchmarks/tables.py housing.csv [--parts scores speed growth]

Every fifth row is held out. A score is the RMSE or the accuracy after `fit_one_cycle(20)`, as a mean over three seeds.
"""

import argparse
import statistics
import time
import tracemalloc

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from learnkit.callbacks import ProgressCallback
from learnkit.tabular import TabularDataLoaders, tabular_learner


def tables(housing):
    def frame(x, y):
        return pd.DataFrame(x).add_prefix("c").assign(y=y)

    yield "housing", housing
    yield "housing, 2,000 rows", housing.sample(2000, random_state=0)
    for name in ("diabetes", "breast_cancer", "wine", "iris", "digits"):
        yield name, frame(*getattr(datasets, f"load_{name}")(return_X_y=True))
    yield "Friedman 1, noise 5, 5,000 rows", frame(*datasets.make_friedman1(5000, 30, noise=5, random_state=0))
    yield "Friedman 3, noise 0.2, 2,000 rows", frame(*datasets.make_friedman3(2000, noise=0.2, random_state=0))
    for n in (2000, 15_000):
        made = datasets.make_classification(n, 20, n_informative=5, flip_y=0.25, random_state=1)
        yield f"a quarter of the labels random, {n:,} rows", frame(*made)


def every_fifth(df):
    return np.arange(len(df)) % 5 == 0


def learner(df):
    return (
        tabular_learner(TabularDataLoaders.from_df(df, "y", valid=every_fifth(df)))
        .remove_cb(ProgressCallback)
        .to_fp16()
    )


def scores(housing):
    for name, df in tables(housing):
        is_amount, valid, x, found = df.y.dtype.kind == "f", every_fifth(df), pd.get_dummies(df.drop(columns="y")), []
        trees = (HistGradientBoostingRegressor if is_amount else HistGradientBoostingClassifier)(random_state=0)
        errors = trees.fit(x[~valid], df.y[~valid]).predict(x[valid]) - df.y[valid]
        theirs, metric = (np.sqrt((errors**2).mean()), "rmse") if is_amount else ((errors == 0).mean(), "accuracy")
        for seed in range(3):
            torch.manual_seed(seed)
            (learn := learner(df)).fit_one_cycle(20)
            found.append(learn.recorder.history[-1][metric])
        ours = statistics.mean(found)
        print(f"{name}: {metric} {ours:.5g}, trees {theirs:.5g}, ratio {ours / theirs:.3f}", flush=True)


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def speed(housing):
    from fastai.tabular import all as fa

    def fastai():
        conts, cats = fa.cont_cat_split(housing, dep_var="y")
        options = {"procs": [fa.Categorify, fa.FillMissing, fa.Normalize], "cat_names": cats, "cont_names": conts}
        valid = every_fifth(housing).nonzero()[0].tolist()
        learn = fa.tabular_learner(fa.TabularDataLoaders.from_df(housing, y_names="y", valid_idx=valid, **options))
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(5)

    ratio = seconds(lambda: learner(housing).fit_one_cycle(5)) / seconds(fastai)
    print(f"Five epochs from the DataFrame, over fastai's: {ratio:.2f}")


def growth(housing):
    def peak(df):
        tracemalloc.start()
        tensors = TabularDataLoaders.from_df(df, "y").train.dataset.tensors
        found = tracemalloc.get_traced_memory()[1] + sum(t.nbytes for t in tensors)
        tracemalloc.stop()
        return found

    small, large = housing, pd.concat([housing] * 10, ignore_index=True)
    learner(small).fit(1)
    times = [seconds(lambda df=df: learner(df).fit_one_cycle(2)) for df in (small, large)]
    print(f"Ten times the rows: time × {times[1] / times[0]:.1f}, memory × {peak(large) / peak(small):.1f}")


def main():
    parts = {part.__name__: part for part in (scores, speed, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    for name in args.parts:
        parts[name](pd.read_csv(args.file).rename(columns={"median_house_value": "y"}))


if __name__ == "__main__":
    main()
