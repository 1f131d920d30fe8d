name: released
x-script: &script {kind: train, run: python script.py, steps: 30}
defaults:
  # Logical GPUs give the baselines the same hardware name on any processor.
  resources: {cpus: 0.5, gpus: 0.25, nodes: 1}
  env: {FAULT: none}
  timeout: 10m
  stall: 5m
  startup: 5m
  grace: 1s
  retries: 1
  retry_failures: 0
  checks:
    # The stored timings come from another machine, and so do the memory readings.
    speed: {slowdown: 1000000}
jobs:
  - name: model
    checks:
      memory: {peak: 5, growth: 256MiB}
      weights: {patience: 6, ignore: "unused.*"}
    stages:
      - kind: train
        run: python train.py ${{ job.dir }}
        steps: 20
        checkpoint: ${{ job.dir }}/step-20.pt
        checks:
          grad_sync: {every: 1, short_windows: none}
          grad_norm: {max: 1000, zeros: 3, growth: 50}
      - kind: resume
        run: python train.py ${{ job.dir }} ${{ job.dir }}/step-10.pt
        from_step: 10
        steps: 20
        checks:
          speed: false
          resume: {tolerance: 0.002, values: true}
          state_keys: {missing: [], unexpected: []}

  - name: predict
    setup: echo ready
    stages:
      - {name: prepare, kind: command, run: "echo ${{ job.name }} on ${{ stage.nodes }} node"}
      - kind: infer
        needs: [prepare]
        run: python predict.py ${{ job.dir }}/out.json
        outputs: ${{ job.dir }}/out.json
        checks:
          inference: {repeat: true, tolerance: 0.001}

  - name: script
    matrix:
      rate: [0.1, 0.3]
      exclude: [{rate: 0.3}]
      include: [{rate: 0.1, label: slow}]
    env: {RATE: "${{ matrix.rate }}"}
    stages:
      - <<: *script
        processes: 1
        profile: supervised
        series: {loss: loss}
        patterns: ['checked (?P<step>\d+) and scored (?P<score>\S+)']
        checks:
          finite: {skips_in_a_row: 20}
          progress: {values: 30}
          loss_drop: {sigmas: 2.5}
          baseline: {metrics: {score: higher}, sigmas: 3.5, rule: band}
          rank_sync: false
          assert: ["score >= 0.5", "max(grad_norm[10:]) < 50"]

  - name: accepted
    env: {SCALE: 1.5}
    stages: [*script]

  - name: bounded
    stages:
      - kind: train
        run: python script.py ${{ job.dir }}/metrics.jsonl
        metrics: ${{ job.dir }}/metrics.jsonl
        exit_after: 30
        grace: 1m
        probe: false

  - name: entropy
    stages:
      - <<: *script
        checks: {baseline: false, "mine.py:Entropy": {floor: 0.1}}

  - name: final-loss
    stages:
      - <<: *script
        checks: {baseline: false, "final_loss.py:FinalLoss": {at_most: 1.3}}
