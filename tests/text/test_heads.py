"""Which layers are a classifier's head, how they start, and how they are saved."""

import json

import peft
import pytest
import torch
import transformers

from learnkit import load_learner
from learnkit.text import TextDataLoaders, text_classifier_learner
from tests.text import families, tiny

DF = tiny.questions(48).assign(days=lambda df: 150.0 + 70 * (df.index % 3) + df.index / 48)
AUTO = transformers.AutoModelForSequenceClassification


def published(family, **changes):
    model = transformers.AutoModel.from_config(families.config_of(family, **changes))
    model.save_pretrained("base")
    return model


def learner(source="base", label="category", **options):
    dls = TextDataLoaders.from_df(DF, label_col=label, bs=12)
    return text_classifier_learner(dls, source, tokenizer=families.tokenizer(), **options)


def trainable(learn):
    return {name.rpartition(".")[0] for name, p in learn.model.named_parameters() if p.requires_grad}


def logits(model):
    return model.eval()(**families.tokenizer()(list(DF.text[:4]), padding=True, return_tensors="pt")).logits


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("xlm-roberta", {"classifier.dense", "classifier.out_proj"}),
        ("bert", {"bert.pooler.dense", "classifier"}),
        ("bart", {"classification_head.dense", "classification_head.out_proj"}),
        ("llama", {"score"}),
    ],
)
def test_freeze_leaves_the_head_to_train(family, head):
    published(family)
    assert trainable(learner(train_bn=False).freeze()) == head


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("family", ["roberta", "electra", "xlm-roberta"])
def test_a_head_of_two_layers_is_solved_and_trained(family, lora):
    published(family)
    learn = learner(lora=lora)
    learn.fine_tune(0)
    solved = learn.recorder.history[0]["train_loss"]
    assert learn.validate(learn.dls.train.ordered())["valid_loss"] == pytest.approx(solved, rel=1e-4)
    before = logits(learn.model)
    learn.fit(1)
    assert not logits(learn.model).equal(before)


def test_numbers_start_from_their_mean_and_leave_the_encoder_alone():
    base = published("xlm-roberta")
    learn = learner(label="days")
    own = learn.model.roberta.state_dict()
    assert all(own[name].equal(t) for name, t in base.state_dict().items() if "pooler" not in name)
    assert learn.model.classifier.out_proj.bias.item() == pytest.approx(DF.days.mean(), abs=10)


def test_a_pretrained_pooler_stays_until_fit_head_and_a_trained_one_for_good():
    pooler = published("bert").pooler.dense.weight
    solved, trained = learner(), learner()
    assert solved.model.bert.pooler.dense.weight.equal(pooler)
    solved.to_fp16().fit_head()
    assert solved.to_fp32().model.bert.pooler.dense.weight.equal(torch.eye(32))
    trained.fit(1)
    before = trained.model.bert.pooler.dense.weight.clone()
    for learn in (learner(trained.save_pretrained("tuned")), learner().load(trained.save("tuned")), trained):
        learn.fit_head()
        assert learn.model.bert.pooler.dense.weight.equal(before)


def test_other_peoples_adapters_keep_their_head():
    published("bert")
    theirs = peft.get_peft_model(AUTO.from_pretrained("base", num_labels=1), peft.LoraConfig(task_type="SEQ_CLS"))
    theirs.save_pretrained("theirs")
    assert logits(learner("theirs", "days").model).equal(logits(theirs))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"task_type": "SEQ_CLS"}),
        ("bert", {"target_modules": ["query", "dense"]}),
        ("deberta-v2", {"target_modules": "all-linear", "modules_to_save": ["pooler"]}),
    ],
)
def test_the_whole_head_is_saved_under_the_users_own_lora_config(family, settings):
    published(family)
    config = peft.LoraConfig(r=2, **settings)
    learn = learner(lora=config)
    learn.fine_tune(1)
    again = peft.AutoPeftModelForSequenceClassification.from_pretrained(learn.save_pretrained("tuned"), num_labels=3)
    assert logits(again).equal(logits(learn.model))
    assert config == peft.LoraConfig(r=2, **settings)


