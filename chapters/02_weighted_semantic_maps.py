# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Weighted semantic maps: keep the edits on the bird
#
# The baseline is free to edit leaves and sky. **Which cells deserve to be edited at all?**
# WSAE-Net {cite:p}`wsae` answers with two maps and their product: the cells that the classifier
# relied on, and the cells that show the object.
#
# ```{admonition} Goals
# - Compute an attribution map with LayerCAM, and an object mask with Segment Anything.
# - Multiply them into the weighted semantic map, and restrict the search with it.
# - Measure how much the quality of the mask matters.
#
# About 15 minutes to read, and about a minute to run in the `demo` profile.
# ```

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 1  # which of the surest queries the pictures follow [0..100]
cover = 0.0  # the share of a query cell that the mask must cover [0..1]

# %% tags=["imports"]
import torch
from IPython.display import HTML

from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, say, show, show_results
from cfxlib.course.tables import stored
from cfxlib.models.segmenter import Segmenter
from cfxlib.plots.style import overlay, sheet, spotlight
from cfxlib.plots.swaps import swap_player, swap_rows
from cfxlib.swap import wsae

# %%
lab = Lab(profile, data, seed, queries)
clf, query = lab.clf, lab.examples[example]
mapped = {"mask": "sam", "weighted_map": True, "cover": cover}
pair = [lab.explain(query, "goyal", **changes).details for changes in ({}, mapped)]

# %% tags=["remove-input"]
show(
    swap_rows(pair, ["any cell may be edited", "only the map's cells"]),
    f"One query, without and with this chapter's restriction ({lab.about}).",
)

# %% [markdown]
# On the left is chapter 1's search, which may take any cell from anywhere. On the right, every
# frame touches the bird in both photos. With less to choose from, that can take more edits.
#
# ## Where the classifier looked
#
# An *attribution map* gives each cell a number for how much it supports a class. LayerCAM
# {cite:p}`jiang2021` multiplies each feature $A^k$ of a cell by the gradient $b_c^k$ of the class's
# score with respect to it, and keeps what is positive. With $\phi$ for ReLU, this is the paper's
# Eq. 3:
#
# $$
# M_c = \phi\Big(\sum_k \phi(b_c^k) \cdot A^k\Big)
# $$ (layercam)
#
# The class $c$ is the *source*: these are the cells that must go for the model to change its mind.

# %% tags=["nbval-check-output"]
view = query.sample.view()
cells = clf.features(view.image[None]).requires_grad_()  # (1, channels, 7, 7)
[gradient] = torch.autograd.grad(clf.head(cells)[0, query.source], cells)
attribution = (gradient.relu() * cells.detach()).sum(1).relu().flatten()  # (49,)

assert torch.allclose(attribution, wsae.layer_cam(clf, cells, query.source)[0], atol=1e-5)
print("the three strongest cells:", sorted(attribution.topk(3).indices.tolist()))

# %% [markdown]
# ## Where the bird is
#
# Segment Anything, or SAM {cite:p}`kirillov2023`, outlines whatever object lies under a few
# *prompt* points. The paper prompts it with the photo's annotated keypoints. The mask $S_q$ is then
# shrunk to the grid, and multiplies the attribution (the paper's Eq. 4):
#
# $$
# M_{\text{sem}} = S_q \circ M_c
# $$ (semantic)
#
# The paper does not say how much of a cell the mask must cover. In the query we take any cell that
# it touches (the parameter `cover` can ask for more). In a distractor, which has cells to spare, we
# ask for 30%.

# %%
[mask] = Segmenter(size=lab.profile.settings.get("sam_size", 224)).masks(
    [view], clf.device
)  # (224, 224)
covered = mask.float().view(7, 32, 7, 32).mean((1, 3)).flatten()
on_bird = (covered >= min(cover, covered.max())) & (covered > 0)
semantic = attribution.cpu() * on_bird

assert torch.equal(semantic > 0, pair[1].allowed.any(1))  # the cells that the library may edit
print("cells left of 49:", int((semantic > 0).sum()))

# %% tags=["hide-input"]
steps = {
    "photo": view.image,
    "attribution": overlay(view.image, attribution),
    "SAM's mask": spotlight(view.image, mask),
    "mask on the grid": spotlight(view.image, on_bird),
    "their product": overlay(view.image, semantic),
}
show(
    sheet([list(steps.values())], list(steps)),
    f"The weighted semantic map step by step, as in the paper's Figure 3 ({lab.about}).",
)

# %% tags=["remove-input"]
say(
    f"Of the attribution, {1 - semantic.sum() / attribution.sum().cpu():.0%} lay off the mask and "
    f"is gone. The distractor is masked too (the paper's Eq. 5), so {int(pair[1].allowed.sum())} "
    "pairs are left of 2,401."
)

# %% [markdown]
# Step through the search that is restricted to those pairs.

# %%
HTML(swap_player(pair[1], clf.classes))

