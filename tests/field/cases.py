"""The field tests' cases. Each one's program is programs/train_NAME.py, and its docstring names the planted fault."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    checkpoint: str
    """What the program saves at its end, within its output folder."""
    resume_from: str
    """What it saves halfway."""
    from_step: int
    """The number in that name or, where the name counts epochs or batches, the steps that had been done."""

    @property
    def output_dir(self):
        return f"output/{self.name}"

    @property
    def arguments(self):
        return [f"train_{self.name}.py", "--output-dir", self.output_dir]


CASES = [
    Case("lightning", "checkpoints/epoch=3-step=160.ckpt", "checkpoints/epoch=1-step=80.ckpt", 80),
    Case("peft", "final", "checkpoint-40", 40),
    Case("sft", "final", "checkpoint-30", 30),
    Case("dpo", "final", "checkpoint-30", 30),
    Case("grpo", "final", "checkpoint-20", 20),
    Case("accelerate", "step_160", "step_80", 40),
    Case("diffusers", "pipeline", "checkpoint-30", 30),
    Case("timm", "last.pth.tar", "checkpoint-1.pth.tar", 40),
    Case("ppo", "ppo_cartpole.zip", "rl_model_4096_steps.zip", 4096),
    Case("keras", "final_model.keras", "model_at_epoch_2.keras", 80),
    Case("sentence_transformers", "final", "checkpoint-30", 30),
    Case("detection", "model_3.pth", "model_1.pth", 30),
    Case("nanogpt", "ckpt_120.pt", "ckpt_60.pt", 60),
]
