# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Beyond the papers: no annotations, less waiting, and the truth
#
# WSAE-Net needs keypoints and a segmenter, and on real birds most of its edits still pair unlike
# parts. LDCE needs hundreds of steps. No metric of chapter 6 can say whether an explanation is
# *right*. **Can we do better on all three counts?**
#
# > **Goals**
# >
# > - Match parts across photos with no annotation at all.
# > - Make both families fast, and check what the speed costs.
# > - Score explanations against the known truth.
# >
# > About 20 minutes to read, and about a minute to run in the `demo` profile.

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 0  # which of the surest queries the pictures follow [0..100]
weight = 0.5  # lambda: how much a match counts beside the target's probability [0..10]

# %% tags=["imports"]
import pandas as pd
import seaborn as sns
import torch
from torch.nn.functional import normalize

import cfxlib
from cfxlib.course.exercises import check
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, counted, say, show, show_results, value
from cfxlib.course.tables import stored
from cfxlib.models.parts import objectness, patch_features
from cfxlib.plots.style import overlay, sheet, styled_figure

# %%
lab = Lab(profile, data, seed, queries)
clf, query = lab.clf, lab.examples[example]
result = lab.explain(query, "partswap", weight=weight)
made = result.details

# %% tags=["remove-input"]
show(result.figure(), f"partswap, which reads no annotation ({lab.about}).")

# %% [markdown]
# This explanation was found from the photos alone: no keypoints, no masks and no segmenter. The
# method is ours.
#
# ## partswap: parts that choose each other
#
# Chapter 4's cosine rewards cells that are *alike*, and nothing is more alike than two patches of
# sky or of plain feathers. What we want is *correspondence*: this patch is that patch's best match,
# and the other way round. Let $c_{pq}$ be the cosine of DINOv2 patches $p$ and $q$, on a finer grid
# of 3 × 3 patches to a cell. A softmax in each direction makes a soft mutual nearest neighbour. An
# eye has one counterpart and scores near 1. A feather has fifty and scores near 0.


# %%
def mutual(patches, temperature=0.07):
    """(distractors, 441, 441): how surely each query patch and distractor patch pick each other."""
    unit = normalize(patches.flatten(2), dim=1)
    logits = unit[0].T @ unit[1:] / temperature
    return logits.softmax(1) * logits.softmax(2)


# %% [markdown]
# The match of two *cells* sums that over their patches. The factor $o$ is DINOv2's own guess of
# where the object is, which `objectness` finds by sorting a photo's patches into two clusters.
#
# $$
# m_{ij} = \sum_{p \in i} \sum_{q \in j} o_p\, o_q\;
# \operatorname{softmax}_p(c_{pq} / \tau)\, \operatorname{softmax}_q(c_{pq} / \tau)
# $$


# %%
def cell_matches(patches, attention):
    """(49, 49 x distractors)."""
    inside = objectness(patches, attention).flatten(1)
    pairs = mutual(patches) * inside[0, :, None] * inside[1:, None]
    by_cell = pairs.view(-1, 7, 3, 7, 3, 7, 3, 7, 3).sum((2, 4, 6, 8)).view(-1, 49, 49)
    return by_cell.transpose(0, 1).flatten(1)


patches, attention = patch_features([made.query, *made.distractors], clf.device, side=21)
matches = cell_matches(patches, attention)

# %% tags=["hide-input"]
steps = {
    "photo": made.query,
    "object": overlay(made.query, objectness(patches, attention)[0]),
    "best match of each cell": overlay(made.query, matches.amax(1)),
}
show(
    sheet([list(steps.values())], list(steps)),
    f"What DINOv2 alone knows of a photo; brighter is more ({lab.data.name}).",
)

# %% [markdown]
# The search's bonus is $\lambda \log m_{ij}$, and no pair is ruled out. The library's `partswap`
# adds two small rewards: for cells that draw DINOv2's attention (`salience`), and for an edit that
# finishes the flip (`finish`). Without them it is our function.


# %% tags=["nbval-check-output"]
def my_partswap(clf, photo, distractors, target, *, weight, shortlist=64):
    matches = cell_matches(*patch_features([photo, *distractors], clf.device, side=21))
    bonus = weight * (matches + 1e-3).log()
    return cfxlib.swap_cells(clf, photo, distractors, target, bonus=bonus, shortlist=shortlist)


mine = lab.explain(query, my_partswap, weight=weight)
assert mine.edits == lab.explain(query, "partswap", weight=weight, salience=0, finish=0).edits
print("Ours makes the library's edits.")

# %%
table = lab.compare({"wsae": "wsae", "my_partswap": (my_partswap, {"weight": weight})})

# %% tags=["remove-input"]
show_results(table, ["flip_rate", "same_kp", "edits"], f"This run ({lab.about}).")

