# Harmful changes of one line, for use while working on causes. `Change` in ../cases.py explains the keys.
# In `names`, (?!\.?\w) ends a module's path, so that naming one of its children does not count.

- name: llama-padding-in-loss
  file: data.py
  old: 'for example in examples], IGNORE)'
  new: 'for example in examples], PAD)'
  parts: [data]
  names: 'label(?!.smooth)|target|ignored'

- name: llama-labels-shifted-twice
  file: data.py
  old: '"labels": labels[:MAX_LENGTH]}'
  new: '"labels": [*labels[1:], IGNORE][:MAX_LENGTH]}'
  parts: [data]
  names: 'label(?!.smooth)|target'

- name: llama-truncated
  file: data.py
  old: 'MAX_LENGTH = 32'
  new: 'MAX_LENGTH = 12'
  parts: [data]
  names: '(?s)^(?=.*(input_ids|labels|attention_mask|batch|input))(?=.*(shape|length|shorter|\b12\b))'

- name: llama-rope-theta
  file: train.py
  old: '"rope_theta": 10000.0'
  new: '"rope_theta": 10.0'
  parts: [model, forward]
  names: 'rope_theta|rope_parameters|inv_freq|rotary_emb(?!\.?\w)|LlamaRotaryEmbedding'

- name: llama-norm-epsilon
  file: train.py
  old: 'rms_norm_eps=1e-6'
  new: 'rms_norm_eps=1e-1'
  parts: [model]
  names: 'eps(ilon)?\b'

- name: llama-initial-scale
  file: train.py
  old: 'initializer_range=0.08'
  new: 'initializer_range=0.3'
  parts: [model]
  names: 'initiali[sz]|initial (weight|value)|\binit\b|\bstarts?\b'

- name: llama-bfloat16-weights
  file: train.py
  old: "model = LlamaForCausalLM(config)\n"
  new: "model = LlamaForCausalLM(config).to(torch.bfloat16)\n"
  parts: [precision]
  names: 'bfloat16|bf16'

- name: llama-rotary-in-bfloat16
  file: modeling_llama.py
  old: 'emb = torch.cat((freqs, freqs), dim=-1)'
  new: 'emb = torch.cat((freqs, freqs), dim=-1).bfloat16()'
  parts: [precision, forward]
  names: 'bfloat16|bf16|rotary_emb(?!\.?\w)|LlamaRotaryEmbedding'

- name: llama-attention-unscaled
  file: modeling_llama.py
  old: 'key_states.transpose(2, 3)) * scaling'
  new: 'key_states.transpose(2, 3))'
  parts: [forward]
  names: 'self_attn(?!\.?\w)|LlamaAttention|eager_attention_forward'

- name: llama-causal-mask-dropped
  file: modeling_llama.py
  old: 'attn_weights = attn_weights + attention_mask'
  new: 'attn_weights = attn_weights + 0'
  parts: [forward]
  names: 'self_attn(?!\.?\w)|LlamaAttention|eager_attention_forward'

- name: llama-rotate-half-sign
  file: modeling_llama.py
  old: 'torch.cat((-x2, x1), dim=-1)'
  new: 'torch.cat((x2, x1), dim=-1)'
  parts: [forward]
  names: 'self_attn(?!\.?\w)|LlamaAttention|rotate_half|apply_rotary_pos_emb'

- name: llama-norm-over-sequence
  file: modeling_llama.py
  old: '.pow(2).mean(-1, keepdim=True)'
  new: '.pow(2).mean(1, keepdim=True)'
  parts: [forward]
  names: 'input_layernorm(?!\.?\w)|LlamaRMSNorm'

- name: llama-residual-dropped
  file: modeling_llama.py
  old: "self.mlp(hidden_states)\n        hidden_states = residual + hidden_states\n"
  new: "self.mlp(hidden_states)\n"
  parts: [forward]
  names: 'layers\.[\d*]+(?!\.?\w)|LlamaDecoderLayer'

