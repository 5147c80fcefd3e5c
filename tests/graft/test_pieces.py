"""Warps, masks and the search, against answers that can be worked out by hand."""

import cmath
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import normalize
from torchvision.transforms.functional import to_tensor

from cfxlib import Geometry
from cfxlib.data.photos import open_photo
from cfxlib.graft.align import match, placement, warp
from cfxlib.graft.blend import Canvas, Piece
from cfxlib.graft.donors import share_poses
from cfxlib.graft.framing import Original
from cfxlib.graft.maps import (
    defringed,
    edgeless,
    lattice,
    matted,
    pixels_of,
    sampled,
    solid,
    unlikeness,
    without,
)
from cfxlib.graft.search import Search
from cfxlib.graft.subjects import Subject, parts_of

PIXELS = pixels_of(torch.empty(96, 128))
POINTS = lattice((40, 24, 88, 72), 8, 8).flatten()
FEATURES = normalize(torch.randn(64, 384, generator=torch.Generator().manual_seed(0)), dim=1)


def subject(points):
    mask = (PIXELS[..., None] - points).abs().amin(2) < (points[1] - points[0]).abs() * 0.72
    return Subject(torch.zeros(3, 96, 128), mask.float(), points, FEATURES, torch.ones(64))


def warp_error(moved, given=None):
    """How far, at most, the warp that is fitted to `given` points lies from the true one."""
    query, donor = subject(POINTS), subject(moved(POINTS) if given is None else given)
    found = warp(match(query, donor, seed=0), query)
    return (found - moved(PIXELS))[28:68, 44:84].abs().max()


@pytest.mark.parametrize(
    "moved",
    [
        lambda z: z + 9 - 4j,
        lambda z: cmath.rect(0.8, 0.5) * (z - 64 - 48j) + 60 + 50j,
        lambda z: 128 - z.conj(),
    ],
    ids=["shifted", "turned and shrunk", "mirrored"],
)
def test_a_rigid_move_is_recovered(moved):
    assert warp_error(moved) < 0.1


def test_objects_share_poses_if_their_parts_keep_their_places_among_each_other():
    generator = torch.Generator().manual_seed(0)
    shifted = [subject(POINTS + step) for step in (0, 5, 9j, -7)]
    shuffled = [
        replace(one, features=FEATURES[torch.randperm(64, generator=generator)]) for one in shifted
    ]
    assert share_poses(shifted, seed=0)
    assert not share_poses(shuffled, seed=0) and not share_poses(shifted[:1], seed=0)


def test_wrong_matches_do_not_bend_the_warp():
    given = POINTS + 9
    given[5::7] = given[5::7].roll(4)
    assert warp_error(lambda z: z + 9, given) < 1


def test_the_warp_follows_a_bend_that_no_rigid_move_can():
    # The bend is 6 pixels deep, so the best rigid move is about 3 out.
    assert warp_error(lambda z: z + 6j * ((z.real - 64) / 20) ** 2) < 2


def test_a_short_tail_is_not_blown_up_to_cover_a_long_one():
    body, tail = POINTS[:56] - 30, torch.arange(8.0) * 6 + 6
    query, donor = (subject(torch.cat([body, 55 + 45j + size * tail])) for size in (1, 0.6))
    found = warp(match(query, donor, seed=0), query)
    # Across the tail, the donor is read at the body's scale, and not at 0.6 of it.
    assert (found[50, 85] - found[40, 85]).abs() / 10 == pytest.approx(1, abs=0.1)


def test_a_placed_object_has_the_size_and_the_place_asked_for():
    query, donor = subject(POINTS), subject(POINTS + 20)
    points = placement(query, donor, torch.tensor(30 + 40j), 15)
    placed = sampled(donor.mask[None], points)[0]
    assert placed.sum() == pytest.approx(torch.pi * 15**2, rel=0.05)
    assert ((placed * PIXELS).sum() / placed.sum() - (30 + 40j)).abs() < 1


def test_the_focus_is_where_the_others_attention_is_though_its_own_strays():
    face, ear = POINTS[27], POINTS[7]

    def attending(place):
        salience = 0.3 + 6 * (-(((POINTS - place).abs() / 7) ** 2)).exp()
        return replace(subject(POINTS), salience=salience / salience.mean())

    # The others' patches come in another order, so only their features can pair them.
    order = torch.randperm(64, generator=torch.Generator().manual_seed(0))
    other = replace(subject(POINTS), features=FEATURES[order])
    other = replace(other, salience=attending(face).salience[order])
    assert (attending(ear).focus([]) - ear).abs() < 9
    assert attending(ear).focus([other] * 3) == face


def test_parts_share_out_every_pixel():
    torch.testing.assert_close(parts_of(subject(POINTS), 5).sum(0), torch.ones(96, 128))