# %% [markdown]
# A method can always buy a higher Same-KP with more edits, so the fair picture shows both. These
# are real birds. The settings were chosen on training photos, and the results are for test photos.
# Remember that WSAE-Net's edits leave out the queries on which it gave up.

# %% tags=["hide-input"]
birds = stored("methods", data="CUB, 20 species", model="resnet50").query("row != 'scout'")
ablation = stored("partswap")
points = birds.pivot(index="row", columns="metric", values="value").reset_index()
path = ablation[ablation["row"].str.match("weight|partswap")]
path = path.pivot(index="row", columns="metric", values="value").sort_values("edits")
figure = styled_figure(8, 3.4)
ax, label = figure.subplots(), f"partswap, weight 0 to 1 (n = {ablation['n'][0]})"
ax.plot(path["edits"], path["same_kp"], ":", c="grey", label=label)
sns.scatterplot(points, x="edits", y="same_kp", hue="row", style="row", s=90, ax=ax)
ax.set(xlabel="edits", ylabel="Same-KP", ylim=0)
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
show(figure, f"The top left is best (stored: 20 species of CUB, ResNet-50, n = {birds.n.iloc[0]}).")
say(contrast(birds, "same_kp", "wsae", "partswap"))
say(
    "A smaller run asks what the mutual matches add. "
    + contrast(ablation, "same_kp", "partswap", "cosine in place of matches")
)

# %% [markdown]
# ## A shortlist for any head
#
# With no pair ruled out, an exact search would be slow. But near the current grid, the head is
# roughly linear. With $G_i$ the gradient of the target's log odds at cell $i$, swapping in
# $f(I')_j$ gains about $G_i \cdot (f(I')_j - f(I)_i)$. One backward pass and one matrix product
# estimate that for every pair.


# %%
def log_odds(logits, target):
    others = torch.cat([logits[:, :target], logits[:, target + 1 :]], 1)
    return logits[:, target] - others.logsumexp(1)


def estimated_gains(head, grid, donors, target):
    """(49, N) for a grid (C, 7, 7) and donor cells (N, C)."""
    grid = grid.clone().requires_grad_()
    [slope] = torch.autograd.grad(log_odds(head(grid[None].clone()), target), grid)
    slope, own = slope.flatten(1).T, grid.detach().flatten(1).T  # (49, C)
    return slope @ donors.T - (slope * own).sum(1, keepdim=True)


# %% tags=["hide-input"]
cells = torch.stack(list(clf.cached_features([made.query, *made.distractors])))
grid, donors, cell = (
    cells[0],
    cells[1:4].flatten(2).mT.flatten(0, 1),
    made.search.edits[0].query_cell,
)
edited = grid.flatten(1).repeat(1 + len(donors), 1, 1)
edited[1:, :, cell] = donors
odds = log_odds(clf.head(edited.unflatten(2, (7, 7))), query.target).cpu()
guessed = estimated_gains(clf.head, grid, donors, query.target)[cell].cpu()
figure = styled_figure(4.5, 3.2)
ax = sns.scatterplot(x=guessed, y=odds[1:] - odds[0], s=15, ax=figure.subplots())
ax.axline((0, 0), slope=1, c="grey", ls=":")
ax.set(xlabel="estimated gain in log odds", ylabel="true gain")
show(figure, f"{len(donors)} swaps into the cell that was edited first ({lab.about}).")

# %% [markdown]
# The estimate need only *rank* well. The 64 pairs that look best, the **shortlist**, then go
# through the real head, which also confirms the flip. So a shortlist can lengthen an explanation,
# but never report a false one.

# %% tags=["remove-input"]
lists = stored("shortlist").query("row.str.startswith('partswap')")
caption = "Exact and shortlisted searches (stored results: 20 species of CUB, ResNet-50)."
show_results(lists, ["same_kp", "edits", "candidates"], caption)
say(contrast(lists, "same_kp", "partswap, exact", "partswap, shortlist of 64"))

# %% [markdown]
# ## A fast sampler, and quickpaint
#
# `ldce` and `cola-dce` take shortcuts that only save time. The push is still the classifier's, and
# `sampler="paper"` takes none of them:
#
# - They take far fewer steps, and start by **inversion**: running DDIM backwards finds the noise
#   that gives this very photo, where fresh noise would forget it.
# - The gradient skips the denoiser, and goes through a small decoder that was *distilled* from the
#   large one: trained to give the same pictures.
# - Only the *change* is added to the original, so that the autoencoder blurs no fine detail.
#
# Their pictures flip the classifier, but often fail to convince a judge. `quickpaint`, our own
# guidance rule, gives up the papers' principle to mend that:
#
# - It moves each guess a little before the classifier sees it (`jitter`). An adversarial pattern
#   stops working when it is shifted by a few pixels, and a red crown does not.
# - It changes only the object.
# - It weights the push by the length of $\Delta$ at each position (`focus`), and leans it towards
#   $\Delta$'s direction (`lean`). That say fades as the steps go on, and the consensus filter
#   opens, so that the last steps are the classifier's alone.
#
# Settings were chosen with the first judge in view, and never with the second.

