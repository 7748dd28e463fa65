import torch

from learnkit import DataLoaders, Learner, accuracy
from learnkit.callbacks import EMA
from tests.custom_steps import Gan, learner_for
from tests.helpers import learner, mlp


def words(thing):
    return [" ".join(line.split()) for line in repr(thing).splitlines()]


def test_a_learner_and_its_data_say_what_they_are():
    learn = learner(metrics=accuracy, cbs=EMA(), device="cpu").to_fp16(keep_fp32="1").freeze()
    assert words(learn) == [
        "Learner in fp16 on cpu",
        "model Sequential, 227 parameters (83 trained)",
        "kept in fp32 '1' (Linear)",
        "training data 77 items, 5 batches of 16",
        "validation data 19 items, 2 batches of 16",
        "optimizer AdamW",
        "metrics accuracy",
        "callbacks Recorder, ProgressCallback, EMA, MixedPrecision",
    ]
    assert words(learn.dls)[:2] == ["DataLoaders on cpu", "training 77 items, 5 batches of 16"]
    assert "classes ['a', 'b', 'c']" in words(learn.dls)
    assert {"step Gan", "optimizer generator: Adam, critic: Adam", "loss CrossEntropyLoss"} <= set(
        words(learner_for(Gan()))
    )


def test_a_repr_reads_no_data():
    class Stream:
        def __iter__(self):
            reads.append(1)
            yield torch.ones(2, 8), torch.ones(2)

    reads = []
    learn = Learner(DataLoaders(Stream()), mlp())
    assert "training data a stream of batches" in words(learn) and "training a stream of batches" in words(learn.dls)
    assert not reads
