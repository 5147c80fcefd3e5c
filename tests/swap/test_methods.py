from dataclasses import replace

import pytest
import torch

import cfxlib
from cfxlib import CfxError
from cfxlib.data.geometry import cell_cover
from cfxlib.evaluation.protocol import make_queries
from cfxlib.method_names import METHODS
from cfxlib.methods import resolve
from cfxlib.swap.cells import cosines

SWAPS = [name for name, home in METHODS.items() if home.startswith("swap")]


@pytest.fixture(scope="module")
def query(bird_clf, birds):
    return next(q for q in make_queries(bird_clf, birds) if len(q.pool) >= 3)


@pytest.fixture(scope="module")
def views(query):
    return [sample.view() for sample in (query.sample, *query.distractors(3))]


@pytest.fixture
def swap(bird_clf, query, views):
    def run(method, views=views, **changes):
        return resolve(method, changes).run(bird_clf, views, query.target).details

    return run


@pytest.mark.parametrize("method", SWAPS)
def test_every_method_reports_what_the_head_says(bird_clf, query, swap, method):
    made = swap(method)
    cells = bird_clf.features(torch.cat([made.query[None], made.distractors])).flatten(2)
    for edit in made.search.edits:
        cells[0, :, edit.query_cell] = cells[1 + edit.distractor, :, edit.distractor_cell]
    assert made.search.flipped == (
        bird_clf.head(cells[:1].unflatten(2, (7, 7))).argmax() == query.target
    )
    assert len(made.search.edits) == 1 if method == "scout" else made.search.flipped
    assert len(made.distractors) == (1 if method in ("goyal", "scout") else 3)


@pytest.mark.parametrize("method", ["vandenhende", "wsae"])
def test_eq_12_adds_the_weighted_similarity(bird_clf, query, swap, method):
    plain = {"mask": "none", "weighted_map": False, "sequence": False} if method == "wsae" else {}
    made = swap(method, similarity="own", max_distractors=1, u=0.05, weight=2.0, **plain)
    cells = bird_clf.features(torch.stack([made.query, made.distractors[0]])).contiguous()
    similarity, totals = (cosines(cells, (7, 7)) / 0.1).log_softmax(1), {}
    for i, j in made.allowed.nonzero().tolist():
        edited = cells[:1].clone()
        edited.flatten(2)[0, :, i] = cells.flatten(2)[1, :, j]
        totals[i, j] = bird_clf.head(edited).log_softmax(1)[0, query.target] + 2 * similarity[i, j]
    first = made.search.edits[0]
    assert len(totals) == 120 and (first.query_cell, first.distractor_cell) == max(
        totals, key=totals.get
    )
    # WSAE-Net keeps the pairs with the best Eq. 11, and Vandenhende those with the best cosine.
    ranked = similarity if method == "wsae" else cosines(cells, (7, 7))
    assert ranked[made.allowed].min() >= ranked[~made.allowed].max() - 1e-5


def test_each_part_that_table_3_adds_to_the_baseline_narrows_the_pairs(swap, views):
    changes = {"max_distractors": 3, "max_edits": 1, "shortlist": 4}
    baseline = swap("goyal", **changes)
    changes |= {"distractor_mask": False, "cover": 0.4, "scaled": True}
    assert swap("goyal", **changes).search == baseline.search
    before = baseline.allowed
    for switch in (
        {"mask": "true"},
        {"sequence": True},
        {"selection": False},
        {"distractor_mask": True},
        {"distractor_sequence": True},
        {"similarity": "dino"},
    ):
        changes |= switch
        allowed = swap("goyal", **changes).allowed
        assert not (allowed & ~before).any() and 0 < allowed.sum() < before.sum(), switch
        if switch == {"mask": "true"}:
            assert torch.equal(allowed.any(1), cell_cover(views[0].mask[None], (7, 7))[0] >= 0.4)
        before = allowed


def test_dervakos_takes_the_nearest_description(swap, views):
    alike = replace(views[3], attributes=views[0].attributes)
    made = swap("dervakos", [views[0], *views[1:3] * 15, alike])
    assert {edit.distractor for edit in made.search.edits} == {30}
    assert made.allowed.any(0).nonzero()[:, 0].tolist() == list(range(30 * 49, 31 * 49))
    assert torch.equal(made.composite(), swap("goyal", [views[0], alike]).image)
    with pytest.raises(CfxError, match="needs attributes"):
        swap("dervakos", [replace(views[0], attributes=None), *views[1:]])


def test_an_empty_mask_allows_every_cell_and_is_reported(swap, views):
    blank = replace(views[0], mask=torch.zeros(224, 224, dtype=torch.bool))
    made = swap("goyal", [blank, views[1]], mask="true", shortlist=4)
    assert made.allowed.any(1).all() and "the query is empty" in made.notes[0]


def test_partswap_reads_no_annotation(swap, views):
    bare = [replace(view, keypoints=None, mask=None, attributes=None) for view in views]
    assert swap("partswap", bare).search == swap("partswap").search


def test_a_readers_score_goes_through_the_search(bird_clf, query):
    def in_place(clf, photo, distractors, target, *, weight: float = 1.0):
        places = torch.cartesian_prod(*map(torch.arange, clf.grid)).float()
        bonus = -weight * torch.cdist(places, places).repeat(1, len(distractors))
        return cfxlib.swap_cells(clf, photo, distractors, target, bonus=bonus, shortlist=16)

    result = cfxlib.explain(bird_clf, query.sample, query.pool, method=in_place, weight=50)
    assert result.flipped and result.settings == {"weight": 50}
    assert all(edit.query_cell == edit.distractor_cell for edit in result.edits)


@pytest.mark.parametrize(
    "change",
    [
        {"t": 0},
        {"u": 1.5},
        {"mask": "SAM!"},
        {"shortlist": 2.5},
        {"sequence": 3},
        {"lamda": 1},
        {"weight": "x"},
        {"weight": float("nan")},
        {"temperature": 1e-60},
    ],
)
def test_bad_settings_are_refused_by_name(change):
    with pytest.raises(CfxError, match=next(iter(change))):
        resolve("wsae", change)
