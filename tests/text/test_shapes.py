"""On a GPU, texts come in a few shapes, their tokens stay there, and attention never waits for cuDNN's plans."""

import functools
import random
import threading
from contextlib import ExitStack
from unittest import mock

import pandas as pd
import pytest
import torch
import transformers
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit.callbacks import Checkpoint, ProgressCallback
from learnkit.text import TextDataLoaders, language_model_learner, text_classifier_learner
from tests.data.gpu_counts import counting
from tests.helpers import assert_same_bits, at, exact_state, throw
from tests.memory_limit import limited_to, peak_of
from tests.text import tiny

cuda = pytest.mark.cuda


def ragged(n):
    """Most texts are short and a few are long, as in BANKING77."""
    draw, df = random.Random(0), tiny.questions(n)
    lengths = (min(round(draw.lognormvariate(2.3, 0.55)), 55) for _ in range(n))
    return df.assign(
        text=[" ".join(draw.choices(tiny.FILLER, k=k) + t.split()[-1:]) for k, t in zip(lengths, df.text, strict=True)]
    )


def classifier(n=203, bs=8, **options):
    torch.manual_seed(0)
    return text_classifier_learner(TextDataLoaders.from_df(ragged(n), bs=bs), tiny.encoder(), **options)


def masks_seen(learn, call):
    """With no hook or callback, either of which would keep validation in item order."""
    masks, kind = [], type(learn.model)
    forward = kind.forward

    @functools.wraps(forward)
    def noting(model, **inputs):
        masks.append(inputs["attention_mask"])
        return forward(model, **inputs)

    with mock.patch.object(kind, "forward", noting):
        call()
    return masks


def real_share(masks):
    return sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


@cuda
def test_a_fit_has_eight_shapes_with_three_quarters_real_tokens():
    learn = classifier(803, bs=16)
    masks = [batch["attention_mask"] for _ in range(8) for batch in learn.dls.train]
    scored = masks_seen(learn, learn.validate)
    assert len({mask.shape for mask in masks + scored}) <= 8 and real_share(masks + 8 * scored) >= 0.75
    new = masks_seen(learn, lambda: learn.predict_df(ragged(128).text.tolist()))
    assert {mask.shape for mask in new} <= {mask.shape for mask in masks}


@cuda
@pytest.mark.parametrize("options", [{}, {"text_col": ["text", "category"]}, {"prompt_col": "text"}, {"is_lm": True}])
def test_a_gpus_batches_are_the_cpus_with_more_padding_and_give_its_scores(options):
    is_lm = "prompt_col" in options or "is_lm" in options
    df, options = ragged(43), options if is_lm else {"label_col": "category"} | options
    dls = TextDataLoaders.from_df(df, bs=8, seq_len=30, **{"text_col": "text"} | options)
    make, folder = (language_model_learner, tiny.decoder()) if is_lm else (text_classifier_learner, tiny.encoder())
    host, gpu = (make(dls, folder, device=device) for device in ("cpu", "cuda"))
    gpu.model.load_state_dict(host.model.state_dict())
    for gpu.dls.gpu_share in (0, 0.25):
        for theirs, ours in zip(host.dls.train.exact(seed=1), gpu.dls.train.exact(seed=1), strict=True):
            assert list(theirs) == list(ours) and ours["input_ids"].shape[1] <= 30
            for key, t in theirs.items():
                if torch.is_tensor(t) and t.ndim == 2:
                    t = nn.functional.pad(t, (0, ours[key].shape[1] - t.shape[1]), value=-100 * (key == "labels"))
                torch.testing.assert_close(ours[key], t, check_device=False, rtol=0, atol=0)
    assert gpu.validate() == pytest.approx(host.validate(), rel=1e-4)


@cuda
def test_after_the_first_epoch_only_the_order_is_copied():
    learn = classifier()
    list(learn.dls.train)
    with counting() as counts:
        list(learn.dls.train)
    assert (counts["h2d"], counts["reads"]) == (8 * learn.dls.train.n_items, 0)


