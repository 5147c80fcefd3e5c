from dataclasses import replace

import pytest
import torch

from cfxlib import CfxError
from cfxlib.data.dataset import View
from cfxlib.data.geometry import cell_cover
from cfxlib.evaluation.protocol import make_queries
from cfxlib.evaluation.records import swap_query
from cfxlib.methods import method_settings
from cfxlib.swap import maps
from cfxlib.swap.methods import swap
from cfxlib.swap.settings import SWAP_METHODS


@pytest.fixture(scope="module")
def query(bird_clf, birds):
    return next(q for q in make_queries(bird_clf, birds) if len(q.pool) >= 3)


@pytest.mark.parametrize("method", SWAP_METHODS)
def test_every_method_reports_what_the_head_says(bird_clf, query, method):
    made = swap_query(bird_clf, query, method_settings(method))
    cells = bird_clf.features(
        torch.stack([v.image for v in (made.query, *made.distractors)])
    ).flatten(2)
    for edit in made.search.edits:
        cells[0, :, edit.query_cell] = cells[1 + edit.distractor, :, edit.distractor_cell]
    assert made.search.flipped == (
        bird_clf.head(cells[:1].unflatten(2, (7, 7))).argmax() == query.target
    )
    assert len(made.search.edits) == 1 if method == "scout" else made.search.flipped


def test_eq_12_adds_the_weighted_similarity(bird_clf, query):
    settings = method_settings(
        "vandenhende", similarity="own", max_distractors=1, u=0.05, weight=2.0
    )
    made = swap_query(bird_clf, query, settings)
    cells = bird_clf.features(
        torch.stack([made.query.image, made.distractors[0].image])
    ).contiguous()
    similarity, totals = maps.similarity_score(maps.cosines(cells, (7, 7)), 0.1), {}
    for i, j in made.allowed.nonzero().tolist():
        edited = cells[:1].clone()
        edited.flatten(2)[0, :, i] = cells.flatten(2)[1, :, j]
        totals[i, j] = bird_clf.head(edited).log_softmax(1)[0, query.target] + 2 * similarity[i, j]
    first = made.search.edits[0]
    assert len(totals) == 120 and (first.query_cell, first.distractor_cell) == max(
        totals, key=totals.get
    )


def test_each_switch_narrows_the_pairs(bird_clf, query):
    settings, before = (
        method_settings(
            "goyal", max_distractors=3, max_edits=1, shortlist=4, distractor_mask=False
        ),
        None,
    )
    for switch in (
        {},
        {"mask": "true"},
        {"sequence": True},
        {"selection": False},
        {"distractor_mask": True},
        {"distractor_sequence": True},
        {"similarity": "dino"},
    ):
        settings = settings.changed(**switch)
        made = swap_query(bird_clf, query, settings)
        if before is not None:
            assert not (made.allowed & ~before).any() and made.allowed.sum() < before.sum(), switch
        before = made.allowed
    assert (cell_cover(made.query.mask[None], (7, 7))[0, before.any(1)] >= settings.cover).all()


def test_dervakos_takes_the_nearest_description(bird_clf, query):
    views = [sample.view() for sample in query.pool[:3]]
    own = query.sample.view()
    views[2] = replace(views[2], attributes=own.attributes)
    made = swap(bird_clf, own, views, query.target, method_settings("dervakos"))
    assert {edit.distractor for edit in made.search.edits} == {2}
    with pytest.raises(CfxError, match="needs attributes"):
        swap(bird_clf, View(own.image), views, query.target, method_settings("dervakos"))


def test_an_empty_mask_allows_every_cell_and_is_reported(bird_clf, query):
    blank = replace(query.sample.view(), mask=torch.zeros(224, 224, dtype=torch.bool))
    made = swap(
        bird_clf, blank, [query.pool[0].view()], query.target, method_settings("goyal", mask="true")
    )
    assert made.allowed.any(1).all() and "the query is empty" in made.notes[0]


def test_partswap_reads_no_annotation(bird_clf, query):
    made = swap_query(bird_clf, query, method_settings("partswap"))
    bare = [View(view.image) for view in (made.query, *made.distractors)]
    assert (
        swap(bird_clf, bare[0], bare[1:], query.target, method_settings("partswap")).search
        == made.search
    )


@pytest.mark.parametrize(
    "change",
    [
        {"t": 0},
        {"u": 1.5},
        {"mask": "SAM!"},
        {"shortlist": 2.5},
        {"sequence": 1},
        {"lamda": 1},
        {"weight": "x"},
    ],
)
def test_bad_settings_are_refused_by_name(change):
    with pytest.raises(CfxError, match=next(iter(change))):
        method_settings("wsae", **change)