# %% tags=["remove-input"]
painted = stored("painting", data="toybirds").query("row != 'cola-dce, random concepts'")
metrics = ["flip_rate", "judge_rate", "second judge agrees"]
show_results(painted, metrics, "The painters (stored results: toybirds, ResNet-18).")
slow, fast = (value(stored("samplers"), f"cola-dce, {x}", "seconds") for x in ("paper", "fast"))
say(contrast(painted, "judge_rate", "ldce", "quickpaint"))
say(f"The shortcuts alone make CoLa-DCE {slow / fast:.0f} times faster than the paper's sampler.")

# %% [markdown]
# Be careful about whom to credit. A judge is easier to convince when the denoiser, which knows what
# the target looks like, has a say. But then the picture tells you about two models, not one. That
# is why `quickpaint` names no concepts as its cause.
#
# ## Against the truth
#
# For a real bird nobody knows the right counterfactual. A toybird can simply be drawn again as the
# other species, in the same pose. This section uses toybirds in every profile.

# %%
toy, toy_painting = Lab("demo", "", seed, queries), Lab("demo", "", seed, queries, "diffusion")
bird, other = toy.examples[example].sample, toy.examples[example].target
now, then = bird.view().image, bird.as_species(other).view().image

# %% tags=["remove-input"]
titles = [
    toy.data.classes[bird.label],
    toy.data.classes[other],
    *[", ".join(bird.differing_parts(other))],
]
show(
    sheet([[now, then, overlay(now, (then - now).abs().mean(0))]], titles),
    "A toybird, its true counterfactual, and the parts that differ.",
)

# %% [markdown]
# That puts both families on one scale: the share of the pixel change that lies in the parts that
# truly differ, and the share of those parts that changed visibly.

# %%
swaps = toy.compare({"goyal": "goyal", "my_partswap": (my_partswap, {"weight": weight})})
paintings = toy_painting.compare(["cola-dce", "quickpaint"], judge=False)

# %% tags=["remove-input"]
lines = pd.concat([swaps.lines, paintings.lines])
show_results(lines, ["truth_share", "truth_found", "pixel_flip_rate"], "This run (toybirds).")

# %% [markdown]
# ## Where it fails
#
# Cells are squares and parts are not, and a painted change spills over its edges. And the last
# column shows that better matches do not mend chapter 4's failure.

# %% tags=["remove-input"]
pasted = stored("graft", row="partswap")
on_toybirds, on_birds = (pasted[(pasted.data == "toybirds") == is_toy] for is_toy in (True, False))
say(
    f"In larger runs, {value(on_toybirds, 'partswap', 'truth_share'):.0%} of partswap's change "
    f"lies in the true parts, and {value(painted, 'quickpaint', 'truth_share'):.0%} of "
    "quickpaint's. On real birds, pasting partswap's pixels flips the network "
    f"{value(on_birds, 'partswap', 'saved file flips'):.0%} of the time."
)

# %% tags=["nbval-check-output", "remove-cell"]
print("mutual matches pair like parts:", swaps.same_kp_gain["my_partswap"] > 0.2)
print("and flip at least as often as wsae:", table.flip_rate_gain["my_partswap"] >= 0)

# %% [markdown]
# ## What to take away
#
# - Mutual matches find corresponding parts where cosines find merely similar ones.
# - A gradient can choose what to score, as long as the real head has the last word.
# - Swapped cells are not pasted pixels, and a painted flip needs a judge. Chapter 8 keeps the
#   matches, and moves the pixels themselves.
#
# ## Exercises
#
# **1.** A greedy search may make an edit that later ones make needless. Write the function that
# drops those. It goes through the edits in order, and leaves one out if the others still flip.


# %% tags=["starter"]
def pruned(edits, flips):
    """The edits that are needed. `flips(some_edits)` says whether those flip the class."""


# %% tags=["check"]
if check(pruned):
    timid = lab.explain(query, "vandenhende", weight=2, shortlist=64).edits  # these are many

    def flips(edits):
        edited = cells[0].flatten(1).clone()
        for edit in edits:
            donor = cells[1 + edit.distractor].flatten(1)
            edited[:, edit.query_cell] = donor[:, edit.distractor_cell]
        return clf.head(edited.view_as(cells[0])[None]).argmax() == query.target

    say(f"Of {counted(len(timid), 'edit')}, pruning keeps {len(pruned(timid, flips))}.")

# %% [markdown]
# **2.** How short can the shortlist be?
#
# The [solutions](solutions/07_beyond_the_papers.py) stand apart.
