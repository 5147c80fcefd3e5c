"""Graft: real parts of the target's photos, warped onto the query until the model flips."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor

from cfxlib.cache import digest
from cfxlib.data.dataset import View
from cfxlib.data.photos import open_photo
from cfxlib.device import half_precision
from cfxlib.errors import CfxError
from cfxlib.graft.align import Box, Finder, bounds, frame, lattice, match, parts_of, placement, warp
from cfxlib.graft.blend import Canvas, Piece, Pieces, Sheet, blurred, inset, ramp
from cfxlib.graft.search import Search, tile
from cfxlib.method import Change, PositiveShare
from cfxlib.models.classifier import Classifier

VISIBLE = 2.5 / 255


@dataclass(frozen=True, eq=False, kw_only=True)
class Graft(Change):
    pieces: Any
    debug: Any


@torch.no_grad()
def graft(clf, photo, distractors, target, *, views, seed=0, max_distractors=20, donors=5, parts=6, confidence=0.5):
    count = [0]
    def margins_of(images):
        count[0] += len(images)
        with half_precision(clf.device):
            logits = torch.cat([clf(batch) for batch in images.split(8)]).float().cpu()
        return logits[:, target] - logits.index_fill(1, torch.tensor(target), -torch.inf).amax(1)

    order = sorted(range(len(distractors[:max_distractors])), key=lambda i: digest(distractors[i]))
    images = torch.cat([photo[None], distractors[order]])
    views = [views[0], *(views[1 + i] for i in order)]
    finder = Finder(images, clf.device)
    query = finder.sharp(0)
    poses = torch.tensor([match(finder.rough[0], each, seed).agreement * min(1, 1.5*each.radius/finder.rough[0].radius) for each in finder.rough[1:]])
    near = poses.argsort(descending=True, stable=True)[: 2 * donors]
    margins = margins_of(images[1 + near])
    typical = float(margins.abs().median())
    merit = poses[near] / poses.max() + 0.4 * (margins / typical).clamp(max=1.5)
    chosen = (1 + near[merit.argsort(descending=True, stable=True)[:donors]]).tolist()
    pixels = lattice(frame(photo), *photo.shape[1:])
    canvas = Canvas(photo, query, inset(pixels, frame(photo), max(photo.shape) / 60))
    search = Search(canvas, margins_of, confidence * typical)
    subjects = {i: finder.sharp(i) for i in chosen}
    ones = torch.ones_like(query.mask)
    pairs = {i: match(query, subjects[i], seed) for i in chosen}
    sheets = [canvas.object_sheet(i, "part", images[i], warp(pairs[i], query), subjects[i]) for i in chosen]
    wholes = [(Piece(sheet, ones),) for sheet in sheets]
    before, *after = search.measure([(), *wholes])
    maps = parts_of(query, parts)
    i = chosen[0]
    outside = 1 - ramp(blurred(query.mask.maximum(subjects[i].mask), max(photo.shape) / 60), 0.05, 0.4)
    spot = search.spot(canvas.plain_sheet(i, "background", images[i], outside))
    wholes.sort(key=lambda w: -min(search.margins[w] - before, 2*search.goal-before) / search.cost(w) * pairs[w[0].sheet.distractor].agreement)
    for (whole,) in wholes[:3]:
        search.grow([spot, *(Piece(whole.sheet, each) for each in maps)])
    rigid = [(Piece(canvas.object_sheet(i, "object", images[i], placement(query, subjects[i]), subjects[i]), ones),) for i in chosen]
    search.measure([one for one in rigid if search.could_win(one)])
    best = search.ranked()[0]
    if search.score(best) > 1:
        i = 1 + int(near[margins.argmax()])
        sheet = canvas.plain_sheet(i, "region", images[i], ones)
        size = complex(*frame(photo)[2:]) / 3
        tiles = [tile(sheet, complex(x * size.real, y * size.imag), size) for x, y in product(range(3), repeat=2)]
        tiles.append(search.spot(sheet))
        search.grow(tiles, best)
        search.grow(tiles)
    search.trim()
    best = search.ranked()[0]
    whole = canvas.render(best, cache(lambda i: views[i].photo()), clf.geometry.box)
    return Graft(image=clf.geometry.image(whole), photo=whole, pieces=best, debug=dict(search=search, count=count[0], images=images, wholes=wholes, subjects=subjects, pairs=pairs))
