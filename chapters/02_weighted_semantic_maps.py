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
# Chapter 1's search is free to edit leaves and sky. **Which cells deserve to be edited at all?**
# **WSAE-Net** ([Zhang et al., 2025](https://arxiv.org/abs/2511.12992)) answers with two maps and
# their product: the cells that the classifier relied on, and the cells that show the object.
#
# > **Goals**
# >
# > - Compute an attribution map with LayerCAM, and an object mask with Segment Anything.
# > - Multiply them into the weighted semantic map, and restrict the search with it.
# > - Measure how much the quality of the mask matters.
# >
# > About 15 minutes to read, and about a minute to run in the `demo` profile.

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 1  # which of the surest queries the pictures follow [0..100]
cover = 0.0  # the share of a cell that the mask must cover; 0 is any overlap [0..1]

# %% tags=["imports"]
import torch
from torch.nn.functional import adaptive_avg_pool2d

import cfxlib
from cfxlib.course.exercises import check
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, say, show, show_results
from cfxlib.course.tables import stored
from cfxlib.plots.style import overlay, sheet, spotlight
from cfxlib.plots.swaps import swap_rows

# %%
lab = Lab(profile, data, seed, queries)
clf, sam, query = lab.clf, lab.sam, lab.examples[example]
mapped = {"mask": "sam", "sam_size": sam.size, "weighted_map": True}
mapped |= {"cover": cover, "distractor_cover": cover}
free, kept = (lab.explain(query, "goyal", **changes).details for changes in ({}, mapped))

# %% tags=["remove-input"]
show(
    swap_rows([free, kept], ["any cell may be edited", "only the map's cells"]),
    f"One query, without and with this chapter's restriction ({lab.about}).",
)

# %% [markdown]
# On the left is chapter 1's search, which may take any cell from anywhere. On the right, every
# frame touches the bird in both photos. With less to choose from, that can take more edits.
#
# ## Where the classifier looked
#
# An **attribution** map gives each cell a number for how much it supports a class. LayerCAM
# ([Jiang et al., 2021](https://doi.org/10.1109/TIP.2021.3089943)) multiplies each feature $A^k$ of
# a cell by the gradient $b_c^k$ of the class's score with respect to it, and keeps what is
# positive. With $\phi$ for ReLU, this is WSAE-Net's Eq. 3:
#
# $$
# M_c = \phi\Big(\sum_k \phi(b_c^k) \cdot A^k\Big)
# $$
#
# The class $c$ is the *source*: these are the cells that must go for the model to change its mind.


# %%
def cells_and_gradient(clf, photo):
    """The photo's cells (C, 7, 7), and the gradient in them of its top class's score."""
    cells = clf.features(photo[None]).requires_grad_()
    [gradient] = torch.autograd.grad(clf.head(cells.clone()).max(), cells)
    return cells[0].detach().cpu(), gradient[0].cpu()


def layer_cam(cells, gradient):
    """One number for each of the 49 cells."""
    return (gradient.relu() * cells).sum(0).relu().flatten()


view = query.sample.view()
attribution = layer_cam(*cells_and_gradient(clf, view.image))

# %% [markdown]
# ## Where the bird is
#
# Segment Anything, or **SAM** ([Kirillov et al., 2023](https://arxiv.org/abs/2304.02643)), outlines
# whatever object lies under a few *prompt* points. The paper prompts it with the photo's annotated
# keypoints, which a `view` of a photo holds. The **mask** $S$ is then shrunk to the grid, where any
# cell that it touches counts.


# %%
def on_grid(masks, cover):
    """For masks (N, H, W), the cells (N, 49) that they touch, and cover at least that far."""
    covered = adaptive_avg_pool2d(masks.float(), 7).flatten(1)
    most = covered.amax(1, keepdim=True)  # a small bird may fill no cell that far
    return (covered > 0) & (covered >= most.clamp(max=cover))


masks = sam.masks([view], clf.device)
[on_bird] = on_grid(masks, cover)

# %% [markdown]
# The **weighted semantic map** is the product of the two (Eq. 4):
#
# $$
# M_{\text{sem}} = S \circ M_c
# $$

# %% tags=["hide-input"]
steps = {
    "photo": view.image,
    "attribution": overlay(view.image, attribution),
    "SAM's mask": spotlight(view.image, masks[0]),
    "mask on the grid": spotlight(view.image, on_bird),
    "their product": overlay(view.image, attribution * on_bird),
}
show(
    sheet([list(steps.values())], list(steps)),
    f"The map step by step, as in the paper's Figure 3; brighter is more ({lab.about}).",
)
say(f"{attribution[~on_bird].sum() / attribution.sum():.0%} of the attribution lay off the mask.")

