"""Tokens, labels and positions that the model has no row for: on a GPU they must never reach a kernel."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from learnkit import DataLoaders, Learner, load_learner
from learnkit.text import Perplexity, TextDataLoaders, backbone, language_model_learner, text_classifier_learner
from tests.text import tiny

DF = tiny.questions(24)
N_WORDS = len(tiny.WORDS)


def language_model(model, **options):
    return language_model_learner(TextDataLoaders.from_df(DF, prompt_col="text", bs=8), model, **options)


def with_new_pad_token():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    return tokenizer


def test_a_pad_token_needs_no_embedding(device):
    folder, prompts = tiny.decoder(family="gpt2"), ["my card", "please help with my hotel"]
    usual, padded = (language_model(folder, tokenizer=t, device=device) for t in (None, with_new_pad_token()))
    for learn in (usual, padded):
        torch.manual_seed(0)
        learn.fit(1)
    assert padded.validate() == pytest.approx(usual.validate())
    assert (
        padded.generate(prompts, 3) == usual.generate(prompts, 3) == load_learner(padded.export()).generate(prompts, 3)
    )
    for mistake in (lambda: padded.predict("my [PAD]"), lambda: padded.generate(prompts, pad_token_id=N_WORDS)):
        with pytest.raises(ValueError, match=f"token id {N_WORDS}.*resize_token_embeddings"):
            mistake()
    assert padded.predict("my card")[0] == usual.predict("my card")[0]


def test_a_decoder_that_classifies_finds_the_last_token_beside_a_new_pad_token(device):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny.decoder(family="gpt2"), num_labels=3)
    model.config.pad_token_id = N_WORDS
    learn = text_classifier_learner(TextDataLoaders.from_df(DF), model, tokenizer=with_new_pad_token(), device=device)
    texts = ["my card", "please help with my hotel"]
    torch.testing.assert_close(learn.get_preds(learn.dls.test_dl(texts))[0][0], learn.predict(texts[0])[2])


def test_generate_ends_at_the_last_position_or_says_so(device):
    learn = language_model(tiny.decoder(family="gpt2", n_positions=16), device=device)
    fits = {"max_new_tokens": 15, "min_new_tokens": 15}
    expected = learn.model.eval().generate(torch.tensor([[6, 19]], device=device), **fits)[0, 2:]
    assert learn.generate("my card", **fits) == learn.tokenizer.decode(expected, skip_special_tokens=True)
    with pytest.raises(ValueError, match=r"only 16 positions.*max_new_tokens=15"):
        learn.generate("my card", 40, min_new_tokens=40)
    assert learn.generate("my card", 40, sequence_bias=[[[3], 100.0]]) == ""
    assert len(learn.show_results(4).columns["generated"]) == 4
    learn.dls = TextDataLoaders.from_df(DF, is_lm=True, seq_len=17)
    with pytest.raises(ValueError, match="17 tokens, but the model only 16 positions"):
        learn.fit(1)


def test_rotary_positions_have_no_end():
    learn = language_model(tiny.decoder(max_position_embeddings=8))
    assert len(learn.generate("my card", 12, sequence_bias=[[[6], 100.0]]).split()) == 12


def test_texts_are_cut_to_the_positions_that_roberta_really_has(device):
    learn = text_classifier_learner(TextDataLoaders.from_df(DF), tiny.encoder(family="roberta"), device=device)
    assert torch.equal(learn.predict("card " * 99)[2], learn.predict("card " * 63)[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": torch.tensor([[4, N_WORDS + 5]])}, f"token id {N_WORDS + 5}"),
        ({"input_ids": torch.tensor([[4, -100]])}, "token id -100"),
        ({"input_ids": torch.ones(1, 65, dtype=torch.int64)}, "65 tokens"),
        ({"token_type_ids": torch.tensor([[0, 2]])}, "token type 2"),
        ({"labels": torch.tensor([3])}, "label 3"),
    ],
)
def test_any_learner_checks_batches_for_a_hugging_face_model(change, message, device):
    config = transformers.BertConfig(**tiny.SIZES, intermediate_size=8, max_position_embeddings=64, num_labels=3)
    good = {"input_ids": torch.tensor([[4, 5]]), "labels": torch.tensor([2])}
    learn = Learner(
        DataLoaders([good, good | change]), transformers.BertForSequenceClassification(config), device=device
    )
    with pytest.raises(ValueError, match=message):
        learn.fit(1)
    assert learn.validate([good])["valid_loss"] > 0


@pytest.mark.parametrize(("device", "expected"), [(None, "cuda:1"), ("cuda", "cuda:1"), ("cuda:0", "cuda:0")])
def test_4_bit_weights_are_loaded_on_the_ranks_own_gpu(device, expected, monkeypatch):
    def from_pretrained(source, device_map, **options):
        raise InterruptedError(device_map)

    folder = tiny.decoder()
    monkeypatch.setattr(backbone, "require", lambda *names: None)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    monkeypatch.setattr(transformers, "BitsAndBytesConfig", dict)
    for name, value in {"is_available": True, "device_count": 2, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(InterruptedError) as stopped:
        language_model(folder, lora=8, load_in_4bit=True, device=device)
    assert stopped.value.args[0] == {"": torch.device(expected)}


def test_perplexity_names_a_label_that_has_no_score(device):
    scores, labels = torch.randn(2, 3, 5, device=device), torch.tensor([[0, 1, 2], [0, -100, 4]], device=device)
    expected = F.cross_entropy(scores[:, :-1].transpose(1, 2), labels[:, 1:]).exp()
    assert Perplexity()(scores, labels) == pytest.approx(expected.item())
    with pytest.raises(ValueError, match="the target 5"):
        Perplexity()(scores, labels.where(labels != 4, 5))