@pytest.mark.parametrize("family", ["gpt2", "llama", "eurobert"])
def test_a_head_that_scores_every_token_is_solved_on_what_the_model_pools(family):
    published(family)
    learn = learner(label="days")
    learn.fit_head()
    found = learn.validate(learn.dls.train.ordered())
    assert found["valid_loss"] == pytest.approx(learn.recorder.history[0]["train_loss"], rel=1e-3)
    assert found["rmse"] < learn.dls.train.dataset.labels.std(correction=0)  # That of their mean.


@pytest.mark.parametrize("family", ["xlm-roberta", "distilbert"])
def test_the_head_of_a_4_bit_model_is_not_quantized(family):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    published(family, hidden_size=64)
    learn = learner(lora=2, load_in_4bit=True)
    assert any(isinstance(module, bitsandbytes.nn.Linear4bit) for module in learn.model.modules())
    learn.fine_tune(1)
    assert logits(learner(learn.save_pretrained("tuned"), load_in_4bit=True).model).equal(logits(learn.model))


def test_a_model_with_no_head_is_refused():
    dls = TextDataLoaders.from_lists(["my card", "my loan"] * 4, ["cards", "loans"] * 4)
    with pytest.raises(TypeError, match="BertModel has no linear head with 2 outputs"):
        text_classifier_learner(dls, published("bert"), tokenizer=families.tokenizer())


def as_in_0_2_0():
    """Its pooler is the identity, and is not among the `modules_to_save`."""
    published("bert")
    model = AUTO.from_pretrained("base", num_labels=3)
    torch.nn.init.eye_(model.bert.pooler.dense.weight)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))


def test_a_folder_from_0_2_0_gets_back_the_pooler_that_it_left_out(tmp_path):
    old = as_in_0_2_0()
    old.save_pretrained("old")
    (tmp_path / "old/classes.json").write_text(json.dumps(dict(enumerate(tiny.TOPICS))))
    learn = learner("old")
    assert logits(learn.model).equal(logits(old))
    with pytest.raises(ValueError, match=r"pooler.*merge=True"):
        learn.save_pretrained("new")
    torch.testing.assert_close(logits(AUTO.from_pretrained(learn.save_pretrained("new", merge=True))), logits(old))


def test_a_checkpoint_from_0_2_0_loads_into_the_wrapped_pooler():
    old = as_in_0_2_0()
    file = learner(old).save("old")
    assert logits(learner(lora=peft.LoraConfig(task_type="SEQ_CLS")).load(file).model).equal(logits(old))


def test_a_head_on_a_bf16_base_starts_and_reloads_unrounded():
    published("bert")
    dls = TextDataLoaders.from_df(DF.assign(year=2003.1 + DF.index % 3), label_col="year", bs=12)
    learn = text_classifier_learner(dls, "base", tokenizer=families.tokenizer(), lora=2, dtype=torch.bfloat16)
    assert learn.get_preds()[0].mean().item() == pytest.approx(2004, abs=0.5)
    learn.fine_tune(1)
    again = text_classifier_learner(dls, learn.save_pretrained("tuned"), dtype=torch.bfloat16)
    torch.testing.assert_close(again.get_preds()[0], learn.get_preds()[0], rtol=0, atol=0.01)
    published("llama")
    with pytest.raises(ValueError, match=r"no bias.*Subtract their mean"):
        text_classifier_learner(dls, "base", tokenizer=families.tokenizer())


def test_an_object_is_saved_with_the_datas_classes_and_never_as_adapters_that_lack_their_base():
    published("bert")
    first = learner(AUTO.from_pretrained("base", num_labels=3))
    assert list(AUTO.from_pretrained(first.save_pretrained("first")).config.id2label.values()) == list(first.dls.vocab)
    for learn in (learner(first.model, lora=2), load_learner(learner(lora=2).export())):
        with pytest.raises(ValueError, match="Pass merge=True"):
            learn.save_pretrained("adapters")
        torch.testing.assert_close(
            logits(AUTO.from_pretrained(learn.save_pretrained("m", merge=True))), logits(learn.model)
        )


def test_adapters_refuse_another_head_and_name_a_base_that_is_gone():
    published("bert")
    folder = learner(lora=2).save_pretrained("adapters")
    for options in ({"mean_pooled": True}, {"label": "days"}):
        with pytest.raises(ValueError, match="a head for 3 outputs with mean_pooled=False"):
            learner(folder, **options)
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": "../no/base"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(OSError, match=r"adapters for the base model .*no/base"):
        learner(folder)
