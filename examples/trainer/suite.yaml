# farm run examples/trainer/suite.yaml --cpu
# To see it caught, set a learning rate that turns the weights to NaN: LR=1e30 farm run ...
name: trainer
jobs:
  - name: distilgpt2
    resources: {gpus: 1, cpus: 2}
    stages:
      - kind: train
        run: >
          python finetune.py --output_dir ${{ job.dir }} --max_steps 16 --learning_rate "${LR:-1e-4}"
          --per_device_train_batch_size 2 --logging_steps 1 --save_strategy no --report_to none
        steps: 16
        timeout: 20m
        checkpoint: ${{ job.dir }}
