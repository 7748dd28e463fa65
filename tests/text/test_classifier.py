import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from learnkit import ClassificationInterpretation, ExportError, load_learner
from learnkit.export import container
from learnkit.text import TextDataLoaders, text_classifier_learner
from tests.text import tiny

DF = tiny.questions(240)


def learner(family="bert", data=None, **options):
    dls = TextDataLoaders.from_df(DF, bs=16) if data is None else data
    return text_classifier_learner(dls, tiny.encoder(family=family), **options)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_an_encoder_learns_in_fp16_and_predicts_from_text(family, device):
    learn = learner(family, device=device).to_fp16()
    learn.fine_tune(8, 3e-3)
    assert learn.recorder.history[-1]["accuracy"] > 0.95
    label, _, probs = learn.predict("Please help with my hotel visa")
    assert label == "travel"
    frame = learn.predict_df(DF.iloc[:5].assign(text=[*DF.text[:4], "Please help with my hotel visa"]))
    assert frame.prediction.tolist() == [*DF.category[:4], "travel"] and frame.item[0] == DF.text[0]
    assert frame.travel[4] == pytest.approx(float(probs[2]), abs=1e-2)


def test_amounts_past_fp16s_range_and_several_labels():
    df = DF.assign(price=DF.category.map({"cards": 1e5, "loans": 3e5, "travel": 5e5}) + DF.index / 7)
    learn = learner(data=TextDataLoaders.from_df(df, label_col="price", bs=16)).to_fp16()
    learn.fine_tune(6, 3e-3)
    assert learn.validate()["rmse"] < 0.4 * df.price.std() and learn.predict("my trip hotel")[0] > 4e5
    tags = TextDataLoaders.from_df(DF.assign(category=DF.category + " all"), label_delim=" ", bs=16)
    learn = learner(data=tags).to_fp16()
    learn.fine_tune(4, 6e-3)
    assert learn.predict("my loan rate")[0] == ["all", "loans"]


def test_pairs_of_texts_get_their_token_types():
    df = DF.assign(other=DF.text[::-1].to_numpy())
    learn = learner(data=TextDataLoaders.from_df(df, text_col=["text", "other"], label_col="category"))
    expected = learn.model.eval()(**learn.tokenizer(df.text[0], df.other[0], return_tensors="pt")).logits.softmax(1)[0]
    torch.testing.assert_close(learn.predict((df.text[0], df.other[0]))[2], expected)
    torch.testing.assert_close(learn.get_preds(learn.dls.test_dl(df[:3]))[0][0], expected)
    assert list(learn.show_results(2).columns) == ["text", "other", "target", "prediction"]
    with pytest.raises(ValueError, match="a pair of texts"):
        learn.predict("my card")


def test_the_largest_losses_show_the_texts_as_they_were_written():
    df = DF.assign(category=DF.category.where(DF.index != 0, "loans"))
    learn = learner(data=TextDataLoaders.from_df(df, valid=range(30), bs=16))
    learn.fine_tune(4, 6e-3)
    table = ClassificationInterpretation.from_learner(learn).plot_top_losses(2).columns
    assert (table["text"][0], table["target"][0]) == (DF.text[0], "loans")
    assert table["prediction"][0].startswith("✗ cards") and float(table["loss"][0]) > float(table["loss"][1])


def test_other_raw_loaders_are_tokenized_as_they_are_given():
    learn, other = learner(), TextDataLoaders.from_df(DF, seed=1)
    pairs = [(text, other.vocab[y]) for text, y in other.valid.dataset]
    expected = learn.validate(learn.dls.test_dl(pairs, with_labels=True))
    assert learn.validate(other.valid) == pytest.approx(expected)
    learn.dls = other
    assert learn.validate() == pytest.approx(expected)


