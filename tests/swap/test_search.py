import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from cfxlib import CfxError, load_dataset, search_edits
from cfxlib.models.split import DenseHead, ResidualHead
from cfxlib.swap.scoring import Scorer, scorer_for

KINDS = ["bottleneck", "basic", "pooled", "dense", "unknown"]


def random_problem(kind, seed, rows=4, columns=3, count=2):
    torch.manual_seed(seed)
    blocks = {"bottleneck": [Bottleneck(16, 4), Bottleneck(16, 4)], "basic": [BasicBlock(16, 16)]}
    head = ResidualHead(blocks.get(kind, []), nn.Linear(16, 4))
    if kind == "dense":
        head = DenseHead(nn.Linear(16 * rows * columns, 12), nn.Linear(12, 12), nn.Linear(12, 4))
    if kind == "unknown":
        head = nn.Sequential(
            nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16 * rows * columns, 4), nn.Tanh()
        )
    for module in head.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                tensor.data.uniform_(0.3, 1.2)
    cells = 3 * torch.randn(1 + count, 16, rows, columns).relu()
    return head.eval().requires_grad_(False), cells[0], cells[1:]


def scores_by_brute_force(head, cells, donors, target, pairs):
    edited = cells.repeat(len(pairs), 1, 1, 1).contiguous()
    for copy, (cell, donor) in zip(edited, pairs, strict=True):
        copy.flatten(1)[:, cell] = donors[donor]
    return torch.cat([head(batch) for batch in edited.split(32)]).double().log_softmax(1)[:, target]


def assert_greedy(head, query, distractors, target, allowed, bonus, max_edits=None):
    """Every edit is the best that brute force finds among the pairs still open."""
    found = search_edits(
        head, query, distractors, target, allowed=allowed, bonus=bonus, max_edits=max_edits
    )
    cells, donors = query.contiguous().clone(), distractors.permute(0, 2, 3, 1).flatten(0, 2)
    pairs = [tuple(pair) for pair in allowed.nonzero().tolist()]
    for edit in found.edits:
        assert head(cells[None].clone()).argmax() != target
        scores = scores_by_brute_force(head, cells, donors, target, pairs)
        totals = scores + torch.stack([bonus[pair] for pair in pairs])
        cell, donor = edit.query_cell, edit.distractor * len(allowed) + edit.distractor_cell
        assert totals[pairs.index((cell, donor))] >= totals.max() - 1e-4
        assert edit.target_probability == pytest.approx(
            float(scores[pairs.index((cell, donor))].exp()), abs=1e-4
        )
        cells.flatten(1)[:, cell] = donors[donor]
        pairs = [(i, j) for i, j in pairs if i != cell and j != donor]
    assert found.flipped == (head(cells[None].clone()).argmax() == target)
    assert found.flipped or not pairs or len(found.edits) == max_edits
    return found


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.integers(0, 10**6), st.integers(1, 5), st.integers(2, 4), st.floats(0.2, 1), st.floats(0, 2)
)
def test_the_edits_are_brute_forces(kind, seed, rows, columns, share, weight):
    head, query, distractors = random_problem(kind, seed, rows, columns)
    assert (type(scorer_for(head, query)) is Scorer) == (kind == "unknown")
    shape, original = (rows * columns, 2 * rows * columns), query.clone()
    target = int(head(query[None].clone())[0].topk(2).indices[1])
    assert_greedy(
        head, query, distractors, target, torch.rand(shape) < share, weight * torch.randn(shape), 4
    )
    assert torch.equal(query, original)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vgg16"])
def test_the_edits_are_brute_forces_on_real_photos(request, real_data, name):
    clf, dogs = request.getfixturevalue(name), load_dataset(real_data / "dog-breeds")
    cells = clf.features(torch.stack([dogs.test[index].view().image for index in (0, -1)]))
    allowed = torch.rand(49, 49, generator=torch.Generator().manual_seed(0)) < 0.1
    target = int(clf.head(cells[1:]).argmax())
    assert type(scorer_for(clf.head, cells[0])) is not Scorer
    assert assert_greedy(
        clf.head, cells[0], cells[1:], target, allowed, torch.zeros(49, 49), 2
    ).edits


