"""Stands in for verl's trainer, whose rollouts need vLLM and a GPU. The policy learns to say even numbers.

The settings, the resource pool, the FSDP2 checkpoints and the log lines are verl's own.
"""

import os
import sys
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@ray.remote(num_cpus=1, num_gpus=1)
class Worker:
    def __init__(self, rank, ranks):
        import torch
        from tokenizers import Tokenizer, models
        from torch.distributed.fsdp import fully_shard
        from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
        from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=9, architectures=["LlamaForCausalLM"], tie_word_embeddings=True, **sizes)
        self.model = LlamaForCausalLM(config)
        fully_shard(self.model, mesh=torch.distributed.init_device_mesh("cpu", (ranks,), mesh_dim_names=("fsdp",)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda _: 1)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
        self.checkpoints = FSDPCheckpointManager(self.model, self.optimizer, self.scheduler, tokenizer)
        torch.manual_seed(rank)

    def update(self):
        import torch

        policy = torch.distributions.Categorical(logits=self.model(torch.randint(9, (64, 4))).logits[:, -1])
        answers = policy.sample()
        rewards = (answers % 2 == 0).float()
        loss = -(policy.log_prob(answers) * (rewards - rewards.mean())).mean()
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1).full_tensor().item()
        self.optimizer.step()
        self.scheduler.step()
        scores = dict.fromkeys(("critic/score/mean", "critic/rewards/mean"), rewards.mean().item())
        return {"actor/pg_loss": loss.item(), "actor/grad_norm": norm, "actor/lr": 0.01, **scores}

    def call(self, method, folder):
        getattr(self.checkpoints, method)(f"{folder}/actor")


def main():
    import torch
    import verl
    from hydra import compose, initialize_config_dir
    from verl.single_controller.ray.base import ResourcePoolManager
    from verl.utils.logger import LocalLogger

    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        trainer = compose("ppo_trainer", sys.argv[1:]).trainer
    ray.init()
    pools = ResourcePoolManager({"all": [trainer.n_gpus_per_node]}, {})
    pools.create_resource_pool()
    (group,) = pools.resource_pool_dict["all"].get_placement_groups()
    places = [PlacementGroupSchedulingStrategy(group, rank) for rank in range(trainer.n_gpus_per_node)]
    workers = [Worker.options(scheduling_strategy=each).remote(rank, len(places)) for rank, each in enumerate(places)]
    done = 0
    if trainer.resume_mode == "resume_path":
        ray.get([each.call.remote("load_checkpoint", trainer.resume_from_path) for each in workers])
        done = int(trainer.resume_from_path.rpartition("_")[2])
    for step in range(done + 1, trainer.total_training_steps + 1):
        metrics = ray.get([each.update.remote() for each in workers])[0]
        if step % trainer.save_freq == 0:
            folder = Path(trainer.default_local_dir, f"global_step_{step}")
            ray.get([each.call.remote("save_checkpoint", folder) for each in workers])
            torch.save({"_num_yielded": step}, folder / "data.pt")
            folder.with_name("latest_checkpointed_iteration.txt").write_text(str(step))
        LocalLogger().log(metrics | {"training/global_step": step}, step)


main()
