from dataclasses import replace

import numpy as np
import pytest
import torch

import cfxlib
from cfxlib.evaluation.metrics import (
    keypoint_scores,
    parts_in,
    summarise,
    true_parts,
    truth_scores,
)
from cfxlib.evaluation.realism import fid, kid, realism


def test_keypoint_scores(birds):
    view = replace(
        birds.test[0].view(), keypoints=torch.tensor([[40.0, 10, 2], [60, 30, 5], [10, 40, 2]])
    )
    assert [parts_in(view, cell, (7, 7)) for cell in (0, 1, 7)] == [set(), {2, 5}, {2}]
    assert keypoint_scores({2, 5}, {2}) == {"near_kp": 1, "same_kp": 1}
    assert keypoint_scores({5}, {2}) == {"near_kp": 1, "same_kp": 0}
    assert keypoint_scores(set(), {2}) == {"near_kp": 0.5, "same_kp": 0}


def test_all_edits_pool_the_flipped_and_a_single_edit_counts_everyone():
    hit, miss = {"same_kp": 1.0}, {"same_kp": 0.0}
    summary = summarise(
        [
            {"flipped": True, "reason": None, "edits": [hit, miss, miss], "seconds": 1},
            {"flipped": True, "reason": None, "edits": [hit], "seconds": 2},
            {"flipped": False, "reason": "stuck", "edits": [miss] * 9, "seconds": 6},
        ]
    )
    assert (summary["attempted"], summary["flipped"], summary["reasons"]) == (3, 2, {"stuck": 1})
    assert (summary["same_kp"], summary["single_same_kp"]) == (2 / 4, 2 / 3)
    assert (summary["edits"], summary["seconds"]) == (2, 3)


def test_the_true_counterfactual_scores_full_marks(birds):
    bird, geometry = birds.test[1], cfxlib.Geometry()  # crown and belly differ from species 2
    image, parts = bird.view().image, true_parts(bird, 2, geometry)
    whole = truth_scores(image, bird.as_species(2).view().image, parts)
    assert whole["truth_share"] > 0.95 and whole["truth_found"] == 1
    assert (
        truth_scores(image, bird.with_parts(crown="red").view().image, parts)["truth_found"] == 0.5
    )
    assert (
        truth_scores(image, bird.with_parts(tail="fan").view().image, parts)["truth_share"] < 0.02
    )


def test_fid_is_the_frechet_distance():
    torch.manual_seed(0)
    real, made = torch.randn(12, 40).double(), 2 * torch.randn(12, 40).double() + 1
    first, second = np.cov(real.T), np.cov(made.T)
    root = np.sqrt(np.linalg.eigvals(first @ second).real.clip(0)).sum()
    expected = (
        (real.mean(0) - made.mean(0)).square().sum() + first.trace() + second.trace() - 2 * root
    )
    assert fid(real, made) == pytest.approx(float(expected), rel=1e-4)
    unchanged = realism(real, real)
    assert abs(unchanged["fid"]) < 1e-3 < unchanged["sfid"]
    assert realism(real, made)["kid"] > unchanged["kid"]


def test_kid_is_unbiased_for_pictures_that_were_hardly_changed():
    rng = torch.Generator().manual_seed(0)
    sets = [torch.randn(8, 6, generator=rng) for _ in range(80)]
    paired = np.mean([kid(real, real) for real in sets])
    assert paired < -0.5 and abs(np.mean([realism(real, real)["kid"] for real in sets])) < 0.2
