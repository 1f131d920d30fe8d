"""DDPM training of a tiny UNet. The fault: the images are left in 0..255 instead of -1..1."""

from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from common import FAULT, parse_args
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch.nn import functional
from tqdm.auto import tqdm

EPOCHS = 4

args = parse_args()
set_seed(0)
pixels = functional.interpolate(torch.randint(256, (120, 1, 2, 2)).float(), size=8, mode="bilinear")
loader = torch.utils.data.DataLoader(pixels if FAULT else pixels / 127.5 - 1, batch_size=8, shuffle=True)
model = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    layers_per_block=1,
    block_out_channels=(16, 32),
    norm_num_groups=8,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
noise_scheduler = DDPMScheduler(num_train_timesteps=1000)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
lr_scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=5, num_training_steps=len(loader) * EPOCHS)
accelerator = Accelerator(project_dir=args.output_dir)
model, optimizer, loader, lr_scheduler = accelerator.prepare(model, optimizer, loader, lr_scheduler)

global_step = 0
if args.resume:
    accelerator.print(f"Resuming from checkpoint {args.resume}")
    accelerator.load_state(args.resume)
    global_step = int(Path(args.resume).name.split("-")[1])

for epoch in range(global_step // len(loader), EPOCHS):
    progress_bar = tqdm(total=len(loader), disable=not accelerator.is_local_main_process)
    progress_bar.set_description(f"Epoch {epoch}")
    for clean_images in loader:
        noise = torch.randn_like(clean_images)
        timesteps = torch.randint(noise_scheduler.config.num_train_timesteps, (len(noise),), device=noise.device)
        noisy_images = noise_scheduler.add_noise(clean_images, noise, timesteps)
        with accelerator.accumulate(model):
            loss = functional.mse_loss(model(noisy_images, timesteps).sample, noise)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            lr_scheduler.step()
            optimizer.zero_grad()
        progress_bar.update(1)
        progress_bar.set_postfix(loss=loss.detach().item(), lr=lr_scheduler.get_last_lr()[0], step=global_step)
        global_step += 1
    progress_bar.close()
    accelerator.save_state(args.output_dir / f"checkpoint-{global_step}")

pipeline = DDPMPipeline(unet=accelerator.unwrap_model(model), scheduler=noise_scheduler)
pipeline.save_pretrained(args.output_dir / "pipeline")