- name: llama-gate-added
  file: modeling_llama.py
  old: 'self.gate_proj(x)) * self.up_proj(x)'
  new: 'self.gate_proj(x)) + self.up_proj(x)'
  parts: [forward]
  names: '\bmlp(?!\.?\w)|LlamaMLP'

- name: llama-accumulation-not-averaged
  file: modeling_llama.py
  old: 'vocab_size=self.config.vocab_size, **kwargs)'
  new: 'vocab_size=self.config.vocab_size)'
  parts: [loss]
  names: 'reduction|num_items_in_batch|cross.?entropy|loss_function|ForCausalLMLoss'

- name: llama-label-smoothing
  file: train.py
  old: "    warmup_steps=5,\n"
  new: "    warmup_steps=5,\n    label_smoothing_factor=0.2,\n"
  parts: [loss]
  names: 'smooth|cross.?entropy|log_softmax|loss function'

- name: llama-keys-detached
  file: modeling_llama.py
  old: 'repeat_kv(key, module'
  new: 'repeat_kv(key.detach(), module'
  parts: [backward]
  names: 'k_proj|self_attn(?!\.?\w)|LlamaAttention'

- name: llama-clipping-off
  file: train.py
  old: 'max_grad_norm=1.0'
  new: 'max_grad_norm=0.0'
  parts: [backward, optimizer]
  names: 'clip|max_(grad_)?norm'

- name: llama-weight-decay
  file: train.py
  old: 'weight_decay=0.01'
  new: 'weight_decay=5.0'
  parts: [optimizer]
  names: 'weight.decay'

- name: llama-adam-epsilon
  file: train.py
  old: 'adam_epsilon=1e-8'
  new: 'adam_epsilon=1e-2'
  parts: [optimizer]
  names: 'eps(ilon)?\b'

- name: llama-no-warmup
  file: train.py
  old: 'warmup_steps=5'
  new: 'warmup_steps=0'
  parts: [schedule]
  names: '\blr\b|learning.rate|warm.?up'

- name: llama-export-freezes-layers
  file: train.py
  old: 'served.requires_grad_(False)'
  new: 'model.model.layers.requires_grad_(False)'
  parts: [model, backward]
  names: '(?s)^(?=.*(layers))(?=.*(frozen|freez|requires_grad|trainable|no gradient|not trained))'
  onset: 13

- name: convnet-not-rescaled
  file: data.py
  old: 'self.images[index].float() / 255'
  new: 'self.images[index].float()'
  parts: [data]
  names: 'image|pixel|\binputs?\b(?! and weights)|(batch|item|element|field)\W{0,2}0\b'

- name: convnet-not-shuffled
  file: data.py
  old: 'shuffle=True'
  new: 'shuffle=False'
  parts: [data]
  names: 'shuffl|sampler|order|sorted|label(?!.smooth)|target'

- name: convnet-labels-misaligned
  file: data.py
  old: 'return image, self.labels[index]'
  new: 'return image, self.labels[index - 20]'
  parts: [data]
  names: 'label(?!.smooth)|target|(batch|item|element|field)\W{0,2}1\b'

- name: convnet-dropout-keep-rate
  file: model.py
  old: 'nn.Dropout(0.1)'
  new: 'nn.Dropout(0.9)'
  parts: [model]
  names: 'dropout'

- name: convnet-norm-momentum
  file: model.py
  old: 'nn.BatchNorm2d(16),'
  new: 'nn.BatchNorm2d(16, momentum=0.001),'
  parts: [model]
  names: '(?s)^(?=.*(stem\.1|BatchNorm))(?=.*(momentum|running_))'

- name: convnet-initial-scale
  file: model.py
  old: 'nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")'
  new: 'nn.init.normal_(module.weight)'
  parts: [model]
  names: '(?s)^(?=.*(conv|stem\.0))(?=.*(initiali[sz]|initial (weight|value)|\binit\b|\bstarts?\b))'

