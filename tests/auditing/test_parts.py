import io
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps
from scipy import stats

import cfxlib
from cfxlib.auditing import census
from cfxlib.auditing.findings import findings
from cfxlib.auditing.flaws import duplicates
from cfxlib.auditing.jobs import gathered
from cfxlib.auditing.scenes import INNER, Scenes, place_of
from cfxlib.auditing.shortcuts import _verdict, most_suspect
from cfxlib.data.dataset import Dataset, HeldSample
from cfxlib.evaluation.judging import TOYBIRDS_JUDGE


def held(name, photo, **more):
    return HeldSample(name=name, get=lambda: photo, **more)


def test_copies_are_found_and_look_alikes_are_not(birds, colour_clf):
    photos = [sample.load().photo for sample in birds.train[:4]]
    photos[1].save(saved := io.BytesIO(), "JPEG", quality=60)
    copies = [photos[0].resize((150, 150)), Image.open(saved), ImageOps.mirror(photos[2])]
    test = [held(f"copy {n}", photo) for n, photo in enumerate(copies)]
    skies = [Image.new("RGB", (99, 99), (90, 140, blue)) for blue in (230, 233)]
    test += [*birds.test, held("sky", skies[0])]
    found = duplicates(colour_clf, [*birds.train, held("other sky", skies[1])], test)
    assert found == {f"copy {n}": birds.train[n].name for n in range(3)}


def test_a_fixed_cameras_frames_of_different_things_are_no_copies(colour_clf):
    grain = torch.rand(24, 24, 3, generator=torch.Generator().manual_seed(0))
    bench = Image.fromarray((255 * grain).byte().numpy()).resize((256, 256))
    ImageDraw.Draw(dented := bench.copy()).ellipse((100, 100, 114, 114), "black")
    test = [held("dented", dented), held("the same", bench)]
    assert duplicates(colour_clf, [held("bench", bench)], test) == {"the same": "bench"}


def concrete(seed, is_cracked, is_stamped):
    draws, noise = random.Random(seed), torch.Generator().manual_seed(seed)
    photo = Image.fromarray((150 + 25 * torch.rand(224, 224, generator=noise)).byte().numpy())
    if is_cracked:  # from edge to edge
        start, end = draws.uniform(30, 194), draws.uniform(30, 194)
        line = [(x, start + (end - start) * x / 224 + draws.gauss(0, 3)) for x in range(0, 232, 7)]
        ImageDraw.Draw(photo).line([point[:: (-1) ** seed] for point in line], 40, 3)
    if is_stamped:
        ImageDraw.Draw(photo).text((150, 200), "SITE 07", 255, font_size=18)
    return held(str(seed), photo.convert("RGB"))


@pytest.mark.parametrize("is_stamped", [False, True])
def test_a_crack_that_reaches_the_edge_is_no_mark_and_hides_no_stamp(colour_clf, is_stamped):
    cracked = [concrete(seed, True, is_stamped) for seed in range(8)]
    sound = [concrete(seed, False, False) for seed in range(8, 16)]
    scenes = Scenes(colour_clf, (0, 1), [cracked, sound])
    marks = list(scenes.marks(0, scenes.taught[0]).values())
    assert not scenes.has_objects
    assert (marks and place_of(marks)) == ("at the bottom right" if is_stamped else [])


def test_counts_are_complete_across_chunks(colour_clf, monkeypatch):
    monkeypatch.setattr(census, "CHUNK", 7)
    generator = torch.Generator().manual_seed(0)
    colours, labels = torch.rand(40, 3, generator=generator), [n % 3 for n in range(40)]
    samples = [
        held(str(n), colour[:, None, None].expand(3, 224, 224), label=labels[n])
        for n, colour in enumerate(colours)
    ]
    counted = census.Census(colour_clf, Dataset("x", colour_clf.classes, tuple(samples)), 0)
    said = colours.argmax(1).tolist()
    assert sorted(counted.counts.elements()) == sorted(zip(labels, said, strict=True))
    assert {label for pair in counted.rival_pairs() for label in pair} == {0, 1, 2}
    right = counted.photos(1, 99, held_out=True, right=True)
    assert {s.name for s in right} == {str(n) for n in range(40) if labels[n] == said[n] == 1}


