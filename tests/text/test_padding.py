"""A classifier gives a text the same scores alone and in a batch, in learnkit and in every saved form."""

import peft
import pytest
import torch
import transformers

from learnkit import load_learner
from learnkit.text import TextDataLoaders, text_classifier_learner
from tests.text import families, tiny

DLS = TextDataLoaders.from_df(tiny.questions(24), bs=8)
TEXTS = ["my card", "please help with my lost hotel visa today"]
AUTO = transformers.AutoModelForSequenceClassification
END, ORDINARY = tiny.WORDS.index("</s>"), tiny.WORDS.index("debt")


def learner(family, config_pad=0, tokenizer_pad="<pad>", **options):
    config = families.config_of(family)
    config.get_text_config().pad_token_id = config_pad
    transformers.AutoModel.from_config(config).save_pretrained("base")
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer_pad, "left"
    return text_classifier_learner(DLS, "base", tokenizer=tokenizer, **options)


def together(learn):
    return learn.get_preds(learn.dls.test_dl(TEXTS))[0]


def in_transformers(model, folder):
    batch = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    return model.eval()(**batch).logits.softmax(1)


@pytest.mark.parametrize(
    ("family", "config_pad", "tokenizer_pad"),
    [
        ("llama", END, "<pad>"),
        ("llama", ORDINARY, "<pad>"),
        ("gpt2", None, None),
        ("gemma3", None, "<pad>"),
        ("gemma3", END, "<pad>"),
        ("roberta", ORDINARY, "<pad>"),
    ],
)
def test_a_config_and_a_tokenizer_that_disagree_on_the_pad_token(family, config_pad, tokenizer_pad, device):
    learn = learner(family, config_pad, tokenizer_pad, device=device)
    alone = torch.stack([learn.predict(text)[2] for text in TEXTS])
    torch.testing.assert_close(together(learn), alone)
    torch.testing.assert_close(together(load_learner(learn.export())), alone)
    folder = learn.save_pretrained("tuned")
    torch.testing.assert_close(in_transformers(AUTO.from_pretrained(folder), folder), alone)


def test_adapters_are_saved_with_the_pad_token_of_their_base():
    learn = learner("llama", END, lora=2)
    folder = learn.save_pretrained("tuned")
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    torch.testing.assert_close(in_transformers(model, folder), together(learn))


def test_a_model_that_sees_its_padding_is_refused_unless_that_is_accepted_or_it_is_trained():
    with pytest.raises(ValueError, match=r"Padding changes this FNet.*independent_rows=False"):
        learner("fnet")
    learn = learner("fnet", independent_rows=False)
    learn.fit(1)
    with pytest.warns(UserWarning, match="Padding changes"):
        again = text_classifier_learner(DLS, learn.save_pretrained("tuned"))
    assert together(again).equal(together(learn))
