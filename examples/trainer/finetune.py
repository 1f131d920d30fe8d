"""Fine-tunes distilgpt2 with Hugging Face's Trainer. It knows nothing of the farm."""

from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
sentences = [f"Run {run} kept its loss at {run % 7} all night." for run in range(10, 100)]
examples = [{"input_ids": ids, "labels": ids} for ids in tokenizer(sentences)["input_ids"]]
trainer = Trainer(AutoModelForCausalLM.from_pretrained(MODEL), arguments, train_dataset=examples)
trainer.train()
trainer.save_model()