@given(st.integers(0, 999), st.floats(-0.1, 0.5), st.integers(6, 40))
def test_a_verdict_is_scipys_one_sided_t_test(seed, effect, count):
    shares = effect + 0.3 * torch.randn(count, generator=torch.Generator().manual_seed(seed))
    is_sure = stats.ttest_1samp(shares, 0, alternative="greater").pvalue < 0.001
    verdict = _verdict(shares, 0.1)
    assert (verdict["verdict"] == "found") == (is_sure and shares.mean() >= 0.1)
    interval = stats.ttest_1samp(shares, 0).confidence_interval()
    assert (verdict["low"], verdict["high"]) == pytest.approx(tuple(interval), abs=1e-4)


@pytest.mark.parametrize(("share", "is_most"), [(0.33, False), (0.67, True)])
def test_a_part_is_called_most_of_the_change_only_if_it_is(share, is_most):
    right = {"right": 4, "of": 4, "low": 0.5, "high": 1}
    group = {"name": "crown", "share": share, "photos": 1}
    survey = {"source": "a", "target": "b", "of": 3, "groups": [group]}
    empty = {name: [] for name in ("shortcuts", "duplicates", "mistakes", "confusions", "tests")}
    told = findings(right | empty | {"accuracy": 1, "classes": [right], "surveys": [survey]})
    assert ("mostly change the crown" in told[-1]["text"]) == is_most


def test_every_pair_with_a_mark_is_tested():
    assert most_suspect([0.2, 2, 0.9, 2, 2], 2) == [1, 3, 4]
    assert most_suspect([0.2, 2, 0.9, 0.1], 2) == [1, 2]


def test_places_are_put_in_words():
    def spot(row, column):
        mark = torch.zeros_like(INNER)
        mark[row : row + 2, column : column + 2] = True
        return mark

    assert place_of([spot(12, 11)] * 5) == "at the bottom right"
    assert place_of([spot(0, 6)] * 5) == "at the top"
    assert place_of([spot(n, 12 - n) for n in range(0, 12, 2)]) == "in varying places"
    assert place_of([~INNER] * 5) == "along the edges"


def test_jobs_go_on_after_a_stop_and_a_process_starts_with_its_share(empty_cache, monkeypatch):
    worked = []

    def work(job):
        if len(worked) == 3 and "stopped" not in worked:
            worked.append("stopped")
            raise KeyboardInterrupt
        worked.append(job)
        return {"square": job**2}

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(KeyboardInterrupt):
        gathered("squaring", range(6), int, work)
    assert gathered("squaring", range(6), int, work) == [{"square": n**2} for n in range(6)]
    assert worked == [1, 3, 5, "stopped", 0, 2, 4]


@pytest.mark.parametrize("method", ["graft", "partswap"])
def test_a_survey_finds_the_true_part_whatever_the_order(birds, method):
    clf = cfxlib.load_classifier(TOYBIRDS_JUDGE)  # it has learnt the true parts
    azure, scarlet = birds.train[6::12][:3], birds.train[7::12]  # they differ in the crown alone
    one, other = (
        cfxlib.survey(clf, azure[::step], scarlet[::step], method, parts=birds.parts)
        for step in (1, -1)
    )
    assert torch.equal(one.heat, other.heat) and one.heat.sum() == pytest.approx(1)
    assert [(g.name, g.share) for g in one.groups] == [(g.name, g.share) for g in other.groups]
    assert one.groups[0].name in ("crown", "eye", "nape") and one.groups[0].share > 0.5
    assert one.groups[0].concepts and one.figure().axes
