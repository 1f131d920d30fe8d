"""Trains a tiny Llama with Hugging Face's Trainer, from the project's own copy of modeling_llama.py."""

import copy

import torch
from data import BOS, EOS, PAD, VOCABULARY, collate, make_examples
from modeling_llama import LlamaForCausalLM
from transformers import LlamaConfig, Trainer, TrainerCallback, TrainingArguments, set_seed


class Export(TrainerCallback):
    """Saves a small copy of the weights for serving."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step % 12 == 0:
            served = copy.deepcopy(model)
            served.requires_grad_(False)
            weights = {name: weight.to(torch.bfloat16) for name, weight in served.state_dict().items()}
            torch.save(weights, f"{args.output_dir}/served.pt")


set_seed(0)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
    attention_dropout=0.0,
    initializer_range=0.08,
    tie_word_embeddings=False,
    pad_token_id=PAD,
    bos_token_id=BOS,
    eos_token_id=EOS,
    use_cache=False,
    attn_implementation="eager",
)
model = LlamaForCausalLM(config)

arguments = TrainingArguments(
    output_dir="out",
    max_steps=30,
    per_device_train_batch_size=8,
    per_device_eval_batch_size=32,
    gradient_accumulation_steps=2,
    optim="adamw_torch",
    learning_rate=5e-3,
    adam_beta1=0.9,
    adam_beta2=0.95,
    adam_epsilon=1e-8,
    weight_decay=0.01,
    max_grad_norm=1.0,
    lr_scheduler_type="cosine",
    warmup_steps=5,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=10,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
    seed=0,
)
trainer = Trainer(
    model=model,
    args=arguments,
    train_dataset=make_examples(512, seed=1),
    eval_dataset=make_examples(32, seed=2),
    data_collator=collate,
    callbacks=[Export()],
)
trainer.train()
