"""Scripts that evaluate on samples that they trained on, by mistake and on purpose."""

import copy

import torch
import torch.nn.functional as F
from _farm.channel import report
from common import Learner, case, dataset, points
from torch import nn
from torch.utils.data import DataLoader, Subset, random_split


def fit(learner, data, epochs=2):
    for _ in range(epochs):
        for x, y in DataLoader(data, 8, shuffle=True):
            learner.step(x, y)


@case("evaluation-leak", 32)
@case(None, 48)
def split_at(start):
    learner, data = Learner(), dataset(64)
    val_loader = DataLoader(Subset(data, range(start, 64)), 8)
    fit(learner, Subset(data, range(48)), epochs=1)
    for x, y in val_loader:
        learner.score(x, y)


@case("evaluation-leak")
def split_twice_with_no_names():
    learner, (x, y) = Learner(), points(96)
    first, second = torch.randperm(96)[:48], torch.randperm(96)[:32]
    fit(learner, torch.utils.data.TensorDataset(x[first], y[first]))
    learner.score(x[second], y[second])


@case("evaluation-leak")
def leak_beside_a_clean_test_set():
    learner, data, test_set = Learner(), dataset(), dataset()
    fit(learner, data)
    val_x, val_y = data[:16]
    learner.score(val_x, val_y)
    learner.score(*test_set.tensors)


@case(None, "named", "loop", "alone", "everything")
def scores_its_training_set(how):
    learner, data, other = Learner(), dataset(), dataset()
    fit(learner, data)
    if how == "named":
        print("train", learner.score(*data.tensors), "val", learner.score(*other.tensors))
    for split, each in {"train": data, "val": other}.items() if how == "loop" else ():
        print(split, learner.score(*each[torch.randint(48, (32,))]))
    if how == "alone":
        learner.score(*data.tensors)
    if how == "everything":
        learner.score(*map(torch.cat, zip(data.tensors, other.tensors, strict=True)))


def validate(learner, val_loader):
    return [learner.score(x, y) for x, y in val_loader]


@case("evaluation-leak", "wrong_dataset")
@case(None, "training_loader")
def validation_function(given):
    learner, train_set = Learner(), dataset()
    train_loader, test_loader = DataLoader(train_set, 8, shuffle=True), DataLoader(train_set, 8)
    fit(learner, train_set, epochs=1)
    if given == "training_loader":
        validate(learner, train_loader)
    else:
        validate(learner, test_loader)


@case(None, "copy", "itself")
def teacher(which):
    learner, data = Learner(), dataset()
    model = copy.deepcopy(learner.model) if which == "copy" else learner.model
    for _ in range(3):
        for x, _ in DataLoader(data, 8, shuffle=True):
            with torch.no_grad():
                wanted = model.eval()(x).softmax(1)
            learner.model.train()
            learner.descend(sum(F.cross_entropy(learner.model(view), wanted) for view in (x, x.flip(1))))


@case()
def replay_buffer():
    learner, buffer = Learner(), torch.randn(16, 6)
    for _ in range(16):
        buffer = torch.cat([buffer, torch.randn(1, 6)])
        states, following = (buffer[torch.randperm(len(buffer))[:8]] for _ in range(2))
        with torch.no_grad():
            wanted = learner.model(following).max(1).values
        learner.descend(F.mse_loss(learner.model(states)[:, 0], wanted))


@case(None, 4, 8)
def few_possible_inputs(bits):
    learner = Learner(nn.Linear(bits, 3))
    for _ in range(12):
        x = torch.randint(2, (16, bits)).float()
        learner.step(x, x.sum(1).long() % 2)
    val_x = torch.randint(2, (64, bits)).float()
    learner.score(val_x, val_x.sum(1).long() % 2)


@case("evaluation-leak")
def text_in_small_batches():
    learner, tokens = Learner(nn.EmbeddingBag(20, 3)), torch.randint(20, (48, 10))
    for batch in tokens.split(4):
        learner.step(batch, batch[:, 0] % 3)
    val_tokens = tokens[:16]
    learner.score(val_tokens, val_tokens[:, 0] % 3)


@case("evaluation-leak")
def leak_of_late_samples():
    learner, (x, y) = Learner(), points(160)
    for inputs, labels in zip(x.split(8), y.split(8), strict=True):
        learner.step(inputs, labels)
    x_test, y_test = x[128:], y[128:]
    learner.score(x_test, y_test)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


@case("evaluation-leak")
def late_evaluation_without_the_wrapper():
    learner, data = Learner(Wrapper(nn.Linear(6, 3))), dataset()
    fit(learner, data, epochs=3)
    learner.model, (val_x, val_y) = learner.model.module, data[:16]
    learner.score(val_x, val_y)


