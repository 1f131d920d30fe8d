"""A summary tells how far apart two tensors are, and gives neither away."""

import pytest
import torch

from farm.judging.causes.summary import Summary, liken
from farm.probe.recording.summaries import Summaries


def summarise(*tensors, private=False):
    table = Summaries()
    places = [table.add(each, private) for each in tensors]
    return [Summary.read(table.read()[place]) for place in places]


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(50,), (64, 100), (3, 2039), (300, 1001)])
@pytest.mark.parametrize("gap", [1e-4, 1e-2, 0.3])
def test_the_distance_of_two_summaries_is_about_that_of_their_tensors(shape, gap):
    one, other = summarise(draw(*shape), draw(*shape) + gap * draw(*shape, seed=1))
    assert gap / 10 < one.distance(other) < gap * 4


@pytest.mark.parametrize("change", [lambda x: x.flip(0), lambda x: x.roll(1, 1), lambda x: x.T, torch.neg])
def test_a_change_that_keeps_every_statistic_still_shows(change):
    one, other = summarise(draw(128, 128), change(draw(128, 128)))
    assert liken(one, [other, other], noise=1e-5, shift=2).differs


def test_one_changed_token_among_many_is_not_noise():
    tokens = torch.arange(1_000_000)
    one, other = summarise(tokens, tokens + (tokens == 777))
    assert liken(one, [other, other], noise=1e-2, shift=2).differs


def test_layout_in_memory_changes_nothing():
    images = draw(4, 3, 32, 32)
    assert len(set(summarise(images, images.to(memory_format=torch.channels_last)))) == 1


def test_a_large_tensor_is_summed_up_alike_in_pieces():
    whole = draw(700, 300)
    one, other = summarise(whole, whole.T.contiguous().T)
    assert one.hash == other.hash and one.distance(other) < 1e-5


def test_other_draws_vary_and_a_change_of_size_differs():
    now, doubled, moved, *trusted = summarise(
        draw(999), 2 * draw(999), draw(999) + 1, *(draw(999, seed=n) for n in (1, 2, 3))
    )
    assert [liken(each, trusted, 1e-5, 1.25).state for each in (now, doubled, moved)] == [
        "varies",
        "differs",
        "differs",
    ]


def test_a_few_private_values_get_no_statistics():
    table = Summaries()
    table.add(torch.tensor([0.123]), private=True)
    table.add(torch.tensor([7, 7]))
    assert [len(row) for row in table.read()] == [2, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(0, 3),
        lambda: torch.ones(9, device="meta"),
        lambda: torch.eye(9).to_sparse(),
        lambda: torch.ones(9, dtype=torch.complex64).conj(),
        lambda: torch.ones(9, dtype=torch.bool),
        lambda: torch.ones(9).to(torch.float8_e4m3fn),
        lambda: torch.ones(1).expand(40, 40),
        lambda: torch.full([9], torch.nan),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        lambda: torch.nn.LazyLinear(2).weight,
    ],
)
def test_an_unusual_tensor_equals_itself(make):
    one, other = summarise(make(), make())
    assert liken(one, [other], 1e-5, 2).state == "identical"
