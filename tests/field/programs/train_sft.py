"""Supervised fine-tuning with TRL. The fault: max_length cuts off the end of every answer."""

from common import FAULT, parse_args, questions, save_base_model
from datasets import Dataset
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

args = parse_args()
set_seed(42)
rows = [{"prompt": row["question"], "completion": row["right"]} for row in questions(480, seed=1)]
trainer = SFTTrainer(
    model=save_base_model(args.output_dir / "base"),
    args=SFTConfig(
        output_dir=args.output_dir,
        learning_rate=2e-3,
        max_length=10 if FAULT else 64,
        num_train_epochs=1,
        save_steps=30,
        bf16=False,
    ),
    train_dataset=Dataset.from_list(rows),
)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model(args.output_dir / "final")