@case()
def cross_validation():
    data = dataset()
    for fold in range(3):
        learner = Learner()
        fit(learner, Subset(data, [index for index in range(48) if index % 3 != fold]), epochs=1)
        val_x, val_y = data[fold::3]
        learner.score(val_x, val_y)


@case(None, "apart")
@case("evaluation-leak", "leaky")
def folds_that_take_turns(how):
    data, learners = dataset(), [Learner() for _ in range(3)]
    for fold in [0, 1, 2] * 2:
        kept = [index for index in range(48) if index % 3 != fold or how == "leaky"]
        fit(learners[fold], Subset(data, kept), epochs=1)
        val_x, val_y = data[fold::3]
        learners[fold].score(val_x, val_y)


@case("evaluation-leak")
def ensemble():
    data, learners = dataset(), [Learner(), Learner()]
    for x, y in DataLoader(data, 8, shuffle=True):
        for learner in learners:
            learner.step(x, y)
    val_x, val_y = data[:16]
    learners[0].score(val_x, val_y)


@case()
def evaluates_with_gradients_on():
    learner, (val_x, val_y) = Learner(), points()
    print(F.cross_entropy(learner.model(val_x), val_y))
    fit(learner, dataset())
    learner.score(val_x, val_y)


@case()
def meta_learning():
    learner = Learner()
    for _ in range(6):
        (support, support_y), (val_x, val_y) = points(8), points(8)
        weights = dict(learner.model.named_parameters())
        loss = F.cross_entropy(learner.model(support), support_y)
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        adapted = {name: each - 0.1 * change for (name, each), change in zip(weights.items(), gradients, strict=True)}
        learner.descend(F.cross_entropy(torch.func.functional_call(learner.model, adapted, val_x), val_y))
        learner.score(val_x, val_y)


@case()
def gan():
    generator, critic = Learner(nn.Linear(2, 6)), Learner(nn.Linear(6, 1))
    data, fixed_noise, ones = dataset(), torch.randn(8, 2), torch.ones(8, 1)
    for _ in range(3):
        for real, _ in DataLoader(data, 8, shuffle=True):
            fake = generator.model(torch.randn(8, 2))
            critic.descend(F.binary_cross_entropy_with_logits(critic.model(real) - critic.model(fake.detach()), ones))
            generator.descend(F.binary_cross_entropy_with_logits(critic.model(fake), ones))
        with torch.no_grad():
            generator.model(fixed_noise)


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(6), y


@case("evaluation-leak", "twice")
@case(None, "once")
def augmented_and_split(how):
    learner, data = Learner(), Augmented(*points(64))
    first, held_out = random_split(data, [48, 16])
    fit(learner, random_split(data, [48, 16])[0] if how == "twice" else first, epochs=1)
    for x, y in DataLoader(held_out, 8):
        learner.score(x, y)


@case("evaluation-leak", "own_seed", ranks=2)
@case(None, "one_seed", ranks=2)
def split_on_two_ranks(how):
    data, seed = dataset(64), torch.distributed.get_rank() * (how == "own_seed")
    learner, (part, _) = Learner(), random_split(data, [48, 16], torch.Generator().manual_seed(seed))
    for x, y in DataLoader(part, 8, sampler=torch.utils.data.DistributedSampler(part)):
        learner.step(x, y)


@case()
def node_classification():
    learner, (nodes, labels), val_mask = Learner(), points(), torch.arange(48) >= 32
    for _ in range(10):
        learner.descend(F.cross_entropy(learner.model(nodes)[~val_mask], labels[~val_mask]))
        with torch.no_grad():
            print(F.cross_entropy(learner.model(nodes)[val_mask], labels[val_mask]))


@case()
def known_users_with_new_items():
    learner, users = Learner(nn.Bilinear(6, 6, 3)), torch.randn(16, 6)
    for _ in range(6):
        items, labels = points(16)
        learner.descend(F.cross_entropy(learner.model(users[torch.randperm(16)], items), labels))
    learner.descend(F.cross_entropy(learner.model(torch.randn(16, 6), items), labels))
    with torch.no_grad():
        val_items = torch.randn(16, 6)
        print(learner.model(users, val_items).sum())


@case()
def full_batch_with_masks():
    learner, (x, y), known = Learner(), points(), torch.arange(48) < 30
    for _ in range(70):
        learner.descend(F.cross_entropy(learner.model(x)[known], y[known]))
        learner.model.eval()
        with torch.no_grad():
            report(0, val_loss=F.cross_entropy(learner.model(x)[~known], y[~known]))
        learner.model.train()
