# `farm demo`. Where there is no GPU, it runs these stages on gloo.
name: demo
defaults:
  timeout: 10m
  resources: {gpus: 0.25}
jobs:
  - name: lm-deepspeed
    stages:
      - kind: train
        run: python -m farm.jobs.train --engine zero2 --steps 40 --save-every 20 --out ${{ job.dir }}/train
        steps: 40
        checkpoint: ${{ job.dir }}/train/final
        checks:
          grad_sync: {every: 2}
          assert: ["eval_loss < 2.5"]
      - kind: resume
        run: >
          python -m farm.jobs.train --engine zero2 --steps 40
          --resume ${{ job.dir }}/train/step-20 --out ${{ job.dir }}/resume
        from_step: 20
        steps: 40
        checkpoint: ${{ job.dir }}/resume/final
      - kind: convert
        run: python -m farm.jobs.convert ${{ job.dir }}/resume/final ${{ job.dir }}/model.safetensors
        checkpoint: ${{ job.dir }}/model.safetensors
      - kind: infer
        run: python -m farm.jobs.infer ${{ job.dir }}/model.safetensors ${{ job.dir }}/predictions.json
        outputs: ${{ job.dir }}/predictions.json
        checks:
          inference: {matches: "${{ job.dir }}/train/predictions.json"}

  # Broken on purpose: its loss turns NaN at step 20 of 5000.
  - name: planted-fault
    stages:
      - kind: train
        run: python -m farm.jobs.planted_fault --steps 5000 --out ${{ job.dir }}
        steps: 5000

  - name: policy-ddp
    resources: {gpus: 0}
    processes: 2
    stages:
      - kind: train
        run: python -m farm.jobs.train --model policy --steps 40 --out ${{ job.dir }}
        steps: 40
        checkpoint: ${{ job.dir }}/final
        checks:
          grad_sync: {every: 2}
