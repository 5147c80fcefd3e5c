# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Many distractors: swap like for like
#
# Edits now go to a few cells of the bird, but a wing may still be replaced with a beak. One
# distractor offers one pose, and often no good counterpart. **Can the search swap a part for the
# same part?** [Vandenhende et al. (2022)](https://arxiv.org/abs/2203.12892) bring in many
# distractors and a reward for similarity, and [WSAE-Net](https://arxiv.org/abs/2511.12992) adopts
# both.
#
# > **Goals**
# >
# > - Score how likely two cells are to show the same part, with no labels.
# > - Add that score to the search, and use it to drop most pairs beforehand.
# > - Assemble the whole of WSAE-Net, and see what each ingredient does.
# >
# > About 15 minutes to read, and about a minute to run in the `demo` profile.

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 0  # which of the surest queries the pictures follow [0..100]
u = 0.2  # the share of the pairs that the similarity filter keeps [0.01..1]
weight = 0.1  # lambda: how much similarity counts beside the target's probability [0..10]

# %% tags=["imports"]
import torch
from IPython.display import HTML
from torch.nn.functional import avg_pool2d, normalize

import cfxlib
from cfxlib.course.exercises import check
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, curves, say, show, show_results, value
from cfxlib.course.tables import stored
from cfxlib.models.parts import patch_features
from cfxlib.plots.style import sheet, spotlight
from cfxlib.plots.swaps import swap_player
from cfxlib.swap import wsae

# %%
lab = Lab(profile, data, seed, queries)
clf, sam, query = lab.clf, lab.sam, lab.examples[example]
result = lab.explain(query, "wsae", u=u, weight=weight)
made = result.details

# %% tags=["remove-input"]
show(
    result.figure(),
    f"WSAE-Net, choosing among {len(made.distractors)} distractors ({lab.about}, one query).",
)

# %% [markdown]
# Each edit may now come from another photo, whichever holds the best counterpart. The figure shows
# only the distractors that gave a cell.
#
# ## Which cells show the same part?
#
# The classifier's own cells are poor judges of that: it was trained to tell a red crown from a blue
# one, not to notice that both are crowns. A *self-supervised* network has never seen a label, and
# its features follow parts across species. Vandenhende et al. used SwAV. We use
# [DINOv2](https://arxiv.org/abs/2304.07193), whose 14 × 14 patches fall two by two into our cells.


# %%
def cosines(photo, distractors, device):
    """(49, 49 x distractors): how alike DINOv2 finds each query cell and each distractor cell."""
    patches, _ = patch_features([photo, *distractors], device)  # (photos, 384, 14, 14)
    unit = normalize(avg_pool2d(patches.cpu(), 2), dim=1).flatten(2).mT  # (photos, 49, 384)
    return unit[0] @ unit[1:].flatten(0, 1).T


# %% [markdown]
# With $s_i$ the unit feature vector of cell $i$, a softmax over all distractor cells gives the log
# probability that $j$ is the counterpart of $i$ (WSAE-Net's Eq. 10, with $\tau = 0.1$):
#
# $$
# L_{\text{sim}}(i, j) = \log \frac{\exp(s_i \cdot s_j / \tau)}
# {\sum_{j'} \exp(s_i \cdot s_{j'} / \tau)}
# $$


# %%
def similarity(cosine, temperature):
    return (cosine / temperature).log_softmax(1)


counterparts = similarity(cosines(made.query, made.distractors, clf.device), 0.1).exp()

# %% [markdown]
# The paper's Figure 4b shows this at work. Here is ours, for the cell that is edited first.

# %% tags=["hide-input"]
cell = made.search.edits[0].query_cell
chances = normalize(counterparts[cell].view(-1, 49)[:4], torch.inf)
panels = [spotlight(made.query, torch.arange(49) == cell)]
panels += [spotlight(made.distractors[n], row) for n, row in enumerate(chances)]
show(
    sheet([panels], ["this query cell", *(f"distractor {n}" for n in range(len(chances)))]),
    f"One query cell, and in colour the cells most like it ({lab.data.name}, DINOv2).",
)

