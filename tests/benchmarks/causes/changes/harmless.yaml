# Changes that leave training as it was, apart from float noise. None of them may fail.

- name: llama-fused-attention
  file: train.py
  old: 'attn_implementation="eager"'
  new: 'attn_implementation="sdpa"'

- name: llama-activation-checkpointing
  file: train.py
  old: "    warmup_steps=5,\n"
  new: "    warmup_steps=5,\n    gradient_checkpointing=True,\n"

- name: llama-fused-optimizer
  file: train.py
  old: 'optim="adamw_torch"'
  new: 'optim="adamw_torch_fused"'

- name: llama-renamed-module
  file: modeling_llama.py
  old: 'self.mlp = LlamaMLP'
  new: 'self.feed_forward = LlamaMLP'
  also:
    - ['self.mlp(', 'self.feed_forward(']

- name: llama-extra-evaluations
  file: train.py
  old: 'eval_steps=10'
  new: 'eval_steps=5'

- name: llama-norm-refactored
  file: modeling_llama.py
  old: 'hidden_states * torch.rsqrt(variance'
  new: 'hidden_states / torch.sqrt(variance'

- name: convnet-foreach-optimizer
  file: train.py
  old: 'nesterov=True)'
  new: 'nesterov=True, foreach=True)'

- name: convnet-renamed-module
  file: model.py
  old: 'self.stem = '
  new: 'self.entry = '
  also:
    - ['self.stem(', 'self.entry(']

- name: convnet-extra-logging
  file: train.py
  old: "        return loss\n"
  new: "        self.log(\"logit_size\", logits.detach().abs().mean())\n        return loss\n"

- name: convnet-pooling-refactored
  file: model.py
  old: 'F.adaptive_avg_pool2d(x, 1).flatten(1)'
  new: 'x.flatten(2).sum(2) / x[0, 0].numel()'

- name: convnet-inplace-activation
  file: model.py
  old: 'nn.ReLU(),'
  new: 'nn.ReLU(inplace=True),'

- name: convnet-loss-as-module
  file: train.py
  old: 'F.cross_entropy(logits, labels, label_smoothing=0.05)'
  new: 'self.criterion(logits, labels)'
  also:
    - ["        self.net = ResNet(CLASSES)\n", "        self.net = ResNet(CLASSES)\n        self.criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.05)\n"]
