import itertools

import pytest
import torch

from farm.probe.tensors import checksum


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [2, 3, 8])
def test_equal_and_opposite_moves_do_not_cancel(dtype, size):
    start = torch.full([size], 1.5, dtype=dtype)
    moves = [torch.tensor(signs, dtype=dtype) / 64 for signs in itertools.product((-1, 1), repeat=size)]
    assert int(checksum(start)) == int(checksum(start.clone()))
    assert int(checksum(start)) not in {int(checksum(start + move)) for move in moves}
