# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The auto-adaptive sequence: edit what matters most
#
# The weighted semantic map does more than rule cells out: it ranks the ones that remain. **How far
# down that ranking does the search need to look?** WSAE-Net {cite:p}`wsae` lets each photo decide,
# through one threshold $t$.
#
# ```{admonition} Goals
# - Turn the map into weights, and cut the ranking where they add up to $t$.
# - Relate the gain of each edit to the time that a search takes.
# - Find where cutting further starts to lose explanations.
#
# About 15 minutes to read, and about a minute to run in the `demo` profile.
# ```

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 1  # which of the surest queries the pictures follow [0..100]
t = 0.5  # the share of the weight that the chosen cells must hold [0.01..1]

# %% tags=["imports"]
import seaborn as sns
from IPython.display import HTML

from cfxlib.course.lab import Lab
from cfxlib.course.showing import (
    contrast,
    counted,
    curves,
    per_query,
    say,
    show,
    show_results,
    value,
)
from cfxlib.course.tables import stored
from cfxlib.models.segmenter import Segmenter
from cfxlib.plots.style import sheet, spotlight, styled_figure
from cfxlib.plots.swaps import swap_player
from cfxlib.swap import wsae

# %%
lab = Lab(profile, data, seed, queries)
clf, query = lab.clf, lab.examples[example]
view = query.sample.view()
cells = clf.features(view.image[None])
mask = Segmenter(size=lab.profile.settings.get("sam_size", 224)).masks([view], clf.device)
on_bird = wsae.on_grid(mask, (7, 7), needed=0).to(clf.device)
[semantic] = wsae.weighted_semantic_map(wsae.layer_cam(clf, cells, query.source), on_bird)

# %% tags=["remove-input"]
kept = {
    x: wsae.editing_sequence(wsae.cell_weights(semantic), x).cpu() for x in (1, 0.75, 0.5, 0.25)
}
show(
    sheet(
        [[spotlight(view.image, chosen) for chosen in kept.values()]],
        [f"t = {x}: {counted(int(chosen.sum()), 'cell')}" for x, chosen in kept.items()],
    ),
    f"The cells that may be edited as the threshold falls ({lab.about}, one query).",
)

# %% [markdown]
# At $t = 1$ every cell of the map stays lit. As $t$ falls, the weakest fade first, and what is
# left is the part of the bird that the classifier relied on most.
#
# ## The idea
#
# A softmax over the map's non-zero cells $w_i$ gives weights that sum to 1 (the paper's Eq. 6):
#
# $$
# \sigma(w)_i = \frac{\mathbb{1}_{w_i \neq 0}\; e^{w_i}}{\sum_k \mathbb{1}_{w_k \neq 0}\; e^{w_k}}
# $$ (weights)
#
# Rank them from the largest, $R_1 \geq R_2 \geq \dots$, and keep the first $m$ cells, $m$ being
# the smallest number for which the *selection function* (Eq. 9) is zero:
#
# $$
# L_o = \max\Big\{t - \sum_{i=1}^{m} R_i,\; 0\Big\}
# $$ (selection)
#
# A large bird, or evenly spread evidence, keeps more cells. That is the "auto-adaptive" part.

# %% tags=["nbval-check-output"]
candidates = semantic.nonzero()[:, 0]
weights, order = semantic[candidates].softmax(0).sort(descending=True, stable=True)
sequence, total = [], 0.0
for weight, cell in zip(weights, candidates[order], strict=True):
    if total >= t - 1e-6:  # the selection function has reached zero
        break
    sequence.append(int(cell))
    total += weight

assert (
    sorted(sequence)
    == wsae.editing_sequence(wsae.cell_weights(semantic), t).nonzero()[:, 0].tolist()
)
print("the first cell of the sequence:", sequence[0])

# %% [markdown]
# Step through a search that may edit only those cells.

# %%
HTML(swap_player(lab.explain(query, "wsae", t=t).details, clf.classes))

# %% [markdown]
# ```{admonition} Two readings that we had to choose
# :class: dropdown
# A softmax depends on the scale of its input, and the paper gives none. We scale the map to a peak
# of 1, so that the result does not depend on how large a network's scores happen to be.
#
# The paper's Eq. 8, read as written, stops one cell *short* of $t$, and keeps nothing when the top
# cell alone passes it. We follow Eq. 9. The setting `selection=False` gives the other reading.
# ```
#
# ## Gain per edit, and time
#
# The paper explains its speed with the **average probability difference**, or APD: the mean rise of
# the target's probability over the $n$ edits of an explanation (Eq. 13).
#
# $$
# \text{APD} = \frac{1}{n} \sum_{k=1}^{n} \Delta P_k
# $$ (apd)
#
# Its Figure 6 plots APD against the time of each search. We do the same for the baseline and for
# the full method, which also has the distractors of the next chapter.

# %%
both = lab.compare(["goyal", "wsae"], t=t)