# %% [markdown]
# ## Restrict the search
#
# A pair is allowed if its query cell is on the map and its distractor cell on that photo's mask
# (Eq. 5). The search itself stays as it was. A method that names a parameter `views` is given the
# annotations of the query and of its distractors.


# %%
def my_ws(clf, photo, distractors, target, *, views, cover, cam=layer_cam, max_distractors=1):
    own, theirs = on_grid(sam.masks(views, clf.device), cover)
    semantic_map = own * cam(*cells_and_gradient(clf, photo))
    allowed = (semantic_map > 0)[:, None] & theirs  # (49, 49)
    return cfxlib.swap_cells(clf, photo, distractors, target, allowed=allowed)


# %% tags=["nbval-check-output"]
mine = lab.explain(query, my_ws, cover=cover).details
assert mine.search.edits == kept.search.edits and torch.equal(mine.allowed, kept.allowed)
print("Ours allows the library's pairs, and makes its edits.")

# %% [markdown]
# The opening figure was one photo, like the paper's Figures 1b and 4a. Pictures can mislead, so we
# count. **Pairs allowed** is how many of the 2,401 the search may choose from for its first edit.

# %%
table = lab.compare({"baseline": "goyal", "my_ws": (my_ws, {"cover": cover})})

# %% tags=["remove-input"]
show_results(
    table, ["flip_rate", "near_kp", "same_kp", "pairs"], f"Without and with the map ({lab.about})."
)
say(contrast(table, "near_kp", "baseline", "my_ws"))

# %% [markdown]
# A search that has used up its allowed cells stops without a flip. The paper's main table does not
# show how often, but the tables in this book do.
#
# ## How good must the mask be?
#
# The paper's Table 6 replaces SAM's masks with true ones, in the full method that chapter 4
# completes. We add a row that users will care about. For a photo with no keypoints, the library
# prompts SAM with points on whatever a self-supervised network takes for the object.

# %% tags=["remove-input"]
on_toybirds = stored("masks", data="toybirds")
show_results(
    on_toybirds,
    ["flip_rate", "near_kp", "same_kp"],
    "WSAE-Net with each kind of mask (stored results: toybirds, ResNet-18).",
    of="masks",
)
say(contrast(on_toybirds, "near_kp", "SAM, keypoint prompts", "true masks"))

# %% [markdown]
# ## Where it fails
#
# A mask decides what an explanation *may* say. If the classifier really does use the background,
# the map hides that. And SAM outlines what the prompts lie on, which is not always the whole bird.
# These are the photos on which its two kinds of prompt disagree most.

# %% tags=["hide-input"]
views = [one.sample.view() for one in lab.queries[:6]]
both = [sam.masks(views, clf.device, known) for known in (True, False)]
overlap = (both[0] & both[1]).sum((1, 2)) / (both[0] | both[1]).sum((1, 2))
order = overlap.argsort()[:4].tolist()
show(
    sheet(
        [[spotlight(views[k].image, found[k]) for k in order] for found in both],
        [f"overlap {overlap[k]:.2f}" for k in order],
        ["keypoint prompts", "no annotations"],
    ),
    f"The least alike of {len(views)} pairs of masks; 1 is a perfect overlap ({lab.data.name}).",
)
say(
    f"The map is also used only as a yes or no. It still allows {table.pairs['my_ws']:.0f} "
    "pairs on average, and a cell that hardly matters costs as much to try as the strongest."
)

# %% tags=["nbval-check-output", "remove-cell"]
print("the map raises Near-KP:", table.near_kp_gain["my_ws"] > 0.05)
print("and leaves few pairs:", table.pairs["my_ws"] < 2401 / 4)

# %% [markdown]
# ## What to take away
#
# - The weighted semantic map is attribution times mask. Its zeros are cells that are never edited.
# - It needs no change to the search: it only shortens the list of allowed pairs.
# - It keeps edits on the object by decree, so it cannot reveal a reliance on the background.
#   Chapter 9 hunts for such a **shortcut**.
#
# ## Exercises
#
# **1.** Grad-CAM is LayerCAM's older relative. It gives each *channel* one weight, the mean of its
# gradient over the grid, sums the weighted channels, and keeps what is positive. Write it. Does it
# rule out more cells?


# %% tags=["starter"]
def grad_cam(cells, gradient):
    """One number for each cell, from cells (C, h, w) and their gradient."""


# %% tags=["check"]
if check(grad_cam):
    cams = lab.compare({"LayerCAM": my_ws, "Grad-CAM": (my_ws, {"cam": grad_cam})}, cover=cover)
    say(contrast(cams, "pairs", "LayerCAM", "Grad-CAM"))
    say(contrast(cams, "flip_rate", "LayerCAM", "Grad-CAM"))

# %% [markdown]
# **2.** Break the method: count a cell only if the mask covers all of it.
#
# The [solutions](solutions/02_weighted_semantic_maps.py) stand apart.
