# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Grafts: a photo that really flips the model
#
# A swap flips the *head*, but chapter 7 found that its pasted pixels seldom flip the network. A
# painting flips the network, but needs a diffusion model of your classes. **Can we get a picture
# that looks like a photo and changes the model's mind, with no training?** A **graft** takes real
# parts from photos of the target, bends them into the query's pose, and lets the whole network say
# which of them it needs. The method is ours, and it is what `cfxlib.explain` runs by default.
#
# > **Goals**
# >
# > - Align two animals from matched patches, by least squares.
# > - Blend one into the other part by part, and search for the few parts that flip the model.
# > - Confine a graft, catch a shortcut with it, and know where it fails.
# >
# > About 20 minutes to read, and one or two to run in the `demo` profile.

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 0  # which of the surest queries the pictures follow [0..100]
lead = 2.0  # the logits by which our own graft must put the target ahead [0..10]
tag_size = 56  # the width of the planted tag, in pixels [10..60]

# %% tags=["imports"]
import numpy as np
import torch
from IPython.display import HTML
from PIL import Image

import cfxlib
from cfxlib.course.exercises import check
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, say, show, show_results, value
from cfxlib.course.tables import stored
from cfxlib.data.tags import tagged_pair
from cfxlib.data.toybird_scenes import paint_scene
from cfxlib.graft import align
from cfxlib.graft.maps import pixels_of, ramp, sampled, without
from cfxlib.graft.subjects import Finder, parts_of
from cfxlib.plots.graft import graft_slider
from cfxlib.plots.style import overlay, sheet

# %%
lab = Lab(profile, data, seed, queries)
clf, asked = lab.clf, lab.examples[example]
result = lab.explain(asked, "graft")

# %% tags=["remove-input"]
show(result.figure(), f"A graft, and where it came from ({lab.about}).")

# %% [markdown]
# The picture on the right is an ordinary file of the photo's own size, and the probabilities over
# it are the model's answer to that file. Outside the outlines, no pixel has changed. Drag the
# slider to compare the two.

# %% tags=["remove-input"]
HTML(graft_slider(result.details, clf.classes))

# %% [markdown]
# ## Find the object
#
# The library's `Finder` looks at the query and its distractors together. The object is whatever
# finds a DINOv2 match in most of the photos, which tells a bee from its flower. SAM then draws its
# outline. A rough one would not do: each part would bring a halo of its old background along.

# %%
views = [sample.view(clf.geometry) for sample in (asked.sample, *asked.distractors(20))]
finder = Finder(torch.stack([view.image for view in views]), clf.device)
query, donor = finder.sharp(0), finder.sharp(1 + result.details.parts[0].distractor)

# %% [markdown]
# ## Align
#
# Each of the two has a `mask`, and for each patch on it some `features` and a place among its
# `points`. A place is the complex number $x + iy$. That keeps the algebra short: $z \mapsto az + b$
# turns, scales and shifts it, and $\bar z$ is its mirror image.
#
# As in chapter 7, we believe a match only if the two patches choose each other. Given matches
# $p_k \to q_k$ with weights $w_k$, the best such move has a closed form. With $\hat p$ and $\hat q$
# the weighted means,
#
# $$
# a = \frac{\sum_k w_k\, \overline{(p_k - \hat p)}\, (q_k - \hat q)}
#          {\sum_k w_k\, \lvert p_k - \hat p \rvert^2},
# \qquad b = \hat q - a \hat p
# $$


# %%
def matches(query, donor):
    cosines = query.features @ donor.features.T
    best = cosines.argmax(1)
    is_mutual = cosines.argmax(0)[best] == torch.arange(len(best))
    return query.points[is_mutual], donor.points[best[is_mutual]]


def fit(here, there, weights):
    """The a and b of each row of weights (..., matches)."""
    weights = weights / weights.sum(-1, keepdim=True)
    start, end = ((weights * points).sum(-1, keepdim=True) for points in (here, there))
    spread = (weights * (here - start).abs() ** 2).sum(-1)
    a = (weights * (here - start).conj() * (there - end)).sum(-1) / (spread + 1e-6)
    return a, end[..., 0] - a * start[..., 0]


# %% [markdown]
# Some matches are wrong, so we fit again and again, each time trusting a match less the more the
# last fit missed it. And one move cannot turn a head without the tail. So each pixel gets a fit of
# its own, in which nearby matches weigh most. This is *moving least squares*.


