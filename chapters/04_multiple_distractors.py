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
# Edits now stay on the bird, but a wing may still be replaced with a beak. One distractor offers
# one pose, and often no good counterpart. **Can the search swap a part for the same part?**
# {cite:t}`vandenhende2022` bring in many distractors and a reward for similarity, and WSAE-Net
# {cite:p}`wsae` adopts both.
#
# ```{admonition} Goals
# - Score how likely two cells are to show the same part, with no labels.
# - Add that score to the search, and use it to drop most pairs beforehand.
# - Assemble the whole of WSAE-Net, and see what each ingredient does.
#
# About 15 minutes to read, and about a minute to run in the `demo` profile.
# ```

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 1  # which of the surest queries the pictures follow [0..100]
u = 0.2  # the share of the pairs that the similarity filter keeps [0.01..1]
weight = 0.1  # lambda: how much similarity counts beside the target's probability [0..10]

# %% tags=["imports"]
import torch
from IPython.display import HTML
from torch.nn.functional import avg_pool2d, normalize

import cfxlib
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, curves, say, show, show_results
from cfxlib.course.tables import stored
from cfxlib.models.parts import patch_features
from cfxlib.plots.style import overlay, sheet
from cfxlib.plots.swaps import swap_player

# %%
lab = Lab(profile, data, seed, queries)
clf, query = lab.clf, lab.examples[example]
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
# its features follow parts across species. Vandenhende et al. used SwAV; we use DINOv2
# {cite:p}`oquab2024`, whose 14 × 14 patches fall two by two into our cells.
#
# With $s_i$ the unit feature vector of cell $i$, a softmax over all distractor cells gives the log
# probability that $j$ is the counterpart of $i$ (the paper's Eq. 10, with $\tau = 0.1$):
#
# $$
# L_{\text{sim}}(i, j) = \log \frac{\exp(s_i \cdot s_j / \tau)}
# {\sum_{j'} \exp(s_i \cdot s_{j'} / \tau)}
# $$ (similarity)
#
# It is used twice. Before the search, only the most similar share $u$ of the allowed pairs is kept.
# During the search, it joins the target's log probability $L_{\text{cls}}$ (Eq. 12):
#
# $$
# L_{\text{total}} = L_{\text{cls}} + \lambda\, L_{\text{sim}}
# $$ (total)

# %% tags=["nbval-check-output"]
images = [made.query, *made.distractors]
patches, _ = patch_features(images, clf.device)  # (photos, 384, 14, 14)
unit = normalize(avg_pool2d(patches, 2), dim=1).flatten(2).mT  # (photos, 49, 384)
cosine = unit[0] @ unit[1:].flatten(0, 1).T  # (49, 49 x distractors)
similarity = (cosine / 0.1).log_softmax(1)

unfiltered = lab.explain(query, "wsae", similarity="none", max_edits=1, shortlist=1)
so_far = unfiltered.details.allowed.to(clf.device)
cut = cosine[so_far].topk(max(1, round(u * int(so_far.sum())))).values[-1]
allowed = so_far & (cosine >= cut)

cells = torch.stack(list(clf.cached_features(images)))
found = cfxlib.search_edits(
    clf.head, cells[0], cells[1:], query.target, allowed=allowed, bonus=weight * similarity
)
assert found.edits == made.search.edits
print("flipped:", found.flipped, "- edits:", len(found.edits))

# %% [markdown]
# That is all of WSAE-Net: the baseline's loop, with a table of allowed pairs and a bonus. The
# paper's Figure 4b shows the similarity at work. Here is ours, for the cell that is edited first.

# %% tags=["hide-input"]
cell = made.search.edits[0].query_cell
chance = similarity[cell].exp().view(-1, 49)[:4]
panels = [overlay(images[0], torch.arange(49) == cell)]
panels += [overlay(images[1 + n], row) for n, row in enumerate(chance)]
show(
    sheet([panels], ["this query cell", *(f"distractor {n}" for n in range(len(chance)))]),
    "One query cell, and where each distractor is most like it. Brighter is more alike "
    f"({lab.data.name}, DINOv2).",
)

# %% tags=["remove-input"]
say(
    f"Of {cosine.numel():,} pairs, the masks and the sequence leave {int(so_far.sum()):,}, and the "
    f"similarity filter leaves {int(allowed.sum()):,}. Step through the edits that won:"
)

# %%
HTML(swap_player(made, clf.classes))

# %% [markdown]
# ## From 1 to 20 distractors
#
# More distractors mean more poses to choose from, and proportionally more pairs.

# %%
rows = {f"{n}": ("wsae", {"max_distractors": n}) for n in (1, 5, 20)}
counts = lab.compare(rows, quick=True, u=u, weight=weight)

