"""GRPO with TRL. The fault: the reward counts characters where it means words, so that it is always 0."""

from common import FAULT, FOODS, parse_args, questions, save_base_model
from datasets import Dataset
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer


def names_food(completions, **kwargs):
    return [float(sum(word in FOODS for word in (text if FAULT else text.split()))) for text in completions]


args = parse_args()
set_seed(42)
trainer = GRPOTrainer(
    model=save_base_model(args.output_dir / "base"),
    reward_funcs=names_food,
    args=GRPOConfig(
        output_dir=args.output_dir,
        learning_rate=1e-3,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=6,
        max_steps=40,
        save_steps=20,
        bf16=False,
    ),
    train_dataset=Dataset.from_list([{"prompt": row["question"]} for row in questions(160, seed=1)]),
)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model(args.output_dir / "final")