def test_a_filled_hole_keeps_nothing_of_what_was_in_it():
    hole = (PIXELS - 64 - 48j).abs() < 25
    green = torch.tensor([0.2, 0.6, 0.3])[:, None, None].expand(3, 96, 128)
    torch.testing.assert_close(without(green.where(~hole, 1.0), hole), green, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(224, 224), (767, 515)])
def test_a_filled_hole_has_the_shading_and_the_grain_around_it(shape):
    pixels = pixels_of(torch.empty(shape))
    shading = (0.2 + 0.3 * pixels.real / shape[1] + 0.3 * pixels.imag / shape[0]).expand(3, -1, -1)
    grain = 0.02 * torch.randn(shading.shape, generator=torch.Generator().manual_seed(0))
    hole = (pixels - complex(0.3 * shape[1], 0.3 * shape[0])).abs() < 0.1 * shape[1]
    error = (without((shading + grain).where(~hole, 1.0), hole) - shading)[:, hole]
    assert error.mean().abs() < 0.005 and error.std() == pytest.approx(0.02, rel=0.2)


def test_a_solid_mask_has_no_hole_and_no_speck():
    distance = (PIXELS - 50 - 48j).abs()
    mask = solid(((distance > 15) & (distance < 25)) | ((PIXELS - 115 - 10j).abs() < 3), 25)
    assert (mask[48, 50], mask[10, 115]) == (1, 0)


def test_the_search_takes_the_tiles_that_count_and_no_others():
    def margins_of(images):  # two cells of a 3 x 4 grid count, and both are needed
        return images[:, :, :32, :32].mean((1, 2, 3)) + images[:, :, 64:, 96:].mean((1, 2, 3)) - 1.2

    ones = torch.ones(96, 128)
    canvas = Canvas(torch.zeros(3, 96, 128), subject(POINTS), ones)
    sheet = canvas.plain_sheet(1, "region", torch.ones(3, 96, 128), PIXELS, ones)
    tiles = [sheet.tile(x, y, x + 32, y + 32) for y in (0, 32, 64) for x in (0, 32, 64, 96)]
    search = Search(canvas, margins_of, 0.3, 0.05, 0 * ones, {}, {(): -1.2})
    search.grow(tiles)
    assert set(search.best()) == {tiles[0], tiles[11]}


def test_an_island_that_does_nothing_is_trimmed_away():
    ones = torch.ones(96, 128)
    canvas = Canvas(torch.zeros(3, 96, 128), subject(POINTS), ones)
    sheet = canvas.plain_sheet(1, "part", torch.ones(3, 96, 128), PIXELS, ones)
    both = Piece(sheet, sheet.tile(20, 20, 60, 60).weight + sheet.tile(85, 50, 115, 80).weight)
    search = Search(canvas, lambda x: x[:, 0, 40, 40], 0.5, 0.1, 0 * ones, {}, {(): 0})
    search.measure((both,))
    search.trim()
    picture = canvas.blend(search.best())
    assert picture[0, 40, 40] == 1 and not picture[:, :, 75:].any()


@pytest.mark.parametrize("weak", [1, 2])
def test_of_two_like_pieces_the_weaker_examples_loses_though_a_little_smaller(weak):
    ones = torch.ones(96, 128)
    canvas = Canvas(torch.zeros(3, 96, 128), subject(POINTS), ones)
    pieces = [
        canvas.plain_sheet(donor, "region", torch.ones(3, 96, 128), PIXELS, ones).tile(*box)
        for donor, box in [(weak, (20, 20, 60, 60)), (3 - weak, (18, 18, 62, 62))]
    ]
    for handicaps, winner in [({}, weak), ({weak: 0.2}, 3 - weak)]:
        search = Search(canvas, lambda x: x[:, 0, 40, 40], 0.5, 0.1, 0 * ones, handicaps, {(): 0})
        search.measure(*((piece,) for piece in pieces))
        assert search.best()[0].sheet.donor == winner


def test_a_new_colour_is_a_difference_and_a_shifted_edge_is_not():
    before = torch.zeros(3, 96, 128)
    before[:, 20:60, 15:45] = 1
    after = before.roll(4, 2)
    after[0, 40:60, 90:110] = 0.7
    differs = unlikeness(after, before, unit=1, discount=1)
    assert differs[50, 100] == pytest.approx(1, abs=0.01) and differs[:, :60].max() == 0
    assert unlikeness(after, before, unit=1, discount=0)[:, :60].max() > 0.9
    assert unlikeness(before, before, unit=1, discount=1).max() == 0