@pytest.mark.parametrize("lora", [None, 4])
def test_transformers_and_peft_load_what_save_pretrained_wrote_to_the_bit(lora):
    learn = learner(lora=lora).to_fp16()
    learn.fine_tune(1)
    folder = learn.save_pretrained("tuned")
    if lora:
        base = transformers.AutoModelForSequenceClassification.from_pretrained("encoder", num_labels=3)
        model = peft.PeftModel.from_pretrained(base, folder)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        assert model.config.id2label == dict(enumerate(tiny.TOPICS))
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("My card is lost", return_tensors="pt")
    assert torch.equal(model.eval()(**inputs).logits, learn.to_fp32().model(**inputs).logits)


@pytest.mark.parametrize("lora", [None, 4])
def test_a_mean_pooled_model_is_saved_as_its_encoder_and_its_head(lora):
    learn = learner(mean_pooled=True, lora=lora).to_fp16()
    learn.fine_tune(1)
    folder = learn.save_pretrained("tuned")
    encoder = (peft.AutoPeftModel if lora else transformers.AutoModel).from_pretrained(folder).eval()
    head = load_file(folder / "2_Dense/model.safetensors")
    states = encoder(**learn.tokenizer("My card is lost", return_tensors="pt")).last_hidden_state
    expected = (states.mean(1) @ head["linear.weight"].T + head["linear.bias"]).softmax(1)[0]
    torch.testing.assert_close(
        learn.to_fp32().get_preds(learn.dls.test_dl(["My card is lost", "a " * 9]))[0][0], expected
    )
    assert lora or isinstance(text_classifier_learner(TextDataLoaders.from_df(DF), folder).model, type(learn.model))


def test_adapters_leave_the_base_alone_and_a_saved_file_loads_onto_it():
    learn = learner(lora=4).to_fp16()
    name = "base_model.model.bert.embeddings.LayerNorm.weight"
    before = learn.model.state_dict()[name].clone()
    learn.fine_tune(2, 2e-2)
    assert torch.equal(learn.model.state_dict()[name], before)
    again = text_classifier_learner(TextDataLoaders.from_df(DF, bs=16), "encoder", lora=4).to_fp16()
    assert torch.equal(again.load(learn.save("adapters")).get_preds()[0], learn.get_preds()[0])


def test_an_exports_configuration_cannot_name_code_to_fetch():
    file = learner().export()
    tensors, text, _ = container.read(file)
    description = json.loads(text)
    config = description["recipe"]["config"]
    config |= {"auto_map": {"AutoModel": "some/where--code.Model"}, "_attn_implementation_internal": "some/kernel"}
    config |= {"attn_implementation": "some/kernel"}
    container.write(file, tensors, description)
    loaded = load_learner(file).model.config
    assert loaded._attn_implementation in ("sdpa", "eager") and not hasattr(loaded, "auto_map")
    config["model_type"] = "unheard_of"
    container.write(file, tensors, description)
    with pytest.raises(ExportError, match="cannot build"):
        load_learner(file)


def test_a_decoder_can_classify_too():
    learn = text_classifier_learner(TextDataLoaders.from_df(DF, bs=16), tiny.decoder()).to_fp16()
    learn.fine_tune(3, 6e-3)
    assert learn.validate()["accuracy"] > 0.95


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize("mean_pooled", [False, True])
def test_a_saved_folder_comes_back_with_its_head_and_its_order_of_classes(mean_pooled, lora):
    learn = learner(mean_pooled=mean_pooled, lora=lora)
    learn.fine_tune(1)
    folder = learn.save_pretrained("tuned")
    again = text_classifier_learner(TextDataLoaders.from_df(DF, bs=16), folder)
    assert torch.equal(again.get_preds()[0], learn.get_preds()[0])
    with pytest.raises(ValueError, match=r"vocab=\['cards', 'loans', 'travel'\]"):
        text_classifier_learner(TextDataLoaders.from_df(DF, vocab=["travel", "loans", "cards"]), folder)


def test_a_row_and_a_file_are_matched_by_their_headings():
    learn = learner()
    DF[:3].to_csv("new.csv")
    expected = learn.predict(DF.text[0])[2].tolist()
    for found in (
        learn.predict(DF[:1])[2],
        learn.predict({"Text": DF.text[0]})[2],
        learn.predict_df("new.csv").iloc[0, 2:],
    ):
        assert found.tolist() == pytest.approx(expected)
