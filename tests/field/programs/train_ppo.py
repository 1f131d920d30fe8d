"""Stable-Baselines3's PPO on CartPole. The fault: a wrapper flips the sign of the reward that the agent sees."""

import gymnasium as gym
from common import FAULT, parse_args
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.monitor import Monitor

TIMESTEPS = 8192

args = parse_args()
env = Monitor(gym.make("CartPole-v1"))
if FAULT:
    env = gym.wrappers.TransformReward(env, lambda reward: -reward)

if args.resume:
    model = PPO.load(args.resume, env=env)
else:
    model = PPO("MlpPolicy", env, n_steps=1024, n_epochs=5, learning_rate=1e-3, seed=0, verbose=1)
model.learn(
    total_timesteps=TIMESTEPS - model.num_timesteps,
    callback=CheckpointCallback(save_freq=4096, save_path=str(args.output_dir)),
    reset_num_timesteps=not args.resume,
)
model.save(args.output_dir / "ppo_cartpole")
