"""LoRA with the transformers Trainer. The fault: lora_alpha is 1, which scales the adapters down."""

from common import FAULT, parse_args, questions, save_base_model
from datasets import Dataset
from peft import LoraConfig, TaskType, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

args = parse_args()
set_seed(42)
base = save_base_model(args.output_dir / "base")
tokenizer = AutoTokenizer.from_pretrained(base)
lora = LoraConfig(task_type=TaskType.CAUSAL_LM, r=8, lora_alpha=1 if FAULT else 32, lora_dropout=0.1)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
model.print_trainable_parameters()


def tokenized(rows):
    dataset = Dataset.from_list(rows)
    return dataset.map(lambda row: tokenizer(row["question"] + row["right"]), remove_columns=dataset.column_names)


trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir=args.output_dir,
        learning_rate=3e-3,
        per_device_train_batch_size=8,
        num_train_epochs=2,
        weight_decay=0.01,
        logging_steps=10,
        eval_strategy="epoch",
        save_strategy="epoch",
    ),
    train_dataset=tokenized(questions(320, seed=1)),
    eval_dataset=tokenized(questions(32, seed=2)),
    processing_class=tokenizer,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train(resume_from_checkpoint=args.resume)
model.save_pretrained(args.output_dir / "final")