# %% [markdown]
# ## Does it help?
#
# The paper's Figures 1b and 4a put the baseline's edits beside the restricted ones. Here are the
# first queries of our run, as they come.

# %% tags=["hide-input"]
shown = lab.queries[:2]
swaps = [lab.explain(one, "goyal", **changes).details for one in shown for changes in ({}, mapped)]
show(
    swap_rows(swaps, ["baseline", "with the map"] * len(shown)),
    f"Two queries, each explained without and with the weighted semantic map ({lab.about}).",
)

# %% [markdown]
# Pictures can mislead, so we count. "WS" is the paper's name for the map.

# %%
results = lab.compare({"goyal": "goyal", "goyal + WS": ("goyal", mapped)})
show_results(
    results,
    ["flip_rate", "near_kp", "same_kp", "edits", "pairs"],
    f"The baseline without and with the map ({lab.about}).",
)

# %% tags=["remove-input"]
say(contrast(results, "near_kp", "goyal", "goyal + WS"))
say(contrast(results, "flip_rate", "goyal", "goyal + WS"))

# %% [markdown]
# The restriction has a risk that the paper does not show: a search that has used up its allowed
# cells stops without a flip. That is why every table in this book has a column for it.
#
# ## How good must the mask be?
#
# The paper's Table 6 replaces SAM's masks with true ones, in the full method that chapter 4
# completes. We add a row that users will care about. For a photo with no keypoints, the library
# prompts SAM with points on whatever a self-supervised network takes for the object. A row of true
# masks appears if the data has them.

# %%
kinds = {"SAM, keypoint prompts": "sam", "SAM, no annotations": "sam-auto"}
kinds |= {} if view.mask is None else {"true masks": "true"}
rows = {name: ("wsae", {"mask": kind}) for name, kind in kinds.items()}
masks = lab.compare(rows, quick=True, cover=cover, max_distractors=3)
show_results(
    masks,
    ["flip_rate", "near_kp", "same_kp", "edits"],
    f"WSAE-Net with each kind of mask and 3 distractors ({lab.about_quick}).",
)

# %% [markdown]
# That sample is small. These are stored results for a larger one, with 20 distractors.

# %% tags=["remove-input"]
larger = stored("masks")
show_results(
    larger,
    ["flip_rate", "near_kp", "same_kp", "edits"],
    "Stored results, shortlist of 64.",
    "masks",
)
say(
    contrast(larger[larger["data"] == "toybirds"], "near_kp", "SAM, keypoint prompts", "true masks")
)

# %% [markdown]
# ## Where it fails
#
# A mask decides what an explanation *may* say. If the classifier really does use the background,
# the map hides that. And SAM outlines what the prompts lie on, which is not always the whole bird.
# These are the photos on which its two kinds of prompt disagree most.

# %% tags=["hide-input"]
views = [one.sample.view() for one in lab.queries[:6]]
by_keypoints, by_image = (Segmenter().masks(views, clf.device, known) for known in (True, False))
overlap = (by_keypoints & by_image).sum((1, 2)) / (by_keypoints | by_image).sum((1, 2))
order = overlap.argsort()[:4].tolist()
show(
    sheet(
        [
            [spotlight(views[k].image, found[k]) for k in order]
            for found in (by_keypoints, by_image)
        ],
        [f"overlap {overlap[k]:.2f}" for k in order],
        ["keypoint prompts", "no annotations"],
    ),
    f"The least alike of {len(views)} pairs of masks; 1 is a perfect overlap ({lab.data.name}).",
)

# %% tags=["nbval-check-output", "remove-cell"]
print("the map raises Near-KP:", results.near_kp_gain["goyal + WS"] > 0.1)
print("and leaves few pairs:", results.pairs["goyal + WS"] < 2401 / 4)

# %% [markdown]
# ## What to take away
#
# - The weighted semantic map is attribution times mask. Its zeros are cells that are never edited.
# - It needs no change to the search: it only shortens the list of allowed pairs.
# - It keeps edits on the object by decree, so it cannot reveal a reliance on the background.
#   Chapter 7 hunts for such a shortcut with the mask off.
#
# ## Exercises
#
# **1.** Compute {eq}`layercam` for the target class. How many of its five strongest cells are also
# among the source's five?

# %% tags=["solution"]
for_target = wsae.layer_cam(clf, cells, query.target)[0]
shared = set(for_target.topk(5).indices.tolist()) & set(attribution.topk(5).indices.tolist())
say(f"{len(shared)} of 5. LayerCAM says where a class looks, not where two classes differ.")

# %% [markdown]
# **2.** Break the method: count a cell only if the mask covers all of it.

# %% tags=["solution"]
strict = lab.explain(query, "goyal", **mapped | {"cover": 1.0}).details
outcome = "still flips" if strict.search.flipped else f"fails: {strict.search.reason}"
say(f"{int(strict.allowed.sum())} pairs are left, and the search {outcome}.")