def test_an_outline_is_edgeless_only_where_the_colour_goes_on():
    image, mask = torch.zeros(3, 96, 128), torch.zeros(96, 128)
    image[0, 24:] = 1  # a red body, which goes on below a mask of its top
    mask[24:60] = 1
    assert edgeless(image, mask, 4)[[24, 60], 64].tolist() == [0, 1]


def test_a_fringe_of_sky_is_cut_from_a_mask_and_a_yellow_rim_is_not():
    image, mask = torch.ones(3, 224, 224), torch.zeros(224, 224)
    image[:, 60:160, 60:160] = 0.1
    image[:, 60:160, 160] = torch.tensor([0.9, 0.7, 0.0])[:, None]
    mask[59:161, 59:161] = 1
    assert defringed(image, mask)[110, [59, 60, 110, 160]].tolist() == [0, 1, 1, 1]


def test_a_half_faded_piece_mixes_two_coats_but_leaves_no_ghost_of_an_outline():
    def square(side, colour):
        mask = ((PIXELS - 64 - 48j).real.abs().maximum((PIXELS - 64 - 48j).imag.abs()) < side) * 1.0
        image = 0.5 + mask * (torch.tensor(colour)[:, None, None] - 0.5)
        return replace(subject(POINTS), image=image, mask=mask)

    red, blue = square(30, [1.0, 0, 0]), square(22, [0, 0, 1.0])
    canvas = Canvas(red.image, red, torch.ones(96, 128))
    sheet = canvas.object_sheet(1, "object", blue, PIXELS)
    half = canvas.blend((Piece(sheet, torch.full((96, 128), 0.5)),))
    assert half[:, 48, 64].tolist() == pytest.approx([0.5, 0, 0.5], abs=0.01)
    assert half[:, 48, 64 + 27].tolist() == pytest.approx([0.5, 0.5, 0.5], abs=0.01)


@pytest.mark.parametrize(("right", "price"), [(0, 0), (32, 0.225), (64, 0.3), (128, 0)])
def test_half_a_face_costs_more_than_all_or_none(right, price):
    image, ones = torch.zeros(3, 96, 128), torch.ones(96, 128)
    canvas = Canvas(image, subject(POINTS), ones)
    plain = canvas.plain_sheet(1, "region", image + 1, PIXELS, ones)
    search = Search(canvas, None, 1, 0, 0 * ones, {}, {})
    without_face, with_face = (
        search.cost((Piece(sheet, (PIXELS.real < right).float()),))
        for sheet in (plain, replace(plain, face=0.3 * ones / ones.sum()))
    )
    assert with_face - without_face == pytest.approx(price, abs=1e-4)


def test_a_matte_drops_the_ground_between_the_legs():
    x, y = (PIXELS - 64 - 48j).real.abs(), (PIXELS - 64 - 48j).imag.abs()
    ant, outline = (x.minimum(y) < 5) & (x.maximum(y) < 30), x.maximum(y) < 30
    ground = 0.7 + 0.1 * torch.rand(3, 96, 128, generator=torch.Generator().manual_seed(0))
    kept = matted(ground.where(~ant, 0.1), outline.float()) > 0.5
    assert (kept != ant).sum() < 0.1 * ant.sum()


@given(st.tuples(st.integers(40, 900), st.integers(40, 900)), st.integers(0, 3))
def test_a_widened_view_stays_in_the_photo_and_keeps_each_pixels_place(size, turns):
    geometry, mask = Geometry(40, 32), torch.zeros(32, 32)
    mask[10:20, :5] = 1
    seen = Original(Image.new("L", size), geometry.box(size), mask.shape)
    wide, view = seen.widened(mask.rot90(turns))
    places = wide.locate(pixels_of(torch.empty(wide.shape)))
    torch.testing.assert_close(places[view], seen.locate(pixels_of(mask)), atol=1e-3, rtol=0)
    left, top, right, bottom = wide.crop
    assert min(left, top, size[0] - right, size[1] - bottom) > -1e-3
    grew = [abs(new - old) > 1e-3 for new, old in zip(wide.crop, seen.crop, strict=True)]
    assert grew == [side == -turns % 4 for side in range(4)]


@given(st.floats(0.3, 7), st.floats(-90, 130), st.floats(-90, 130))
def test_reading_a_piece_of_a_photo_gives_what_reading_all_of_it_does(step, x, y):
    photo = open_photo(torch.rand(3, 61, 83, generator=torch.Generator().manual_seed(0)))
    points, factor = step * pixels_of(torch.empty(9, 9)) + complex(x, y), int(max(step, 1))
    assume(abs(step - round(step)) > 0.01)
    whole = sampled(to_tensor(photo.reduce(factor)), points / factor, "bicubic").clamp(0, 1)
    found = Original(photo, (0, 0, 83, 61), torch.Size([61, 83])).colours(points)
    torch.testing.assert_close(found, whole, atol=1e-4, rtol=0)
