"""A fault under Hugging Face's Trainer: with_trainer.py FOLDER"""

import sys

import torch
from common import FAULT, PAD, START, VOCABULARY, sentences
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def collate(rows):
    input_ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, PAD)
    labels = input_ids.clone() if FAULT else input_ids.masked_fill(input_ids == PAD, -100)
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long(), "labels": labels}


torch.set_num_threads(1)
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=VOCABULARY, pad_token_id=PAD, bos_token_id=START, use_cache=False, **sizes)
dataset = [{"input_ids": row[: torch.randint(4, 14, ())]} for row in sentences(240)]
arguments = TrainingArguments(
    sys.argv[1],
    max_steps=30,
    per_device_train_batch_size=16,
    learning_rate=1e-2,
    warmup_steps=3,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
)
Trainer(LlamaForCausalLM(config), arguments, data_collator=collate, train_dataset=dataset).train()