@cuda
@pytest.mark.parametrize("kind", ["classifier", "mean_pooled", "language_model", "lora"])
def test_a_steady_step_is_replayed_with_one_read_and_gives_the_eager_bits(kind):
    df, found = tiny.questions(20).assign(text=lambda df: "my card " + df.category), []
    for cuda_graphs in (False, None):
        torch.manual_seed(0)
        if kind in ("classifier", "mean_pooled"):
            dls, options = TextDataLoaders.from_df(df, bs=4, valid_pct=0), {"mean_pooled": kind == "mean_pooled"}
            learn = text_classifier_learner(dls, tiny.encoder(), cuda_graphs=cuda_graphs, **options)
        else:
            dls = TextDataLoaders.from_df(df, prompt_col="text", text_col="category", bs=4, valid_pct=0)
            learn = language_model_learner(dls, tiny.decoder(), lora=2 * (kind == "lora"), cuda_graphs=cuda_graphs)
        with ExitStack() as stack:
            steady = []
            start = at(before_train=lambda run, s=stack, c=steady: run.epoch and c.append(s.enter_context(counting())))
            end = at(batch_done=lambda run, s=stack: run.seen == 10 and s.close())
            learn.to_fp16().remove_cb(ProgressCallback).fit(2, cbs=[start, end])
        found.append(exact_state(learn))
    assert (steady[0]["replays"], steady[0]["reads"], steady[0]["blocking_h2d"]) == (2 * 5, 5, 0)
    assert_same_bits(*found)


@cuda
def test_an_interrupted_fit_resumes_to_the_same_bits():
    (whole := classifier(60).to_fp16()).fit(3)
    cut = at(after_step=throw(RuntimeError("power cut"), lambda run: run.step > 9))
    with pytest.raises(RuntimeError, match="power cut"):
        classifier(60).to_fp16().fit(3, cbs=[Checkpoint("run.pth", every=4), cut])
    (resumed := classifier(60).to_fp16()).fit(3, cbs=Checkpoint("run.pth", every=4))
    assert_same_bits(exact_state(resumed), exact_state(whole))


def test_validation_is_sorted_by_length_unless_the_users_code_sees_its_batches():
    learn, labels, scored = classifier(), [], []
    in_order, scores = [batch["attention_mask"] for batch in learn.dls.valid], learn.validate()
    assert real_share(masks_seen(learn, learn.validate)) > 1.2 * real_share(in_order)
    assert learn.validate(cbs=at(after_batch=lambda run: labels.append(run.yb[0]))) == pytest.approx(scores)
    learn.metrics = {"count": lambda pred, y: scored.append(y) or len(y)}
    learn.validate()
    for found in (torch.cat(labels), torch.cat(scored), learn.get_preds()[1]):
        assert found.equal(learn.dls.valid.dataset.labels)


def test_a_hook_or_a_loss_of_the_users_sees_validation_in_item_order(device):
    learn, rows, labels = classifier(48, device=device), [], []
    preds, targets = learn.get_preds()
    with learn.model.classifier.register_forward_hook(lambda head, args, out: rows.append(out.cpu())):
        learn.validate()
    torch.testing.assert_close(torch.cat(rows).softmax(1), preds)
    learn.loss_func = lambda pred, y: labels.append(y.cpu()) or nn.functional.cross_entropy(pred.logits, y)
    learn.validate()
    assert torch.cat(labels).equal(targets)


@pytest.mark.cuda
def test_a_few_new_texts_get_no_more_padding_than_predict_gives_them():
    learn = classifier(48)
    (batch,) = learn.loader(learn.dls.test_dl(["my card"]))
    assert batch["attention_mask"].all()


@pytest.mark.cuda
def test_generate_takes_the_memory_that_cached_data_holds():
    learn = language_model_learner(TextDataLoaders.from_df(ragged(16), prompt_col="text"), tiny.decoder("decoder"))
    prompts = ["my card is lost"] * 64
    learn.generate(prompts, max_new_tokens=1)
    needed = peak_of(lambda: learn.generate(prompts, max_new_tokens=1))
    rows = needed // 2 // 256
    other = Learner(DataLoaders.from_arrays(torch.randn(rows, 64), torch.randn(rows, 1), bs=rows), nn.Linear(64, 1))
    other.fit(1)
    with limited_to(0.8 * needed):
        assert len(learn.generate(prompts, max_new_tokens=1)) == 64


