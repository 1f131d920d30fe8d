import itertools

import pytest
import torch

from farm.probe.tensors import checksum, magnitude, pieces, sample


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [2, 3, 8])
def test_equal_and_opposite_moves_do_not_cancel(dtype, size):
    start = torch.full([size], 1.5, dtype=dtype)
    moves = [torch.tensor(signs, dtype=dtype) / 64 for signs in itertools.product((-1, 1), repeat=size)]
    assert int(checksum(start)) == int(checksum(start.clone()))
    assert int(checksum(start)) not in {int(checksum(start + move)) for move in moves}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("shape", [(300, 1000), (301, 333), (2, 3, 200, 200)])
def test_reading_in_pieces_gives_what_a_whole_copy_would(dtype, shape):
    whole = torch.rand(shape).mul(200).to(dtype)
    strided = whole.transpose(0, -1).contiguous().transpose(0, -1)
    assert torch.equal(torch.cat(list(pieces(strided))), whole.flatten())
    assert torch.equal(sample(strided, 256), sample(whole, 256))
    assert float(magnitude(strided)) == pytest.approx(float(whole.double().sum()), rel=1e-5)
    if dtype is torch.float32 or whole.numel() % 4 == 0:
        assert int(checksum(strided)) == int(checksum(whole)) == int(whole.view(-1).view(torch.int32).sum().int())
    before = int(checksum(strided))
    strided[(-1,) * len(shape)] += 8
    assert int(checksum(strided)) != before
