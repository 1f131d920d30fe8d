# Both bundled models under every engine, through all four stages: farm run jobs/nightly.yaml [--cpu]
name: nightly
concurrency: nightly
defaults:
  timeout: 20m
  stall: 5m
jobs:
  - name: bundled
    matrix:
      model: [lm, policy]
      engine: [ddp, zero1, zero2, zero3]
    checks:
      grad_sync: {every: 2}
    stages:
      - kind: train
        resources: {gpus: 2, cpus: 2}
        processes: 2
        run: >
          python -m farm.jobs.train --model ${{ matrix.model }} --engine ${{ matrix.engine }}
          --steps 40 --save-every 20 --out ${{ job.dir }}/train
        steps: 40
        checkpoint: ${{ job.dir }}/train/final
      - kind: resume
        resources: {gpus: 2, cpus: 2}
        processes: 2
        run: >
          python -m farm.jobs.train --model ${{ matrix.model }} --engine ${{ matrix.engine }}
          --steps 40 --resume ${{ job.dir }}/train/step-20 --out ${{ job.dir }}/resume
        from_step: 20
        steps: 40
        checkpoint: ${{ job.dir }}/resume/final
      - kind: convert
        run: python -m farm.jobs.convert ${{ job.dir }}/resume/final ${{ job.dir }}/model.safetensors
        checkpoint: ${{ job.dir }}/model.safetensors
      - kind: infer
        resources: {gpus: 1}
        run: python -m farm.jobs.infer --model ${{ matrix.model }} ${{ job.dir }}/model.safetensors ${{ job.dir }}/out.json
        outputs: ${{ job.dir }}/out.json
        checks:
          inference: {matches: "${{ job.dir }}/train/predictions.json"}
