import io
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import (
    ClassificationInterpretation,
    DataLoaders,
    Interpretation,
    Learner,
    Mask,
    MultiCategory,
    SegmentationInterpretation,
)
from learnkit.engine.world import World

NAMES = ["$5_$", "<b>", "c", "d"]


def learner(x, y, model, loss=None, device=None, **options):
    data = TensorDataset(x, y)
    return Learner(DataLoaders.from_dsets(data, data, bs=16, **options), model, loss, device=device)


def assert_scores(interp, y, guesses, labels=None):
    columns = {
        key: [row[key] for row in interp.class_scores().values()]
        for key in ("precision", "recall", "f1", "support", "iou")
    }
    options = {"labels": labels, "average": None, "zero_division": 0}
    expected = [
        *metrics.precision_recall_fscore_support(y, guesses, **options),
        metrics.jaccard_score(y, guesses, **options),
    ]
    np.testing.assert_allclose(list(columns.values()), expected)


@pytest.mark.parametrize("switch", ["to_fp32", "to_fp16"])
def test_classes_agree_with_scikit_learn(switch, device, capsys):
    learn = learner(torch.randn(97, 5), torch.randint(4, (97,)), nn.Linear(5, 4), device=device, vocab=NAMES)
    interp = ClassificationInterpretation.from_learner(getattr(learn, switch)())
    probs, y = learn.get_preds()
    matrix = metrics.confusion_matrix(y, probs.argmax(1))
    np.testing.assert_array_equal(interp.confusion_matrix(), matrix)
    assert_scores(interp, y, probs.argmax(1))

    mistakes = {(NAMES[i], NAMES[j], n) for (i, j), n in np.ndenumerate(matrix) if i != j and n >= 5}
    assert set(interp.most_confused(5)) == mistakes
    assert interp.most_confused()[0][2] == max(n for _, _, n in mistakes)
    expected = F.nll_loss(probs.log(), y, reduction="none")
    torch.testing.assert_close(interp.top_losses(5), tuple(expected.topk(5)))
    assert interp.top_losses(1, largest=False)[1] == expected.argmin()

    interp.print_classification_report()
    report = metrics.classification_report(y, probs.argmax(1), target_names=NAMES, digits=3)
    assert capsys.readouterr().out.split() == report.replace("f1-score", "f1").split()


def test_plots_show_the_right_items_and_names_as_text():
    x, y = torch.rand(40, 3, 8, 8), torch.arange(40) % 4
    learn = learner(x, y, nn.Sequential(nn.Flatten(), nn.Linear(192, 4)), vocab=NAMES)
    interp = ClassificationInterpretation.from_learner(learn, DataLoader(TensorDataset(x, y), 16, True, drop_last=True))
    worst, fig = int(interp.top_losses(1)[1]), interp.plot_top_losses(3)
    assert len(interp.losses) == 40 and fig.axes[0].get_title().startswith(f"item {worst}\nloss")
    np.testing.assert_allclose(fig.axes[0].images[0].get_array(), x[worst].permute(1, 2, 0))
    fig = interp.plot_confusion_matrix(normalize=True, title="$5_$")
    fig.savefig(io.BytesIO(), dpi=30)
    np.testing.assert_allclose(fig.axes[0].images[0].get_array(), interp.confusion_matrix() / 10)
    assert [label.get_text() for label in fig.axes[0].get_yticklabels()] == NAMES


@pytest.mark.parametrize("void", [3, 255])
def test_masks_leave_out_ignored_pixels(void):
    y = torch.tensor([0, 1, 2, void])[torch.randint(4, (20, 8, 8))]
    y[3] = void
    target, loss = Mask(NAMES, void), nn.CrossEntropyLoss(ignore_index=void)
    learn = learner(torch.randn(20, 3, 8, 8), y, nn.Conv2d(3, 3, 1), loss, target=target)
    interp, probs = SegmentationInterpretation.from_learner(learn), learn.get_preds()[0]
    true, guesses = y[y != void], probs.argmax(1)[y != void]
    np.testing.assert_array_equal(interp.confusion_matrix(), metrics.confusion_matrix(true, guesses, labels=range(4)))
    assert_scores(interp, true, guesses)
    pixels = F.nll_loss(probs.log(), y, ignore_index=void, reduction="none")
    torch.testing.assert_close(interp.losses, pixels.sum((1, 2)) / (y != void).sum((1, 2)).clamp(min=1))
    assert len(interp.plot_top_losses(2).axes) == 8