# %% [markdown]
# ## The whole of WSAE-Net
#
# The similarity is used twice. Before the search, only the most similar share $u$ of the allowed
# pairs is kept. During the search, it joins the target's log probability $L_{\text{cls}}$ as a
# *bonus* (Eq. 12):
#
# $$
# L_{\text{total}} = L_{\text{cls}} + \lambda\, L_{\text{sim}}
# $$


# %%
def pairs_so_far(clf, views, t):
    """Chapters 2 and 3: the sequence's cells, against every cell on a distractor's mask."""
    on_bird = wsae.on_grid(sam.masks(views, clf.device), (7, 7), needed=0)
    cells = clf.features(views[0].image[None])
    [attribution] = wsae.layer_cam(clf, cells, int(clf.head(cells.clone()).argmax()))
    sequence = wsae.editing_sequence(wsae.cell_weights(attribution.cpu() * on_bird[0]), t)
    return sequence[:, None] & on_bird[1:].flatten()


def most_similar(allowed, scores, u):
    """That share of the allowed pairs which has the highest scores."""
    cut = scores[allowed].topk(max(1, round(u * int(allowed.sum())))).values[-1]
    return allowed & (scores >= cut)


def my_wsae(
    clf, photo, distractors, target, *, views, u, weight, t=0.5, score=similarity, shortlist=0
):
    scores = score(cosines(photo, distractors, clf.device), 0.1)
    allowed = most_similar(pairs_so_far(clf, views, t), scores, u)
    options = {"allowed": allowed, "bonus": weight * scores, "shortlist": shortlist}
    return cfxlib.swap_cells(clf, photo, distractors, target, **options)


# %% tags=["nbval-check-output"]
mine = lab.explain(query, my_wsae, u=u, weight=weight).details
assert mine.search.edits == made.search.edits and torch.equal(mine.allowed, made.allowed)
print("Ours allows the library's pairs, and makes its edits.")

# %% tags=["remove-input"]
say(f"Of {mine.allowed.numel():,} pairs, {int(mine.allowed.sum()):,} are left. These win:")
HTML(swap_player(mine, clf.classes))

# %% [markdown]
# ## What each ingredient does
#
# The paper's Table 4 switches two ingredients on and off: the *similarity* (its filter and its
# bonus), and chapter 3's *selection* of the weightiest cells. Every row has the map and up to 20
# distractors. To be quick, these searches score only a **shortlist** of the allowed pairs, which
# chapter 7 explains.

# %%
rows = {
    "neither": (my_wsae, {"u": 1, "weight": 0, "t": 1}),
    "similarity": (my_wsae, {"t": 1}),
    "selection": (my_wsae, {"u": 1, "weight": 0}),
    "both": my_wsae,
}
ingredients = lab.compare(rows, shortlist=lab.profile.shortlist, u=u, weight=weight)

# %% tags=["remove-input"]
metrics = ["flip_rate", "same_kp", "edits", "pairs"]
show_results(ingredients, metrics, f"Our method ({lab.about_quick}).", of="ingredients")
real = stored("losses").query("row in @rows")
caption = "The same on real birds, with the paper's Table 4 (stored: 20 species of CUB, ResNet-50)."
show_results(real, metrics, caption, "losses", of="ingredients")
say("On the real birds: " + contrast(real, "same_kp", "neither", "similarity"))
say(contrast(real, "flip_rate", "similarity", "both"))

# %% [markdown]
# ## How many distractors, and how strict a filter?
#
# More distractors mean more poses to choose from, and proportionally more pairs.

# %%
rows = {f"{n}": ("wsae", {"max_distractors": n}) for n in (1, 5, 20)}
counts = lab.compare(rows, shortlist=lab.profile.shortlist, u=u, weight=weight)