# %%
def trust_in(here, there, reach):
    trust = torch.ones(len(here))
    for _ in range(5):
        a, b = fit(here, there, trust)
        trust = 1 / (1 + ((a * here + b - there).abs() / reach) ** 2) ** 2
    return trust


def warp(query, donor):
    """For each pixel of the query, the place in the donor that belongs there."""
    here, there = matches(query, donor)
    plain, mirrored = (trust_in(here, aim, donor.radius / 4) for aim in (there, there.conj()))
    is_mirrored, pixels = mirrored.sum() > plain.sum(), pixels_of(query.image)
    trust, aim = (mirrored, there.conj()) if is_mirrored else (plain, there)
    nearness = 1 / (1 + ((pixels[..., None] - here).abs() / query.radius) ** 2) ** 3
    a, b = fit(here, aim, trust * nearness)
    return (a * pixels + b).conj() if is_mirrored else a * pixels + b


# %%
places = warp(query, donor)
theirs = align.warp(align.match(query, donor, seed), query)
gap = (places - theirs).abs()[query.mask > 0.5].median()
say(f"On the bird, our warp is typically {gap:.1f} pixels from the library's, which is sturdier.")

# %% [markdown]
# ## Blend
#
# First take the query's bird out and fill the hole from its surroundings, or a thick beak would
# show from behind a thin one. Then lay the warped donor on top. Colours are pasted as they are,
# since colour is often the evidence. The *parts* are clusters of the query's patches: soft maps
# that sum to 1, so that any set of them blends with no seam.


# %%
def laid_over(query, donor):
    places = warp(query, donor)
    cover = sampled(donor.mask[None], places)[0]
    return without(query.image, query.mask).lerp(sampled(donor.image, places), cover)


def blend(photo, whole, parts):
    return photo.lerp(whole, ramp(sum(parts), 0.15, 0.85))


whole, parts = laid_over(query, donor), parts_of(query, 6)

# %% tags=["hide-input"]
steps = {
    "query": query.image,
    "donor": donor.image,
    "donor, warped": sampled(donor.image, places),
    "laid over the query": whole,
    "six parts": overlay(query.image, (1 + parts.argmax(0)) * (query.mask > 0.5)),
}
show(sheet([list(steps.values())], list(steps)), f"From two photos to one ({lab.data.name}).")

# %% [markdown]
# ## Search
#
# The fourth picture is a counterfactual already, but it says only that another bird is another
# bird. We want the *least* that will do. So add one part at a time, each time the one that does
# most for the target's **margin**, its logit minus the best other. Nothing here needs a gradient or
# a split: the model is only ever called.


# %%
def margins(clf, pictures, target):
    logits = clf(torch.stack(pictures)).cpu()
    return logits[:, target] - logits.index_fill(1, torch.tensor(target), -torch.inf).amax(1)


def my_graft(clf, photo, distractors, target, *, lead):
    finder = Finder(torch.cat([photo[None], distractors]), clf.device)
    alike = [len(matches(finder.rough[0], other)[0]) for other in finder.rough[1:]]
    query, donor = finder.sharp(0), finder.sharp(1 + alike.index(max(alike)))
    whole, left, chosen = laid_over(query, donor), list(parts_of(query, 6)), []
    while left:
        scores = margins(clf, [blend(photo, whole, [*chosen, part]) for part in left], target)
        chosen.append(left.pop(scores.argmax()))
        if scores.max() > lead:
            break
    return blend(photo, whole, chosen)


# %% [markdown]
# Stopping at the very flip would give a picture that a second model, or a JPEG file, tips back.
# Hence the `lead`. Now score it, beside the library's `graft` and the pasted cells of a swap.


# %%
def file_flips(result):
    return result.pixel_flip


rows = {"pasted cells": "partswap", "my_graft": (my_graft, {"lead": lead}), "graft": "graft"}
table = lab.compare(rows, quick=True, metrics={"saved file flips": file_flips})

# %% tags=["remove-input"]
show_results(table, ["saved file flips", "area", "truth_share"], f"This run ({lab.about}).")
say(contrast(table, "area", "my_graft", "graft"))

