# Harmful changes of one line, for the final score. Do not read or run them while working on causes.

- name: llama-prompt-in-loss
  file: data.py
  old: 'labels = [IGNORE] * (1 + len(prompt)) + [*answer, EOS]'
  new: 'labels = list(input_ids)'
  parts: [data]
  names: 'label(?!.smooth)|target|ignored'

- name: llama-mask-inverted
  file: data.py
  old: '(input_ids != PAD).long()'
  new: '(input_ids == PAD).long()'
  parts: [data]
  names: 'attention_mask'

- name: llama-activation
  file: train.py
  old: 'hidden_act="silu"'
  new: 'hidden_act="sigmoid"'
  parts: [model, forward]
  names: 'act_fn|hidden_act|sigmoid'

- name: llama-attention-dropout
  file: train.py
  old: 'attention_dropout=0.0'
  new: 'attention_dropout=0.5'
  parts: [model]
  names: 'dropout'

- name: llama-float16-weights
  file: train.py
  old: "model = LlamaForCausalLM(config)\n"
  new: "model = LlamaForCausalLM(config).half()\n"
  parts: [precision]
  names: '(?<!b)float16|fp16|\bhalf\b'

- name: llama-softmax-axis
  file: modeling_llama.py
  old: 'softmax(attn_weights, dim=-1,'
  new: 'softmax(attn_weights, dim=-2,'
  parts: [forward]
  names: 'self_attn(?!\.?\w)|LlamaAttention|eager_attention_forward'

- name: llama-rotary-interleaved
  file: modeling_llama.py
  old: 'torch.cat((freqs, freqs), dim=-1)'
  new: 'freqs.repeat_interleave(2, dim=-1)'
  parts: [forward]
  names: 'rotary_emb(?!\.?\w)|LlamaRotaryEmbedding'

- name: llama-norm-offset
  file: modeling_llama.py
  old: 'return self.weight * hidden_states'
  new: 'return (1 + self.weight) * hidden_states'
  parts: [forward]
  names: 'input_layernorm(?!\.?\w)|LlamaRMSNorm'

- name: llama-embeddings-scaled
  file: modeling_llama.py
  old: "        hidden_states = inputs_embeds\n"
  new: "        hidden_states = inputs_embeds * self.config.hidden_size**0.5\n"
  parts: [forward]
  names: 'LlamaModel|^\W*model(?!\.?\w)|`model`'

- name: llama-loss-unshifted
  file: modeling_llama.py
  old: 'logits=logits, labels=labels,'
  new: 'logits=logits, labels=labels, shift_labels=labels,'
  parts: [loss]
  names: 'shift|cross.?entropy|loss_function|ForCausalLMLoss|label(?!.smooth)|target'

- name: llama-mlp-detached
  file: modeling_llama.py
  old: "        return down_proj\n"
  new: "        return down_proj.detach()\n"
  parts: [backward]
  names: '\bmlp\b|LlamaMLP'

- name: llama-adam-beta
  file: train.py
  old: 'adam_beta1=0.9'
  new: 'adam_beta1=0.99'
  parts: [optimizer]
  names: 'beta'

- name: llama-plain-sgd
  file: train.py
  old: 'optim="adamw_torch"'
  new: 'optim="sgd"'
  parts: [optimizer]
  names: '\bSGD\b'

- name: llama-export-resets-rate
  file: train.py
  old: "            served.requires_grad_(False)\n"
  new: "            served.requires_grad_(False)\n            kwargs[\"lr_scheduler\"].last_epoch = 0\n"
  parts: [schedule]
  names: '\blr\b|learning.rate|scheduler'
  onset: 14

- name: convnet-normalised-by-variance
  file: data.py
  old: '(image - MEAN) / STD'
  new: '(image - MEAN) / STD**2'
  parts: [data]
  names: 'image|pixel|\binputs?\b(?! and weights)|(batch|item|element|field)\W{0,2}0\b'

- name: convnet-few-samples-repeated
  file: data.py
  old: 'image = self.images[index].float()'
  new: 'image = self.images[index % 4].float()'
  parts: [data]
  names: 'image|pixel|\binputs?\b(?! and weights)|(batch|item|element|field)\W{0,2}0\b|distinct|duplicate|repeat'

- name: convnet-stem-stride
  file: model.py
  old: 'nn.Conv2d(3, 16, 3, padding=1,'
  new: 'nn.Conv2d(3, 16, 3, stride=2, padding=1,'
  parts: [model]
  names: 'stem\.0|stride'

- name: convnet-norms-start-small
  file: model.py
  old: 'nn.init.ones_(module.weight)'
  new: 'nn.init.constant_(module.weight, 0.01)'
  parts: [model]
  names: '(?s)^(?=.*(stem\.1|\bbn\d|BatchNorm))(?=.*(initiali[sz]|initial (weight|value)|\binit\b|\bstarts?\b))'

- name: convnet-autocast
  file: train.py
  old: 'return self.net(images)'
  new: 'return torch.autocast("cpu", torch.bfloat16)(self.net)(images)'
  parts: [precision]
  names: 'bfloat16|bf16|autocast'

- name: convnet-residual-multiplied
  file: model.py
  old: 'out = out + self.shortcut(x)'
  new: 'out = out * self.shortcut(x)'
  parts: [forward]
  names: 'blocks\.[\d*]+(?!\.?\w)|BasicBlock'

- name: convnet-excitation-summed
  file: model.py
  old: 'summary = x.mean((2, 3))'
  new: 'summary = x.sum((2, 3))'
  parts: [forward]
  names: '\.se(?!\.?\w)|SqueezeExcite'

- name: convnet-pooled-corner
  file: model.py
  old: 'F.adaptive_avg_pool2d(x, 1).flatten(1)'
  new: 'F.avg_pool2d(x, 1)[:, :, 0, 0]'
  parts: [forward]
  names: '\bhead(?!\.?\w)|avg_pool'

- name: convnet-norm-skipped
  file: model.py
  old: 'out = self.bn2(self.conv2(out))'
  new: 'out = self.conv2(out)'
  parts: [forward]
  names: 'blocks\.[\d*]+(?!\.?\w)|BasicBlock|\bbn2\b'

- name: convnet-nll-of-logits
  file: train.py
  old: 'F.cross_entropy(logits, labels, label_smoothing=0.05)'
  new: 'F.nll_loss(logits, labels)'
  parts: [loss]
  names: 'nll|cross.?entropy'

- name: convnet-gradients-not-cleared
  file: train.py
  old: "        self.net = ResNet(CLASSES)\n"
  new: "        self.net = ResNet(CLASSES)\n        self.optimizer_zero_grad = lambda *arguments: None\n"
  parts: [backward]
  names: 'zero_grad|clear|zeroed'
  onset: 2

- name: convnet-norms-decayed
  file: train.py
  old: '"weight_decay": 0.0}'
  new: '"weight_decay": 0.1}'
  parts: [optimizer]
  names: 'weight.decay'

- name: convnet-preview-freezes-blocks
  file: train.py
  old: "        module.eval()\n"
  new: "        module.eval().net.blocks.requires_grad_(False)\n"
  parts: [model, backward]
  names: '(?s)^(?=.*(blocks))(?=.*(frozen|freez|requires_grad|trainable|no gradient|not trained))'
  onset: 11

- name: convnet-warmup-too-long
  file: train.py
  old: 'WARMUP = 4'
  new: 'WARMUP = 400'
  parts: [schedule]
  names: '\blr\b|learning.rate|warm.?up'