# %% tags=["hide-input"]
show(
    curves(counts, ["flip_rate", "same_kp", "edits"], "distractors"),
    f"WSAE-Net with more distractors, with 95% bands ({lab.about_quick}, n = {counts.n['1']}).",
)
say("Compare 1 distractor with 20. " + contrast(counts, "flip_rate", "1", "20"))

# %% [markdown]
# ## What each ingredient does
#
# The paper's Table 4 switches the similarity and the selection function of the last chapter on and
# off. We take "off" to mean no similarity term or filter, and no cut of the sequence.

# %%
rows = {
    "neither": ("wsae", {"similarity": "none", "sequence": False}),
    "similarity": ("wsae", {"sequence": False}),
    "selection": ("wsae", {"similarity": "none"}),
    "both": "wsae",
}
losses = lab.compare(rows, quick=True, u=u, weight=weight)
metrics = ["flip_rate", "near_kp", "same_kp", "edits", "apd", "pairs"]
show_results(losses, metrics, f"The two ingredients ({lab.about_quick}).")

# %% tags=["remove-input"]
real = stored("losses")
metrics += ["candidates", "seconds"]
show_results(real, metrics, "Table 4: 20 species of CUB, ResNet-50, shortlist.", "losses")
say(contrast(real, "same_kp", "neither", "similarity"))
say(
    "The paper also credits the selection function with fewer edits and a higher Near-KP. "
    + contrast(real, "near_kp", "similarity", "both")
)

# %% [markdown]
# ## The sweep over $u$
#
# Table 7 and Figure 7a vary $u$ with the sequence switched off ($t = 1$).

# %%
rows = {f"{x}": ("wsae", {"u": x, "t": 1.0}) for x in lab.shares}
sweep = lab.compare(rows, quick=True, weight=weight)

# %% tags=["hide-input"]
show(
    curves(sweep, ["same_kp", "edits", "pairs"], "share u of the pairs kept"),
    f"The sweep over u, with 95% bands ({lab.about_quick}, n = {sweep['n'].iloc[0]}).",
)

# %% [markdown]
# The pairs are proportional to $u$, and an exact search scores them all. For the effect on quality
# these bands are too wide, and we turn to the stored sweep on real birds.

# %% tags=["remove-input"]
real = stored("sweep_u")
metrics = ["flip_rate", "same_kp", "edits", "pairs", "candidates", "seconds"]
show_results(real, metrics, "Table 7 for u: 20 species of CUB, ResNet-50, shortlist.", "sweep_u")
say(
    "The paper reports that Same-KP falls as u does. On our birds: "
    + contrast(real, "same_kp", "1.0", "0.1")
)

# %% [markdown]
# ## Where it fails
#
# Similarity and progress pull against each other. The cells most like the query's are those in
# which the two species *agree*, and swapping them moves the model least. Raise $\lambda$, and the
# explanation grows longer.

# %%
pull = lab.compare({f"weight {x}": ("vandenhende", {"weight": x}) for x in (0.1, 2.0)}, quick=True)
show_results(
    pull, ["flip_rate", "near_kp", "edits"], f"Vandenhende's method, no mask ({lab.about_quick})."
)
say(contrast(pull, "edits", "weight 0.1", "weight 2.0"))

# %% tags=["nbval-check-output", "remove-cell"]
print("similarity raises Same-KP:", losses.same_kp["similarity"] > losses.same_kp["neither"])
print("and too much of it costs edits:", pull.edits_gain["weight 2.0"] > 0)

# %% [markdown]
# ## What to take away
#
# - Self-supervised features say which cells show the same part, without any annotation.
# - WSAE-Net is the baseline with fewer pairs (mask, sequence, filter) and a bonus (similarity).
# - Similar is not the same as corresponding: two patches of sky are very similar. Chapter 7
#   builds a score that knows the difference.
#
# ## Exercises
#
# **1.** The paper's Eq. 10 is written with $f$, the classifier's own cells, while its text follows
# Vandenhende et al. Try that reading with `similarity="own"`.

# %% tags=["solution"]
both = lab.compare({kind: ("wsae", {"similarity": kind}) for kind in ("dino", "own")}, quick=True)
say(contrast(both, "same_kp", "dino", "own") + " " + contrast(both, "edits", "dino", "own"))

# %% [markdown]
# **2.** Break the method: keep only the most similar 1% of the pairs.

# %% tags=["solution"]
narrow = lab.explain(query, "wsae", u=0.01).details
rows = int(narrow.allowed.any(1).sum())
outcome = "still flips" if narrow.search.flipped else f"fails: {narrow.search.reason}"
say(f"The {int(narrow.allowed.sum())} pairs left share {rows} query cells. The search {outcome}.")
