# Every job is healthy as it stands. Those that cases.json lists as faults go wrong under FAULT=1.
name: first-night
defaults: {timeout: 15m, checks: {speed: false}}
jobs:
  - {name: amp-never-cleared, stages: [{kind: train, run: python loops.py world_model, steps: 40}]}
  - {name: critic-never-cleared, stages: [{kind: train, run: python loops.py inversion, steps: 40}]}
  - {name: clip-after-step, stages: [{kind: train, run: python loops.py graph_nodes, steps: 40}]}
  - {name: clip-spent-iterator, stages: [{kind: train, run: python loops.py recurrent_words, steps: 40}]}
  - {name: clip-each-micro-batch, stages: [{kind: train, run: python loops.py fine_tuning, steps: 30}]}
  - {name: epoch-tail-discarded, stages: [{kind: train, run: python loops.py detector, steps: 33}]}
  - {name: schedule-each-micro-batch, stages: [{kind: train, run: python with_accelerate.py, steps: 40}]}
  - {name: one-cycle-each-epoch, stages: [{kind: train, run: python with_lightning.py from_scratch, steps: 40}]}
  - {name: workers-same-stream, stages: [{kind: train, run: python feeding.py streamed, steps: 40}]}
  - {name: workers-same-noise, stages: [{kind: train, run: python feeding.py radio, steps: 42}]}
  - {name: preview-reseeds, stages: [{kind: train, run: python feeding.py pictures, steps: 48}]}
  - {name: ranks-same-noise, processes: 2, stages: [{kind: train, run: python parallel.py actions, steps: 40}]}
  - {name: labels-not-shifted, stages: [{kind: train, run: python feeding.py next_word, steps: 40}]}
  - {name: wrong-ignore-index, stages: [{kind: train, run: python feeding.py captions, steps: 40}]}
  - {name: collator-keeps-padding, stages: [{kind: train, run: "python with_trainer.py ${{ job.dir }}", steps: 30}]}
  - {name: targets-broadcast, stages: [{kind: train, run: python feeding.py prices, steps: 40}]}
  - {name: validation-trained-on, stages: [{kind: train, run: python feeding.py tissue, steps: 40}]}
  - {name: stays-in-eval, stages: [{kind: train, run: python passes.py segmentation, steps: 40}]}
  - {name: backbone-in-eval, stages: [{kind: train, run: python with_lightning.py transfer, steps: 40}]}
  - {name: validates-in-train-mode, stages: [{kind: train, run: python passes.py fusion, steps: 40}]}
  - {name: attention-drops-in-eval, stages: [{kind: train, run: python passes.py speech, steps: 40}]}
  - {name: window-loses-causality, stages: [{kind: train, run: python passes.py windowed, steps: 40}]}
  - {name: router-sees-ahead, stages: [{kind: train, run: python passes.py merged_experts, steps: 40}]}
  - {name: bf16-norms-stuck, stages: [{kind: train, run: python updates.py draft_model, steps: 50}]}
  - {name: bf16-average-stuck, stages: [{kind: train, run: python updates.py portraits, steps: 40}]}
  - {name: parameter-replaced, stages: [{kind: train, run: python updates.py quantized, steps: 45}]}
  - {name: left-frozen, stages: [{kind: train, run: python updates.py saliency, steps: 50}]}
  - {name: normalizer-unsynced, processes: 2, stages: [{kind: train, run: python parallel.py locomotion, steps: 40}]}
  - {name: expert-bias-unsynced, processes: 2, stages: [{kind: train, run: python parallel.py mixture, steps: 40}]}
  - {name: chunk-sees-ahead, stages: [{kind: train, run: python passes.py chunked, steps: 40}]}
  - {name: attends-across-samples, stages: [{kind: train, run: python passes.py stock_layers, steps: 40}]}
  - {name: accuracy-in-train-mode, stages: [{kind: train, run: python passes.py digits, steps: 40}]}
  - {name: left-padding-counted, stages: [{kind: train, run: python feeding.py prompts, steps: 40}]}
  - {name: reseeds-now-and-then, stages: [{kind: train, run: python feeding.py table_rows, steps: 40}]}
  - name: amp-state-lost
    stages:
      - kind: train
        run: python restarts.py half_precision ${{ job.dir }}/first
        steps: 40
        checkpoint: ${{ job.dir }}/first/step-40.pt
      - kind: resume
        run: python restarts.py half_precision ${{ job.dir }}/second ${{ job.dir }}/first/step-20.pt
        from_step: 20
        steps: 40
  - name: second-network-lost
    stages:
      - kind: train
        run: python restarts.py editing ${{ job.dir }}/first
        steps: 40
        checkpoint: ${{ job.dir }}/first/step-40.pt
      - kind: resume
        run: python restarts.py editing ${{ job.dir }}/second ${{ job.dir }}/first/step-20.pt
        from_step: 20
        steps: 40
  - name: input-statistics-lost
    stages:
      - kind: train
        run: python restarts.py imitation ${{ job.dir }}/first
        steps: 40
        checkpoint: ${{ job.dir }}/first/step-40.pt
      - kind: resume
        run: python restarts.py imitation ${{ job.dir }}/second ${{ job.dir }}/first/step-20.pt
        from_step: 20
        steps: 40

  - {name: sparse-and-dense, stages: [{kind: train, run: python healthy_loops.py sparse_and_dense, steps: 40}]}
  - {name: line-search, stages: [{kind: train, run: python healthy_loops.py line_search, steps: 30}]}
  - {name: sharpness-aware, stages: [{kind: train, run: python healthy_loops.py sharpness_aware, steps: 40}]}
  - {name: adversarial-examples, stages: [{kind: train, run: python healthy_loops.py adversarial_examples, steps: 40}]}
  - {name: meta-learning, stages: [{kind: train, run: python healthy_loops.py meta_learning, steps: 40}]}
  - {name: gradual-unfreezing, stages: [{kind: train, run: python healthy_loops.py gradual_unfreezing, steps: 45}]}
  - {name: freeze-out, stages: [{kind: train, run: python healthy_loops.py freeze_out, steps: 50}]}
  - {name: warm-restarts, stages: [{kind: train, run: python healthy_loops.py warm_restarts, steps: 50}]}
  - {name: weight-averaging, stages: [{kind: train, run: python healthy_loops.py weight_averaging, steps: 48}]}
  - {name: master-copies, stages: [{kind: train, run: python healthy_loops.py master_copies, steps: 50}]}
  - {name: kahan-summation, stages: [{kind: train, run: python healthy_loops.py kahan_summation, steps: 50}]}
  - {name: mean-teacher, stages: [{kind: train, run: python healthy_models.py mean_teacher, steps: 40}]}
  - {name: perceptual-loss, stages: [{kind: train, run: python healthy_models.py perceptual_loss, steps: 40}]}
  - {name: replay-buffer, stages: [{kind: train, run: python healthy_models.py replay_buffer, steps: 50}]}
  - {name: curriculum, stages: [{kind: train, run: python healthy_models.py curriculum, steps: 40}]}
  - {name: neural-field, stages: [{kind: train, run: python healthy_models.py neural_field, steps: 50}]}
  - {name: generalization-gap, stages: [{kind: train, run: python healthy_models.py generalization_gap, steps: 40}]}
  - {name: masked-words, stages: [{kind: train, run: python healthy_models.py masked_words, steps: 60}]}
  - {name: sequence-to-sequence, stages: [{kind: train, run: python healthy_models.py sequence_to_sequence, steps: 30}]}
  - {name: several-ahead, stages: [{kind: train, run: python healthy_models.py several_ahead, steps: 40}]}
  - {name: prefix-model, stages: [{kind: train, run: python healthy_models.py prefix_model, steps: 40}]}
  - {name: variational, stages: [{kind: train, run: python healthy_models.py variational, steps: 40}]}
  - {name: diffusion, stages: [{kind: train, run: python healthy_models.py diffusion, steps: 40}]}
  - {name: monte-carlo-dropout, stages: [{kind: train, run: python healthy_models.py monte_carlo_dropout, steps: 40}]}
  - {name: truncated-backpropagation, stages: [{kind: train, run: python healthy_models.py truncated_backpropagation, steps: 40}]}
  - {name: local-statistics, processes: 2, stages: [{kind: train, run: python parallel.py local_statistics, steps: 40}]}
  - {name: split-layers, processes: 2, stages: [{kind: train, run: python parallel.py split_layers, steps: 40}]}
  - {name: tasks-in-turn, stages: [{kind: train, run: python healthy_loops.py tasks_in_turn, steps: 96}]}
  - {name: local-updates, processes: 2, stages: [{kind: train, run: python parallel.py local_updates, steps: 40}]}