# %% tags=["hide-input"]
show(
    curves(counts, ["flip_rate", "same_kp"], "distractors"),
    f"WSAE-Net with more distractors, with 95% bands ({lab.about_quick}, n = {counts.n['1']}).",
)
say("Take 1 distractor and 20. " + contrast(counts, "flip_rate", "1", "20"))

# %% [markdown]
# The paper's Table 7 and Figure 7a vary $u$ with the sequence switched off. The pairs are
# proportional to $u$, so the question is what a small one costs.

# %% tags=["remove-input"]
real = stored("sweep_u")
show(
    curves(real, ["flip_rate", "same_kp", "edits"], "share u of the pairs kept", paper="sweep_u"),
    f"WSAE-Net as u grows (stored results: 20 species of CUB, ResNet-50, n = {real.n.iloc[0]}). "
    "Crosses are the paper's, for all of CUB.",
)
say("Take u = 1.0 and 0.1. " + contrast(real, "same_kp", "1.0", "0.1"))

# %% [markdown]
# If ranking helps the query, why not rank the distractors' cells too, by their evidence for the
# target? The paper's Table 5 reports that this loses explanations, as two short lists seldom hold
# matching parts. Each row below restricts the distractors further, as chapters 2 and 3 did the
# query. LayerCAM is seldom exactly zero, so the weighted map alone allows what the mask does.

# %% tags=["remove-input"]
real = stored("distractor_side")
caption = "With the paper's Table 5 (stored results: 20 species of CUB, ResNet-50)."
show_results(real, ["flip_rate", "same_kp", "pairs"], caption, "distractor_side", "they may give")
say(contrast(real, "flip_rate", "mask", "map and sequence"))

# %% [markdown]
# ## Where it fails
#
# However well the parts match, the result is a collage of squares. Worse, it was the *head* that
# changed its mind, about cells that have each seen much of their own photo. Paste the same squares
# as pixels, and the whole network may not agree.

# %% tags=["remove-input"]
show(
    sheet([[made.query, made.image]], ["the query", "its edits, pasted as pixels"]),
    f"The opening explanation as a picture ({lab.about}).",
)
pasted = value(
    stored("methods", data="CUB, 20 species", model="resnet50"), "wsae", "pixel_flip_rate"
)
say(f"{result.outcome} On real birds, the pixels flip it for {pasted:.0%} of WSAE-Net's results.")

# %% tags=["nbval-check-output", "remove-cell"]
print("similarity raises Same-KP:", ingredients.same_kp_gain["similarity"] > 0)
print("more distractors flip more:", counts.flip_rate["20"] >= counts.flip_rate["1"])

# %% [markdown]
# ## What to take away
#
# - Self-supervised features say which cells show the same part, without any annotation.
# - WSAE-Net is the baseline with fewer pairs (mask, sequence, filter) and a bonus (similarity).
# - A swap points at regions. For a picture that the whole network believes, we turn to diffusion.
#
# ## Exercises
#
# **1.** Eq. 10 asks which distractor cell is most like a query cell. A plain feather is like many
# others, so ask the other way round too: add the log softmax over the *query's* cells.


# %% tags=["starter"]
def two_way(cosine, temperature):
    """As `similarity`, plus the same with rows and columns exchanged."""


# %% tags=["check"]
if check(two_way):
    rows = {"one way": my_wsae, "two ways": (my_wsae, {"score": two_way})}
    ways = lab.compare(rows, shortlist=lab.profile.shortlist, u=u, weight=weight)
    say(contrast(ways, "same_kp", "one way", "two ways"))

# %% [markdown]
# **2.** Break the method: make the similarity count twenty times as much as the target's
# probability. Which cells does it now prefer, and why do those help least?
#
# The [solutions](solutions/04_multiple_distractors.py) stand apart.
