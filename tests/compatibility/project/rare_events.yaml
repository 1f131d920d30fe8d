# These jobs only add the kinds of event that suite.yaml does not give. The tests do not run them.
name: rare-events
jobs:
  - name: stalls
    stages:
      - {kind: train, stall: 2s, run: "python -c 'import time; print(\"step=1 loss=2.5\"); time.sleep(60)'"}
  - name: no-metrics-file
    stages:
      - {kind: train, metrics: absent.jsonl, run: echo step=1 loss=nan}
  - name: two-ranks
    stages:
      - kind: train
        processes: 2
        run: |
          python - <<END
          import torch
          torch.distributed.init_process_group("gloo")
          model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
          optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
          for step in range(1, 9):
              model(torch.ones(2)).square().sum().backward()
              if step < 3:
                  optimizer.step()
              print(f"step={step} loss={1 / step}")
          END
