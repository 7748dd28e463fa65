"""LoRA on a language model that is loaded in bf16: memory beside a plain torch loop, perplexity beside fp32's.

    python benchmarks/lora.py wikitext.txt [--parts memory logits quality] [--bs 1] [--seq-len 16]

Memory is the peak of tensors from before the model is loaded to the end of three steps, audit included. The part
`logits` needs no download: it gives the peak beside the weights for a small Llama with a vocabulary of 128,000.
"""

import argparse
import copy
import gc
import tempfile
from itertools import islice
from pathlib import Path

import peft
import torch
import transformers
from memory import tensor_memory
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from learnkit.callbacks import Checkpoint, ProgressCallback
from learnkit.text import TextDataLoaders, language_model_learner

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def learner(args, text, precision, seq_len, bs, valid_pct):
    torch.manual_seed(0)
    dls = TextDataLoaders.from_lists(text, seq_len=seq_len, bs=bs, valid_pct=valid_pct)
    return getattr(language_model_learner(dls, args.model, lora=8, device=DEVICE), f"to_{precision}")().remove_cb(
        ProgressCallback
    )


def plain_loop(args):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, use_kernels=False)
    size, model = base.num_parameters(), peft.get_peft_model(base, config).to(device := DEVICE).train()
    opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    for ids in torch.randint(1000, (3, args.bs, args.seq_len)):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(input_ids=ids.to(device), labels=ids.to(device), use_cache=False).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
    return size


def memory(args, lines):
    with tensor_memory(DEVICE) as plain:
        size = plain_loop(args)
    print(f"Plain torch in bf16: {plain.peak / size:.2f} bytes a parameter", flush=True)
    for precision in ("bf16", "fp16"):
        gc.collect()
        with tensor_memory(DEVICE) as found:
            (learn := learner(args, lines[:20], precision, args.seq_len, args.bs, 0)).fit(steps=3)
        peak, left = found.peak / size, found.left / size
        print(f"{precision}: {peak:.2f}, which is {found.peak / plain.peak:.2f} times that; {left:.2f} between steps")
        del learn


def logits(args, lines):
    """Two steps on batches of 4 by 512 tokens, and learnkit's audit and validation."""
    words, sizes = Tokenizer(models.BPE(unk_token="<unk>")), {"hidden_size": 64, "intermediate_size": 256}
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train_from_iterator(lines[:300], trainers.BpeTrainer(special_tokens=["<unk>", "</s>"], show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=128_000, num_hidden_layers=2, num_attention_heads=2, **sizes)
    base = transformers.LlamaForCausalLM(config).half()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8)).to(DEVICE)
    dls = TextDataLoaders.from_lists(lines[:300], seq_len=512, bs=4, valid_pct=0.08)
    learn = language_model_learner(dls, copy.deepcopy(model), tokenizer=tokenizer, device=DEVICE).to_fp16()
    opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, weight_decay=0, fused=True)
    scaler, losses = torch.amp.GradScaler(DEVICE.type), []
    torch.manual_seed(1)
    with tensor_memory(DEVICE) as plain:
        for batch in islice(learn.dls.train, 2):
            with torch.autocast(DEVICE.type, torch.float16):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
            losses.append(loss.item())
    torch.manual_seed(1)
    with tensor_memory(DEVICE) as found:
        learn.remove_cb(ProgressCallback).fit(steps=2, lr=1e-3, wd=0)
    print(f"Beside the weights: {found.peak / 1e6:,.0f} MB, {found.peak / plain.peak:.2f} of the plain loop's")
    for ours, theirs in zip(learn.recorder.losses, losses, strict=True):
        print(f"Loss {ours:.5f}; the plain loop's {theirs:.5f}")


def quality(args, lines):
    for precision in ("fp32", "fp16"):
        learn = learner(args, lines[:60], precision, 64, 4, 0.2)
        before = learn.validate()["perplexity"]
        with tempfile.TemporaryDirectory() as folder:
            learn.fine_tune(1, cbs=Checkpoint(file := Path(folder, "run.pth")))
            base = 2 * sum(p.numel() for p in learn.model.parameters() if not p.requires_grad)
            share = file.stat().st_size / base
        after, steps = learn.recorder.history[-1]["perplexity"], len(learn.recorder.losses)
        print(f"{precision}: perplexity {before:.3f}, and {after:.3f} after {steps} steps; file / base {share:.1%}")


def main():
    parts = {part.__name__: part for part in (memory, logits, quality)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bs", type=int, default=1)
    parser.add_argument("--seq-len", type=int, default=16)
    args = parser.parse_args()
    lines = [line for line in args.file.read_text("utf-8").splitlines() if line.strip()]
    for name in args.parts:
        parts[name](args, lines)


if __name__ == "__main__":
    main()