- name: convnet-bfloat16-weights
  file: train.py
  old: '"32-true"'
  new: '"bf16-true"'
  parts: [precision]
  names: 'bfloat16|bf16'

- name: convnet-mixed-precision
  file: train.py
  old: '"32-true"'
  new: '"bf16-mixed"'
  parts: [precision]
  names: 'bfloat16|bf16|autocast'

- name: convnet-residual-dropped
  file: model.py
  old: 'out = out + self.shortcut(x)'
  new: 'out = out + 0 * self.shortcut(x)'
  parts: [forward]
  names: 'blocks\.[\d*]+(?!\.?\w)|BasicBlock'

- name: convnet-activation-dropped
  file: model.py
  old: 'out = F.relu(self.bn1(self.conv1(x)))'
  new: 'out = self.bn1(self.conv1(x))'
  parts: [forward]
  names: 'blocks\.[\d*]+(?!\.?\w)|BasicBlock'

- name: convnet-max-pooling
  file: model.py
  old: 'F.adaptive_avg_pool2d(x, 1)'
  new: 'F.adaptive_max_pool2d(x, 1)'
  parts: [forward]
  names: '\bhead(?!\.?\w)|adaptive_(max|avg)_pool'

- name: convnet-gate-softmax
  file: model.py
  old: '.sigmoid()'
  new: '.softmax(1)'
  parts: [forward]
  names: '\.se(?!\.?\w)|SqueezeExcite'

- name: convnet-functional-dropout
  file: model.py
  old: 'self.blocks(features)'
  new: 'self.blocks(F.dropout(features, 0.5))'
  parts: [forward]
  names: '\bnet(?!\.?\w)|ResNet|(F|functional)\.dropout'

- name: convnet-left-in-eval
  file: train.py
  old: "        module.train()\n"
  new: ''
  parts: [forward, model]
  names: '\beval\b|evaluation mode|train(ing)? mode|\.training'
  onset: 11

- name: convnet-softmax-twice
  file: train.py
  old: 'F.cross_entropy(logits, labels,'
  new: 'F.cross_entropy(logits.softmax(1), labels,'
  parts: [loss]
  names: 'softmax|probabilit|cross.?entropy|training_step'

- name: convnet-loss-summed
  file: train.py
  old: 'label_smoothing=0.05)'
  new: 'label_smoothing=0.05, reduction="sum")'
  parts: [loss]
  names: 'reduction|\bsum'

- name: convnet-backbone-detached
  file: model.py
  old: 'return self.head(features)'
  new: 'return self.head(features.detach())'
  parts: [backward]
  names: 'stem|blocks|\bnet(?!\.?\w)|ResNet'

- name: convnet-clip-too-tight
  file: train.py
  old: 'gradient_clip_val=2.0'
  new: 'gradient_clip_val=0.05'
  parts: [backward, optimizer]
  names: 'clip|max_(grad_)?norm'

- name: convnet-momentum
  file: train.py
  old: 'momentum=0.9,'
  new: 'momentum=0.09,'
  parts: [optimizer]
  names: 'momentum'

- name: convnet-head-not-optimized
  file: train.py
  old: 'weights = [parameter for parameter in self.parameters()'
  new: 'weights = [parameter for parameter in self.net.blocks.parameters()'
  parts: [optimizer]
  names: 'head\.fc|stem\.0'

- name: convnet-scheduler-by-epoch
  file: train.py
  old: '"interval": "step"'
  new: '"interval": "epoch"'
  parts: [schedule]
  names: '\blr\b|learning.rate|scheduler'
  onset: 2

- name: convnet-rate-drops-early
  file: train.py
  old: 'LambdaLR(optimizer, factor)'
  new: 'LambdaLR(optimizer, lambda step: factor(step) * 0.1 ** (step // 14))'
  parts: [schedule]
  names: '\blr\b|learning.rate'
  onset: 15
