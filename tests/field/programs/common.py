"""The command line and the synthetic data that the programs share."""

import argparse
import os
import random
from pathlib import Path

FAULT = os.environ.get("FAULT") == "1"
COLOURS = ["red", "green", "blue", "yellow", "black", "white", "pink", "grey"]
ANIMALS = ["cat", "dog", "fox", "owl", "cow", "hen", "bee", "ant"]
FOODS = ["fish", "bones", "eggs", "mice", "grass", "corn", "pollen", "sugar"]
OTHER_WORDS = ["the", "a", "what", "does", "eat", "eats", "likes", "one", "and", "?", "."]


def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output-dir", type=Path, default=Path("output"))
    parser.add_argument("--resume", help="a checkpoint to continue from")
    return parser.parse_args()


def build_tokenizer(**options):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<unk>", "<eos>", *COLOURS, *ANIMALS, *FOODS, *OTHER_WORDS]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>", **options
    )


def save_base_model(folder):
    """Write a tiny Llama and its tokenizer, to stand in for a model from a hub."""
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = build_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
        initializer_range=0.08,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def questions(count, seed):
    """Questions about what an animal eats, each with the right answer and a wrong one."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        colour = rng.choice(COLOURS)
        animal, other = rng.sample(range(len(ANIMALS)), 2)
        rows.append(
            {
                "question": f"what does the {colour} {ANIMALS[animal]} eat ?",
                "right": f" the {colour} one eats {FOODS[animal]} .",
                "wrong": f" the {colour} one eats {FOODS[other]} .",
            }
        )
    return rows


def noisy_patterns(count, shape, seed, noise=2.0, classes=10):
    """Images and labels: each class is one fixed pattern under noise."""
    import torch

    patterns = torch.randn(classes, *shape, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    return patterns[labels] + noise * torch.randn(count, *shape, generator=generator), labels
