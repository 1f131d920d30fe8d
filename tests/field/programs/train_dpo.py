"""Preference tuning with TRL. The fault: the training set's chosen and rejected answers are swapped."""

from common import FAULT, parse_args, questions, save_base_model
from datasets import Dataset
from transformers import set_seed
from trl import DPOConfig, DPOTrainer


def preferences(rows, chosen="right", rejected="wrong"):
    return Dataset.from_list(
        [{"prompt": row["question"], "chosen": row[chosen], "rejected": row[rejected]} for row in rows]
    )


args = parse_args()
set_seed(42)
rows = questions(480, seed=1)
trainer = DPOTrainer(
    model=save_base_model(args.output_dir / "base"),
    args=DPOConfig(
        output_dir=args.output_dir,
        learning_rate=1e-3,
        num_train_epochs=1,
        eval_strategy="steps",
        eval_steps=30,
        save_steps=30,
        bf16=False,
    ),
    train_dataset=preferences(rows, "wrong", "right") if FAULT else preferences(rows),
    eval_dataset=preferences(questions(32, seed=2)),
)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model(args.output_dir / "final")
