"""Synthetic prompts and answers. A token follows from the one before it, or repeats the one before that."""

import random

import torch

PAD, BOS, EOS = 0, 1, 2
VOCABULARY = 48
MAX_LENGTH = 32
IGNORE = -100


def make_examples(count, seed):
    words = list(range(3, VOCABULARY))
    successor = dict(zip(words, random.Random(0).sample(words, len(words)), strict=True))
    chance = random.Random(seed)
    examples = []
    for _ in range(count):
        text = chance.sample(words, 2)
        for _ in range(chance.randint(10, 28)):
            text.append(chance.choices([successor[text[-1]], text[-2], chance.choice(words)], [6, 3, 1])[0])
        examples.append(tokenize(text[:4], text[4:]))
    return examples


def tokenize(prompt, answer):
    input_ids = [BOS, *prompt, *answer, EOS]
    labels = [IGNORE] * (1 + len(prompt)) + [*answer, EOS]
    return {"input_ids": input_ids[:MAX_LENGTH], "labels": labels[:MAX_LENGTH]}


def pad(rows, value):
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])


def collate(examples):
    input_ids = pad([example["input_ids"] for example in examples], PAD)
    labels = pad([example["labels"] for example in examples], IGNORE)
    attention_mask = (input_ids != PAD).long()
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
