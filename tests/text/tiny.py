"""Small random models and a tokenizer of whole words, saved as a hub has them."""

import random

import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

TOPICS = {"cards": ["card", "pin", "chip"], "loans": ["loan", "rate", "debt"], "travel": ["trip", "hotel", "visa"]}
FILLER = ["my", "the", "is", "new", "lost", "help", "with", "a", "please", "today"]
WORDS = ["<pad>", "<unk>", "<s>", "</s>", "<user>", "<bot>", *FILLER, *TOPICS, *(w for t in TOPICS.values() for w in t)]
CHAT = (
    "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<bot> {% endif %}"
)
SIZES = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def questions(n=120):
    draw, rows = random.Random(0), []
    for i in range(n):
        topic = list(TOPICS)[i % 3]
        words = [*draw.choices(FILLER, k=draw.choice([1, 2, 3, 12])), *draw.choices(TOPICS[topic], k=2)]
        rows.append((" ".join(words).capitalize(), topic))
    return pd.DataFrame(rows, columns=["text", "category"])


def tokenizer(is_encoder=False, chat=False):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    if is_encoder:
        special = [("<s>", 2), ("</s>", 3)]
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", special)
    inputs = ["input_ids", *["token_type_ids"] * is_encoder, "attention_mask"]
    tokens = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **tokens)
    made.chat_template = CHAT if chat else None
    return made


def encoder(folder="encoder", family="bert"):
    config = transformers.AutoConfig.for_model(
        family, **SIZES, intermediate_size=64, max_position_embeddings=64, initializer_range=0.03, pad_token_id=0
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer(is_encoder=family == "bert").save_pretrained(folder)
    return folder


def decoder(folder="decoder", family="llama", chat=False, edit=lambda model: None, dtype=torch.float32, **sizes):
    if family == "gpt2":
        sizes = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | sizes
    else:
        sizes = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16} | sizes
    sizes = SIZES | {"initializer_range": 0.1} | sizes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes, **IDS))
    with torch.no_grad():
        edit(model)
    model.to(dtype).save_pretrained(folder)
    tokenizer(chat=chat).save_pretrained(folder)
    return folder
