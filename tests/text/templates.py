"""Chat templates in the styles of well-known models, and small trained tokenizers of both usual kinds."""

from functools import cache
from typing import NamedTuple

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers


class Style(NamedTuple):
    """What the model has to write around an answer: before and after the last one, and after an earlier one."""

    template: str
    tokens: tuple[str, ...]
    end: str
    opening: str = ""
    earlier_end: str | None = None
    trims: bool = False
    has_system: bool = True


def turns(turn, prompt, start="", finish=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}" + prompt + "{% else %}" + finish + "{% endif %}"


def by_role(system, user, assistant):
    return (
        "{% if m.role == 'system' %}{{ " + system + " }}{% elif m.role == 'user' %}{{ " + user + " }}"
        "{% else %}{{ " + assistant + " }}{% endif %}"
    )


BOS = "{{ bos_token }}"
IM = ("<|im_start|>", "<|im_end|>")
CHATML = "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
IM_PROMPT = "{{ '<|im_start|>assistant\\n' }}"
NO_THOUGHT = "<think>\n\n</think>\n\n"
STYLES = {
    "chatml": Style(turns(CHATML, IM_PROMPT), IM, "<|im_end|>"),
    "smollm": Style(
        turns(
            CHATML,
            IM_PROMPT,
            "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe kind.<|im_end|>\\n' }}{% endif %}",
        ),
        IM,
        "<|im_end|>",
    ),
    "marked": Style(
        turns(
            "{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
            "{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}{% endif %}"
            "{{ '\\n' }}",
            IM_PROMPT,
        ),
        IM,
        "<|im_end|>",
    ),
    "qwen3": Style(
        turns(
            "{% if m.role == 'assistant' and loop.last %}{{ '<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' "
            "+ m.content + '<|im_end|>\\n' }}{% else %}" + CHATML + "{% endif %}",
            IM_PROMPT,
        ),
        (*IM, "<think>", "</think>"),
        "<|im_end|>",
        opening=NO_THOUGHT,
    ),
    "deepseek-r1": Style(
        turns(
            by_role("m.content", "'<User>' + m.content", "'<Bot>' + m.content.split('</think>')[-1] + eos_token"),
            "{{ '<Bot><think>\\n' }}",
            BOS,
        ),
        ("<User>", "<Bot>", "<think>", "</think>"),
        "</s>",
    ),
    "llama3": Style(
        turns(
            "{{ '<|head|>' + m.role + '<|body|>\\n\\n' + m.content | trim + '<|eot|>' }}",
            "{{ '<|head|>assistant<|body|>\\n\\n' }}",
            BOS,
        ),
        ("<|head|>", "<|body|>", "<|eot|>"),
        "<|eot|>",
        trims=True,
    ),
    "llama2": Style(
        turns(
            by_role(
                "bos_token + '[INST] <<SYS>>\\n' + m.content + '\\n<</SYS>>\\n\\n'",
                "('' if loop.index0 == 1 and messages[0].role == 'system' else bos_token + '[INST] ') "
                "+ m.content | trim + ' [/INST]'",
                "' ' + m.content | trim + ' ' + eos_token",
            ),
            "",
        ),
        (),
        " </s>",
        opening=" ",
        earlier_end=" </s>",
        trims=True,
    ),
    "mistral": Style(  # The system prompt moves to the last question.
        turns(
            by_role(
                "''",
                "'[INST]' + (messages[0].content + '\\n\\n' if messages[0].role == 'system' and loop.revindex <= 2 "
                "else '') + m.content + '[/INST]'",
                "m.content + eos_token",
            ),
            "",
            BOS,
        ),
        ("[INST]", "[/INST]"),
        "</s>",
    ),
    "gemma": Style(
        turns(
            "{% if m.role == 'system' %}{{ raise_exception('No system role here') }}{% endif %}"
            "{{ '<turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' + m.content | trim + '</turn>\\n' }}",
            "{{ '<turn>model\\n' }}",
            BOS,
        ),
        ("<turn>", "</turn>"),
        "</turn>",
        trims=True,
        has_system=False,
    ),
    "phi3": Style(
        turns(
            "{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}",
            "{{ '<|assistant|>\\n' }}",
            finish="{{ eos_token }}",
        ),
        ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
        "<|end|>",
    ),
    "zephyr": Style(
        turns("{{ '<|' + m.role + '|>\\n' + m.content + eos_token + '\\n' }}", "{{ '<|assistant|>\\n' }}"), (), "</s>"
    ),
    "vicuna": Style(
        turns(
            by_role("m.content + ' '", "'USER: ' + m.content + ' '", "'ASSISTANT: ' + m.content + eos_token"),
            "ASSISTANT:",
            BOS,
        ),
        (),
        "</s>",
        opening=" ",
    ),
    "harmony": Style(
        turns(
            by_role(
                "'<|start|>system<|message|>' + m.content + '<|end|>'",
                "'<|start|>user<|message|>' + m.content + '<|end|>'",
                "'<|start|>assistant<|channel|>final<|message|>' + m.content "
                "+ ('<|return|>' if loop.last else '<|end|>')",
            ),
            "<|start|>assistant",
        ),
        ("<|start|>", "<|message|>", "<|channel|>", "<|end|>", "<|return|>"),
        "<|return|>",
        opening="<|channel|>final<|message|>",
        earlier_end="<|end|>",
    ),
}
NO_END = Style(turns("{{ '<' + m.role + '>' + m.content }}", "<assistant>"), ("<user>", "<assistant>"), "</s>")
KINDS = ("byte-level", "sentencepiece")
CORPUS = [
    "What colour is the grass? The grass is green, and the sky is blue.",
    "You are brief. Be kind. Please help with my card. system user assistant model final",
    "def one():\n    return 1\n\n",
]


@cache
def _backend(kind):
    special = ["<pad>", "<unk>", "<s>", "</s>"]
    if kind == "byte-level":
        backend, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
    else:
        backend, alphabet = Tokenizer(models.BPE(unk_token="<unk>")), [*map(chr, range(33, 127)), "\n", "é"]
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 2)])
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([word for text in CORPUS for word in text.replace("\n", " ").split(".")], trainer)
    return backend.to_str()


def tokenizer(kind, style=None, appends_eos=False):
    backend = Tokenizer.from_str(_backend(kind))
    if appends_eos:
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 2), ("</s>", 3)])
    tokens = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)
    if style:
        made.add_tokens([token for token in style.tokens if "think" not in token], special_tokens=True)
        made.add_tokens([token for token in style.tokens if "think" in token])
        made.chat_template = style.template
    return made