# %% [markdown]
# ## What the library adds
#
# `my_graft` has one donor, and nothing to try when that fails. The library's `graft` aligns five,
# and prices each candidate by its area and by how badly it fits. It trims the winner to where the
# two classes really differ. It sets the lead from the margins of real photos, since logits have no
# natural scale. And it escalates:
#
# | it offers | when |
# | --- | --- |
# | parts, and a piece of the distractor's background | the objects share a pose, or stand out |
# | the whole object, unwarped | they do neither, or no part will do |
# | an object put in, or taken out | only one of the classes shows anything like it |
# | whole marks in which the pictures differ, such as a lesion | there is no object, as in a scan |
# | plain regions | no mark will do, as in a texture, or all else has failed |
#
# Last, it draws the graft from the full-size photos, and asks the model about *that* picture. If
# the flip is lost on the way, it sharpens the graft, and failing that the search goes on. It also
# asks about a JPEG copy, and prefers a graft that holds there.
#
# ### A model that cheats is shown cheating
#
# The background competes with the parts, so a **shortcut** can win. We plant one: a tag in the
# corner of every Scarlet Jay, and of no photo of its look-alike. Then we fit a model, and ask what
# would make an Azure Jay scarlet. The true answer is a red crown.

# %%
toy = Lab("demo", "", seed, queries)
jays = tagged_pair(toy.data, "Scarlet Jay", "Azure Jay", tag_size)
cheat = cfxlib.fit_head(toy.clf, jays)
scarlet, azure = ([bird for bird in jays.test if bird.label == label] for label in (0, 1))
caught = cfxlib.explain(cheat, azure[0], scarlet[:8])
show(caught.figure(), "A graft for a model that was fitted with a shortcut (toybirds).")

# %% [markdown]
# ### Ask a narrower question
#
# `within` confines the change to a mask or a box. Would the bird alone do, if the corner may not
# change? A graft that fails is an answer too, and is never passed off as a flip.

# %%
confined = cfxlib.explain(cheat, azure[0], scarlet[:8], within=azure[0].load().mask)
show(confined.figure(), "The same question, with the change confined to the bird (toybirds).")
say(confined.outcome)

# %% [markdown]
# ### When there is no part to match
#
# A camera trap asks only whether there is an animal. An empty view has no wing to warp a wing onto,
# so the graft puts a whole bird in, or takes one out. Here we paint the scenes ourselves, and so we
# know what is really behind the bird.


# %%
def view(number, bird=None):
    scene = paint_scene(np.random.default_rng(number), 512, np.array([0.5, 0.7])).reduce(2)
    if bird is not None:
        scene.paste(bird.photo, mask=Image.fromarray(bird.mask))
    return scene


empty = [view(n) for n in range(12)]
visited = [view(n, bird.load()) for n, bird in enumerate(toy.data.train[:12])]
labelled = [(photo, label) for label, some in enumerate((empty, visited)) for photo in some]
trap = cfxlib.fit_head(toy.clf, labelled)

# %%
seen, behind = view(50, azure[0].load()), view(50)
answers = {
    "put in": cfxlib.explain(trap, behind, visited),
    "taken out": cfxlib.explain(trap, seen, empty),
    "given the same view": cfxlib.explain(trap, seen, [*empty, behind]),
}
truth, on_bird = trap.geometry.image(behind), azure[0].view(trap.geometry).mask
tried = [
    trap.geometry.image(seen),
    answers["taken out"].image,
    answers["given the same view"].image,
]
errors = [255 * (image - truth)[:, on_bird].abs().mean() for image in tried]

# %% tags=["remove-input"]
pairs = [[one.original.image for one in answers.values()], [one.image for one in answers.values()]]
show(sheet(pairs, list(answers)), "Three photos, each over its graft (toybirds).")
say(
    f"Where the bird sits, the photo is {errors[0]:.0f} levels of 255 from the empty scene. "
    f"Filling the hole from its surroundings leaves {errors[1]:.0f}, and a distractor of the "
    f"same view leaves {errors[2]:.0f}. So if your camera stands still, use its own empty frames."
)

# %% [markdown]
# ### Which concepts carried it?
#
# Chapter 5's test of concepts needs only two pictures, so it explains a graft as well as a
# painting, and needs no diffusion model.

# %%
show(result.concept_figure(), f"The concepts behind the opening graft ({lab.about}).")

# %% tags=["remove-input"]
toy_grafts = stored("graft", data="toybirds")
first, last = (value(toy_grafts, "graft", f"{n} concept in a true part") for n in ("first", "20th"))
say(
    f"On the stored toybirds, the first concept's map peaks in a part that truly differs in "
    f"{first:.0%} of the grafts, and the 20th's in {last:.0%}. A map can only light up pixels that "
    "changed, so give the graft the credit for the place. What the concepts add is their shares, "
    "and the photos that they stand for."
)

