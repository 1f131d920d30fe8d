"""Runs torchtitan's own trainer on the CPU. It replaces what needs a GPU: the device, flex attention and Triton."""

import functools
import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional


def write_assets():
    """Stands in for the tokenizer and the text that a clone of torchtitan has."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "</s>", *(f"w{number}" for number in range(60))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in ("tokenizer", "c4_test"):
        Path("tests/assets", name).mkdir(parents=True, exist_ok=True)
    tokenizer.save("tests/assets/tokenizer/tokenizer.json")
    Path("tests/assets/tokenizer/tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    chance = random.Random(0)
    texts = (" ".join(chance.choices(words[2:], range(60, 0, -1), k=40)) for _ in range(2000))
    Path("tests/assets/c4_test/data.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def attend(self, q, k, v, *, scale=None, **_):
    """Flex attention has no backward pass on the CPU."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(
        1, 2
    )


def train():
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()
    from torchtitan.tools import utils

    idle = dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), lambda *_: None)
    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **idle,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
        memory_stats=lambda _: {"active_bytes.all.peak": 0, "reserved_bytes.all.peak": 0},
    )
    from torchtitan import train
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common import attention, decoder

    distributed.set_pg_timeouts = lambda *_, **__: None
    attention.FlexAttention.forward = functools.wraps(attention.FlexAttention.forward)(attend)
    decoder.Decoder.get_attention_masks = lambda *_, **__: None
    # Gloo cannot scale while it sums.
    divide = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = lambda self, factor: (
        divide(self, factor),
        self.set_force_sum_reduction_for_comms(True),
    )
    torch.manual_seed(0)
    train.main()


write_assets() if sys.argv[1:] == ["assets"] else train()