def test_nothing_of_an_items_size_is_kept():
    alive = []

    class Images:
        def __len__(self):
            return 2000

        def __getitem__(self, i):
            return torch.rand(1, 8, 8), torch.randint(2, (8, 8))

    def watch(module, args, output):
        assert sum(ref() is not None for ref in alive) <= 4
        alive.extend(weakref.ref(t.untyped_storage()) for t in (args[0], output))

    learn = Learner(DataLoaders.from_dsets(Images(), Images(), bs=100), nn.Conv2d(1, 2, 1))
    learn.model.register_forward_hook(watch)
    interp = SegmentationInterpretation.from_learner(learn)
    assert len(alive) == 40
    assert sorted(t.numel() for t in vars(interp).values() if isinstance(t, torch.Tensor)) == [4, 2000]


def test_several_labels_an_item():
    y = torch.randint(2, (50, 4)).float()
    learn = learner(torch.randn(50, 5), y, nn.Linear(5, 4), target=MultiCategory(NAMES))
    interp, guesses = ClassificationInterpretation.from_learner(learn), learn.get_preds()[0] > 0.5
    np.testing.assert_array_equal(interp.confusion_matrix(), metrics.multilabel_confusion_matrix(y, guesses))
    assert_scores(interp, y, guesses)
    with pytest.raises(ValueError, match="class_scores"):
        interp.most_confused()


def test_one_output_for_two_classes():
    y = torch.randint(2, (33,)).float()
    learn = learner(torch.randn(33, 5), y, nn.Linear(5, 1), nn.BCEWithLogitsLoss())
    matrix = metrics.confusion_matrix(y, learn.get_preds()[0] > 0.5)
    np.testing.assert_array_equal(ClassificationInterpretation.from_learner(learn).confusion_matrix(), matrix)


def test_regression_with_a_loss_that_has_no_reduction_option():
    y = torch.randn(33)
    learn = learner(torch.randn(33, 5), y, nn.Linear(5, 1), lambda pred, y: (pred - y).abs().mean())
    torch.testing.assert_close(Interpretation.from_learner(learn).losses, (learn.get_preds()[0][:, 0] - y).abs())
    with pytest.raises(ValueError, match="needs classes"):
        ClassificationInterpretation.from_learner(learn)
    with pytest.raises(ValueError, match="with_labels=True"):
        Interpretation.from_learner(learn, learn.dls.test_dl(torch.randn(3, 5)))


class ModelLoss(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"loss": None if labels is None else F.cross_entropy(logits, labels), "logits": logits}


class Turns(World):
    """Plays one rank after another; the last one to play sees what all gathered."""

    size = 3

    def __init__(self):
        self.values = {}

    def shard(self, dl, training):
        return dl.shard(self.rank, self.size, training)

    def gather(self, value):
        self.values[self.rank] = value
        return list(self.values.values())


@pytest.mark.parametrize("n", [7, 21])
def test_a_models_own_loss_and_the_parts_of_several_processes(n):
    x, y, model = torch.randn(n, 5), torch.randint(4, (n,)), ModelLoss(5, 4)
    data = [{"x": a, "labels": b} for a, b in zip(x, y, strict=True)]
    learn = Learner(DataLoaders.from_dsets(data, data, bs=4), model, device="cpu")
    learn.world = Turns()
    for learn.world.rank in range(3):
        interp = ClassificationInterpretation.from_learner(learn)
    torch.testing.assert_close(interp.losses, F.cross_entropy(model(x)["logits"], y, reduction="none"))
    assert interp.confusion_matrix().sum(1).tolist() == y.bincount(minlength=4).tolist()
