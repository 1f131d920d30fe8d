import pytest

from farm.series.names import Kind, classify

NAMES = {
    Kind.LOSS: ["loss", "train/loss", "lm loss", "trainLoss", "actor/pg_loss", "reward_loss", "mse_loss", "clip_loss"],
    Kind.EVAL_LOSS: ["eval_loss", "val loss", "loss/validation"],
    Kind.EVAL: ["eval/all/avg_score", "val_acc", "eval/reward"],
    Kind.GRAD_NORM: ["grad_norm", "grdn", "train/gradient_norm", "grad_l2_norm", "grad_norm_before_clip"],
    Kind.LR: ["lr", "learning rate", "lr-AdamW", "actor/lr"],
    Kind.REWARD: ["loss/avg_final_rewards", "critic/score/mean"],
    Kind.LOSS_SCALE: ["loss scale", "train/loss_scale"],
    Kind.OTHER: ["eval_runtime", "eval_samples_per_second", "max_grad_norm", "loss_weight", "best_val_loss", "min_lr"],
}


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for kind, names in NAMES.items() for name in names])
def test_what_a_name_stands_for(name, kind):
    assert classify(name)[0] is kind
