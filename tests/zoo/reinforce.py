"""Policy gradient with a group baseline: the loss hovers around zero, and tied rewards give no gradient."""

import torch

torch.manual_seed(0)
policy = torch.nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)
for step in range(1, 61):
    choices = torch.distributions.Categorical(logits=policy(torch.ones(6, 4)))
    actions = choices.sample()
    rewards = (actions == 2).float() * (step > 8)
    loss = -(choices.log_prob(actions) * (rewards - rewards.mean())).mean()
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    metrics = {"actor/pg_loss": loss, "actor/grad_norm": norm, "loss/avg_final_rewards": rewards.mean()}
    print(f"step:{step} - " + " - ".join(f"{name}:{value:.4f}" for name, value in metrics.items()))
