name: tutorial
jobs:
  - name: train
    stages:
      - kind: train
        run: python train.py
        steps: 40