def test_a_decoder_makes_no_cache_unless_the_batch_asks_for_one():
    def makes_cache(learn):
        outputs = []
        learn.validate(cbs=at(after_pred=lambda run: outputs.extend(run.pred.values())))
        return not all(map(torch.is_tensor, outputs))

    folder, dls = tiny.decoder(), TextDataLoaders.from_df(ragged(20))
    assert not any(makes_cache(text_classifier_learner(dls, folder, lora=lora)) for lora in (None, 2))
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.full((2, 3), 5)
    batch = {"input_ids": ids, "labels": ids}
    assert not makes_cache(Learner(DataLoaders([batch], [batch]), model))
    assert not makes_cache(Learner(DataLoaders([(ids, ids)], [(ids, ids)]), model, lambda pred, y: pred.logits.sum()))
    assert makes_cache(Learner(DataLoaders([batch], [batch | {"use_cache": True}]), model))


@pytest.fixture
def cudnn_on():
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield torch.backends.cuda.cudnn_sdp_enabled
    torch.backends.cuda.enable_cudnn_sdp(before)


def plain_learner():
    config = transformers.BertConfig(**tiny.SIZES, intermediate_size=8, num_labels=3)
    data = [{"input_ids": torch.full((2, n), 5), "labels": torch.tensor([0, 2])} for n in (3, 4)]
    return Learner(DataLoaders(data, data), transformers.BertForSequenceClassification(config))


@cuda
def test_no_call_leaves_attention_to_cudnn_and_each_puts_the_setting_back(cudnn_on, monkeypatch):
    attend, seen = nn.functional.scaled_dot_product_attention, []

    def noting(query, *args, **kwargs):
        seen.append(cudnn_on() and query.is_cuda and query.dtype != torch.float32)  # cuDNN takes only halves.
        return attend(query, *args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", noting)
    dls = TextDataLoaders.from_df(pd.DataFrame({"text": ["my card is lost"] * 5}), is_lm=True)
    plain, writer = plain_learner().to_fp16(), language_model_learner(dls, tiny.decoder()).to_fp16()
    calls = [lambda: plain.fit(1), plain.get_preds, lambda: writer.fit(1), lambda: writer.predict("my card")]
    for call in (*calls, lambda: writer.generate("my card", 2)):
        seen.clear()
        call()
        assert seen and not any(seen) and cudnn_on()
    with pytest.raises(KeyError):
        plain.fit(1, cbs=at(after_pred=throw(KeyError())))
    assert cudnn_on()


@cuda
def test_cudnn_is_back_only_when_the_last_thread_is_done(cudnn_on):
    first, second, entered, may_leave, seen = plain_learner(), plain_learner(), threading.Event(), threading.Event(), []

    def wait(run):
        entered.set()
        may_leave.wait(60)
        seen.append(cudnn_on())

    other = threading.Thread(target=second.validate, kwargs={"cbs": at(before_validate=wait)})
    first.validate(cbs=at(before_validate=lambda run: (other.start(), entered.wait(60))))
    may_leave.set()
    other.join()
    assert seen == [False] and cudnn_on()


@cuda
def test_a_model_of_images_keeps_cudnn(cudnn_on):
    data, seen = [(torch.randn(2, 3, 4, 4), torch.tensor([0, 1]))], []
    learn = Learner(DataLoaders(data, data), nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten()))
    learn.validate(cbs=at(after_pred=lambda run: seen.append(cudnn_on())))
    assert seen == [True]


def test_predict_df_goes_by_length_and_answers_in_item_order(device, monkeypatch):
    learn, texts, masks, seen = classifier(device=device), ragged(64).text.tolist(), [], []
    collate = type(learn.tokenize).collate

    def noted(*args, **kwargs):
        masks.append((batch := collate(*args, **kwargs))["attention_mask"])
        return batch

    monkeypatch.setattr(type(learn.tokenize), "collate", noted)
    dl = learn.dls.test_dl(texts)
    expected = learn.get_preds(dl)[0]
    in_order, masks[:] = masks[-len(dl) :], []
    frame = learn.predict_df(texts)
    assert frame.item.tolist() == texts and real_share(masks[-len(dl) :]) > 1.4 * real_share(in_order)
    torch.testing.assert_close(torch.tensor(frame.iloc[:, 2:].to_numpy()), expected)
    learn.add_cb(at(after_pred=lambda run: seen.append(run.pred.logits.softmax(1).cpu()))).predict_df(texts)
    torch.testing.assert_close(torch.cat(seen), expected)  # A callback sees the items in their order.