@given(st.integers(0, 10**6), st.sampled_from(["bottleneck", "basic"]), st.integers(1, 150))
def test_any_number_of_donors_gets_the_heads_own_logits(seed, kind, count):
    head, query, distractors = random_problem(kind, seed, 5, 6, count=5)
    for block in head.blocks:  # most channels are shut, as in a trained network
        block.bn1.bias.data -= 1
    donors, cell = distractors.flatten(2).mT.flatten(0, 1)[:count], seed % 30
    fast, plain = (scorer(head, query)(cell, donors) for scorer in (scorer_for, Scorer))
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)


def test_changed_weights_and_hooks_are_respected():
    head, query, distractors = random_problem("bottleneck", 0)
    donors = distractors[0].flatten(1).T
    for change in (
        lambda: None,
        lambda: head.blocks[0].conv2.weight.mul_(3),
        lambda: head.blocks[1].register_forward_hook(lambda _m, _i, output: 2 * output),
    ):
        change()
        assert torch.allclose(
            scorer_for(head, query)(4, donors), Scorer(head, query)(4, donors), atol=1e-4
        )


def test_an_unknown_head_gets_bounded_batches():
    head, query, distractors = random_problem("unknown", 0, count=50)
    sizes = []
    target = int(head(query[None].clone()).argmin())
    search_edits(
        lambda x: (sizes.append(len(x)), head(x))[1], query, distractors[:40], target, max_edits=1
    )
    assert sum(sizes) > 12 * 480 and max(sizes) <= 64


@given(st.integers(0, 10**6), st.sampled_from(KINDS))
def test_a_shortlist_only_reports_true_flips_and_a_full_one_is_exact(seed, kind):
    head, query, distractors = random_problem(kind, seed)
    target = int(head(query[None].clone())[0].topk(2).indices[1])
    bonus = 0.01 * torch.randn(12, 24)  # breaks the ties of a pooled head
    exact, full, short = (
        search_edits(head, query, distractors, target, bonus=bonus, shortlist=n)
        for n in (None, 999, 3)
    )
    assert full.edits == exact.edits
    assert short.candidates <= 3 * len(short.edits)
    for edit in short.edits:
        query.flatten(1)[:, edit.query_cell] = distractors[edit.distractor].flatten(1)[
            :, edit.distractor_cell
        ]
    assert short.flipped == (head(query[None]).argmax() == target)


def test_finish_prefers_an_edit_that_flips():
    query, donors = torch.tensor([1.0, 0]).view(2, 1, 1), torch.tensor([[1, 0.9], [0.9, 1]])
    problem = (lambda cells: cells.flatten(1), query, donors[..., None, None], 1)
    bonus = torch.tensor([[0.0, -0.5]])  # the second donor gains only 0.1 in log probability
    assert [search_edits(*problem, bonus=bonus, finish=f).flipped for f in (0.3, 0.5)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("shortlist", [None, 2])
def test_scores_that_are_not_numbers_end_the_search(shortlist):
    red, green = (torch.eye(3)[k].view(3, 1, 1).repeat(1, 1, 3) for k in (0, 1))
    with pytest.raises(CfxError, match="not finite"):
        search_edits(
            lambda x: x.mean((2, 3)), red, green[None], 1, bonus=torch.full((3, 3), torch.nan)
        )
    with pytest.raises(CfxError, match="not finite"):
        search_edits(
            lambda x: (x[:, :1].amin((2, 3)) - 0.5).sqrt() * x.mean((2, 3)),
            red,
            green[None],
            1,
            shortlist=shortlist,
        )


def test_a_search_that_cannot_flip_says_why():
    def head(cells):
        return cells.mean((2, 3))

    red, green = (torch.eye(3)[k].view(3, 1, 1).repeat(1, 1, 3) for k in (0, 1))
    assert len(search_edits(head, red, green[None], 1).edits) == 2
    for target, options, reason in (
        (0, {}, "already"),
        (1, {"max_edits": 1}, "limit of 1 edit"),
        (1, {"allowed": torch.zeros(3, 3, dtype=torch.bool)}, "no pair"),
        (2, {}, "every allowed pair.*no distractor"),
    ):
        found = search_edits(head, red, green[None], target, **options)
        assert not found.flipped and re.search(reason, found.reason)
    with pytest.raises(CfxError, match="must be"):
        search_edits(head, red[None], green[None], 1)