# %% [markdown]
# ## On real photos
#
# These are test photos, with one set of defaults that was chosen on training photos. The judge is a
# Swin transformer that was never consulted in choosing them. It makes mistakes too, so read its
# agreement against its accuracy on real photos of the target.

# %% tags=["remove-input"]
grafts = stored("graft", row="graft")
real = grafts[~grafts["data"].str.startswith("toybirds")]
metrics = ["saved file flips", "judge_rate", "judge on real photos", "median share changed"]
show_results(real, metrics, "Grafts on real photos (stored results).")
birds = real[real["data"].str.startswith("CUB")]
say(
    f"On the birds, a grafted part brings the same keypoint to "
    f"{value(birds, 'graft', 'same keypoint'):.0%} of the keypoints that it covers. With the same "
    f"parts and no warp, it would be {value(birds, 'graft', 'same keypoint, unwarped'):.0%}. "
    f"On toybirds, {value(toy_grafts, 'graft', 'truth_share'):.0%} of the "
    "change lies in the parts that truly differ, and the planted tag takes most of the change in "
    f"{value(grafts, 'graft', 'mostly the tag'):.0%} of the jays."
)

# %% [markdown]
# Here are all three families on the same real birds. The painters use the small diffusion model
# that trains on a CPU, so their rows say little about what a large one could do.

# %% tags=["remove-input"]
families = stored("families").query("row != 'cola-dce, random concepts'")
metrics = ["saved file flips", "judge_rate", "median share changed", "fid"]
show_results(families, metrics, "The three families (stored: 20 species of CUB, ResNet-50).")

# %% [markdown]
# ## Where it fails
#
# When no part will sway the model far enough, a graft gets blunt. Here are the four photos after
# our example among those that the model is surest of, which are the hardest, each over its graft.

# %% tags=["hide-input"]
hard = [lab.explain(one, "graft") for one in lab.examples[example + 1 : example + 5]]
kinds = [" and ".join(dict.fromkeys(part.kind for part in one.details.parts)) for one in hard]
show(
    sheet(
        [[one.original.image for one in hard], [one.image for one in hard]],
        [f"{kind}: {one.details.area:.0%} changed" for kind, one in zip(kinds, hard, strict=True)],
    ),
    f"A whole object or a plain region flips the model, but points at no part ({lab.about}).",
)

# %% [markdown]
# Real photos fail in a few more ways. An outline can take the flower along with the bee, and a
# face that is turned another way can leave a second nose. Light is not matched, so a part from a
# sunny photo stands out in a dim one. And the smallest change that *this* model accepts need not
# convince anyone else: if a red fleck makes a blackbird red-winged, that is a finding about the
# model.

# %% tags=["nbval-check-output", "remove-cell"]
flips = table["saved file flips"]
print("grafts flip the saved file:", result.pixel_flip, bool(flips["graft"] >= 0.9))
print("more often than pasted cells:", bool(flips["graft"] > flips["pasted cells"]))
print("our warp is near the library's:", bool(gap < donor.radius / 4))
print("the shortcut is shown:", "background" in [part.kind for part in caught.details.parts])
print("a bird goes in and out:", all(one.flipped for one in answers.values()))
print("and best with the same view:", bool(errors[2] < errors[1] < errors[0]))

# %% [markdown]
# ## What to take away
#
# - Matched patches and least squares put a part where the same part was.
# - Search in pixels, with the whole network as the judge, and check the file that you hand over.
# - Let the background compete. An explanation that may only touch the object cannot show cheating.
# - One graft is still one photo's story. Chapter 9 asks what is true of the whole model.
#
# ## Exercises
#
# **1.** Match the light. Scale the donor by one factor, so that its mean under a mask is the
# photo's. Why might that hide the very evidence that the graft was to bring?


# %% tags=["starter"]
def relit(donor, photo, mask):
    """The donor (3, H, W), as bright under the mask (H, W) as the photo is, within 0 and 1."""


# %% tags=["check"]
if check(relit):
    on_donor = sampled(donor.mask[None], places)[0]
    matched = whole.lerp(relit(whole, query.image, query.mask), on_donor)
    show(
        sheet([[query.image, whole, matched]], ["query", "laid over", "and relit"]),
        f"The donor in the query's light ({lab.data.name}).",
    )

# %% [markdown]
# **2.** What does the lead cost? Run `my_graft` with none, and with a large one.
#
# The [solutions](solutions/08_graft.py) stand apart.