# %% tags=["hide-input"]
flipped = per_query(both).query("flipped")
figure = styled_figure(8, 3.2)
ax = sns.scatterplot(
    flipped, x="apd", y="seconds", hue="method", style="method", ax=figure.subplots()
)
ax.set(xlabel="APD: the target's gain for each edit", yscale="log")
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
show(figure, f"Each dot is one exact search that flipped ({lab.about}, n = {lab.n} a method).")

# %% tags=["remove-input"]
base, full = (run.summary for run in both.runs.values())
say(
    f"Mean APD is {base['apd']:.2f} for the baseline and {full.get('apd', 0):.2f} for WSAE-Net. A "
    f"search scores {base['candidates']:,.0f} and {full['candidates']:,.0f} pairs on average."
)

# %% [markdown]
# Dots fall to the right for a plain reason: APD is the total gain divided by the number of edits,
# and every edit costs one pass over the pairs. The vertical gap between the methods at the *same*
# APD is the effect of scoring a different number of pairs.
#
# ## The sweep over $t$
#
# The paper's Table 7 and Figure 7b vary $t$ with the next chapter's filter switched off. Sweeps in
# this book score only a *shortlist* of the allowed pairs (chapter 7 shows how), so read their cost
# from the number of pairs allowed.

# %%
sweep = lab.compare({f"{x}": ("wsae", {"t": x, "u": 1.0}) for x in lab.shares}, quick=True)

# %% tags=["hide-input"]
show(
    curves(sweep, ["flip_rate", "same_kp", "pairs"], "threshold t"),
    f"The sweep over t, with 95% bands ({lab.about_quick}, n = {sweep.n.iloc[0]}).",
)

# %% [markdown]
# The pairs grow steadily with $t$, while the flips soon level off. So few queries give wide bands.
# The stored sweep on real birds has all ten values, with the published ones under ours.

# %% tags=["remove-input"]
real = stored("sweep_t")
metrics = ["flip_rate", "same_kp", "edits", "pairs", "candidates", "seconds"]
show_results(real, metrics, "Table 7 for t: 20 species of CUB, ResNet-50, shortlist.", "sweep_t")
say(
    f"On real birds t = 0.5 allows {value(real, '0.5', 'pairs') / value(real, '1.0', 'pairs'):.0%} "
    f"of the pairs and flips {value(real, '0.5', 'flip_rate'):.0%} of the queries. At t = 0.1 only "
    f"{value(real, '0.1', 'flip_rate'):.0%} flip."
)

# %% [markdown]
# Be wary of the edits column at small $t$. It averages over the queries that flipped, and with few
# cells to edit only the easy ones do.
#
# ## Where it may fail: ranking the distractor too
#
# If ranking helps the query, why not rank the distractor's cells by their evidence for the target?
# The paper's Table 5 reports fewer explanations, as two short lists seldom hold matching parts.

# %%
rows = {
    "all cells": ("wsae", {"distractor_mask": False}),
    "mask": "wsae",
    "weighted map": ("wsae", {"distractor_map": True}),
    "map and sequence": ("wsae", {"distractor_sequence": True}),
}
sides = lab.compare(rows, quick=True, t=t)
metrics = ["flip_rate", "near_kp", "same_kp", "probability", "edits", "pairs"]
show_results(sides, metrics, f"Which distractor cells may be used ({lab.about_quick}).")

# %% tags=["remove-input"]
real = stored("distractor_side")
metrics += ["candidates", "seconds"]
show_results(real, metrics, "Table 5: 20 species of CUB, ResNet-50, shortlist.", "distractor_side")
say(contrast(real, "flip_rate", "mask", "map and sequence"))
say(contrast(real, "same_kp", "mask", "map and sequence"))

# %% [markdown]
# So this failure does not show on our real birds. Twenty ranked distractors still offer enough.

# %% tags=["nbval-check-output", "remove-cell"]
print("half the weight halves the pairs:", sweep.pairs["0.5"] < 0.55 * sweep.pairs["1.0"])
print("a small t loses flips:", sweep.flip_rate["0.1"] < sweep.flip_rate["1.0"])

# %% [markdown]
# ## What to take away
#
# - The sequence keeps the fewest query cells that hold the share $t$ of the weight.
# - The cost of an edit falls in proportion to the cells that are cut.
# - A small $t$ buys its speed with failures, and hides them in a flattering mean number of edits.
#
# ## Exercises
#
# **1.** Multiply the map by 20 before the softmax. What happens to the sequence?

# %% tags=["solution"]
sharp = wsae.editing_sequence(wsae.cell_weights(20 * semantic), t)
say(
    f"It has {counted(int(sharp.sum()), 'cell')} in place of {len(sequence)}. "
    "The unstated scale acts as a second t."
)

# %% [markdown]
# **2.** Break the method: find a $t$ for which Eq. 8, as written, leaves nothing to edit.

# %% tags=["solution"]
tiny = float(weights[0]) / 2
stuck = lab.explain(query, "wsae", t=tiny, selection=False, max_distractors=1)
say(f"Any t under the top cell's weight will do. With t = {tiny:.2f}: {stuck.reason}.")
