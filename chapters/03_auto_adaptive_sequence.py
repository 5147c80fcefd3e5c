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
# Chapter 2 used the weighted semantic map only to rule cells out, but it also ranks the ones that
# remain. **How far down that ranking does the search need to look?**
# [WSAE-Net](https://arxiv.org/abs/2511.12992) lets each photo decide, through one threshold $t$.
#
# > **Goals**
# >
# > - Turn the map into weights, and cut the ranking where they add up to $t$.
# > - Relate the gain of each edit to the time that a search takes.
# > - Find where cutting further starts to lose explanations.
# >
# > About 15 minutes to read, and about a minute to run in the `demo` profile.

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 1  # which of the surest queries the pictures follow [0..100]
t = 0.5  # the share of the weight that the chosen cells must hold [0.01..1]

# %% tags=["imports"]
import seaborn as sns
import torch
from IPython.display import HTML

import cfxlib
from cfxlib.course.exercises import check
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, counted, curves, per_query, say, show, show_results
from cfxlib.course.tables import stored
from cfxlib.plots.style import sheet, spotlight, styled_figure
from cfxlib.plots.swaps import swap_player
from cfxlib.swap import wsae

# %% [markdown]
# Chapter 2's functions are in the library's module `wsae`, under the same names.

# %%
lab = Lab(profile, data, seed, queries)
clf, sam, query = lab.clf, lab.sam, lab.examples[example]


def map_and_masks(clf, views):
    """The query's weighted semantic map (49,), and its distractors' masks (N, 49)."""
    on_bird = wsae.on_grid(sam.masks(views, clf.device), (7, 7), needed=0)
    cells = clf.features(views[0].image[None])
    [attribution] = wsae.layer_cam(clf, cells, int(clf.head(cells.clone()).argmax()))
    return attribution.cpu() * on_bird[0], on_bird[1:]


view = query.sample.view()
semantic_map, _ = map_and_masks(clf, [view])

# %% tags=["remove-input"]
shares = sorted({1, 0.75, t, 0.25}, reverse=True)
kept = [wsae.editing_sequence(wsae.cell_weights(semantic_map), share) for share in shares]
titles = [f"t = {x}: {counted(int(c.sum()), 'cell')}" for x, c in zip(shares, kept, strict=True)]
show(
    sheet([[spotlight(view.image, chosen) for chosen in kept]], titles),
    f"The cells that may be edited as the threshold falls ({lab.about}, one query).",
)

# %% [markdown]
# At $t = 1$ every cell of the map stays in colour. As $t$ falls, the weakest fade to white first,
# and what is left is the part of the bird that the classifier relied on most.
#
# ## From a map to weights
#
# A softmax over the map's non-zero cells $w_i$ gives weights that sum to 1 (the paper's Eq. 6):
#
# $$
# \sigma(w)_i = \frac{\mathbb{1}_{w_i \neq 0}\; e^{w_i}}{\sum_k \mathbb{1}_{w_k \neq 0}\; e^{w_k}}
# $$


# %%
def cell_weights(semantic_map):
    return semantic_map.masked_fill(semantic_map == 0, -torch.inf).softmax(0)


weights = cell_weights(semantic_map)
say(f"The weightiest of {int((weights > 0).sum())} cells holds {weights.max():.0%} of the weight.")

# %% [markdown]
# ## From weights to a sequence
#
# Rank them from the largest, $R_1 \geq R_2 \geq \dots$. The editing **sequence** is the first $m$
# cells, $m$ being the smallest number for which the *selection function* (Eq. 9) is zero:
#
# $$
# L_o = \max\Big\{t - \sum_{i=1}^{m} R_i,\; 0\Big\}
# $$
#
# Evenly spread evidence keeps many cells, and one strong spot keeps few. That is the
# "auto-adaptive" part.


# %%
def editing_sequence(semantic_map, t):
    """True for each of the fewest cells whose weights reach t."""
    weights, is_kept = cell_weights(semantic_map), torch.zeros(49, dtype=torch.bool)
    for cell in weights.argsort(descending=True, stable=True):
        is_kept[cell] = weights[cell] > 0 and (t == 1 or weights[is_kept].sum() < t)
    return is_kept


def my_aes(clf, photo, distractors, target, *, views, t, cut=editing_sequence, max_distractors=1):
    semantic_map, on_distractor = map_and_masks(clf, views)
    allowed = cut(semantic_map, t)[:, None] & on_distractor
    return cfxlib.swap_cells(clf, photo, distractors, target, allowed=allowed)


# %% tags=["nbval-check-output"]
mine = lab.explain(query, my_aes, t=t).details
theirs = lab.explain(query, "wsae", t=t, similarity="none", max_distractors=1).details
assert mine.search.edits == theirs.search.edits and torch.equal(mine.allowed, theirs.allowed)
print("Ours allows the library's pairs, and makes its edits.")

# %% [markdown]
# Step through the search, which may now edit only the sequence's cells.

# %% tags=["remove-input"]
ending = "flips the class" if mine.search.flipped else "runs out of them before the class flips"
say(f"For this photo, it {ending}.")
HTML(swap_player(mine, clf.classes))

# %% [markdown]
# ## Gain per edit, and time
#
# The paper explains its speed with the average probability difference, or **APD**: the mean rise of
# the target's probability over the $n$ edits of an explanation (Eq. 13).
#
# $$
# \text{APD} = \frac{1}{n} \sum_{k=1}^{n} \Delta P_k
# $$
#
# Its Figure 6 plots APD against the time of each search. We plot it against the **pairs scored**,
# which is what that time is spent on.

# %%
both = lab.compare({"baseline": "goyal", "my_aes": (my_aes, {"t": t})})

# %% tags=["hide-input"]
figure, flips = styled_figure(7, 3.2), per_query(both).query("flipped")
ax = figure.subplots()
sns.scatterplot(flips, x="apd", y="candidates", hue="method", style="method", ax=ax)
ax.set(xlabel="APD: the target's gain for each edit", ylabel="pairs scored", yscale="log")
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
show(figure, f"Each dot is one search that flipped ({lab.about}, n = {lab.n} a method).")
say(contrast(both, "candidates", "baseline", "my_aes"))

# %% [markdown]
# APD is the total gain divided by the number of edits, and every edit costs one pass over the
# pairs, so a high APD is cheap for any method. The vertical gap at the *same* APD is what the map
# and the sequence save.
#
# ## The sweep over t
#
# What does the saving cost? The paper's Table 7 and Figure 7b vary $t$.

# %%
sweep = lab.compare({f"{x}": (my_aes, {"t": x}) for x in sorted({*lab.shares, t})})

# %% tags=["hide-input"]
show(
    curves(sweep, ["flip_rate", "pairs"], "threshold t"),
    f"Our method as t grows, with 95% bands ({lab.about}, n = {sweep.n.iloc[0]}).",
)

# %% [markdown]
# So few queries give wide bands. The stored sweep is on real birds and has all ten values. Like the
# paper's, it uses the 20 distractors of the next chapter.

# %% tags=["remove-input"]
real = stored("sweep_t")
show(
    curves(real, ["flip_rate", "edits", "pairs"], "threshold t", paper="sweep_t"),
    f"WSAE-Net as t grows (stored results: 20 species of CUB, ResNet-50, n = {real.n.iloc[0]}). "
    "Crosses are the paper's Table 7, for all of CUB.",
)

# %% [markdown]
# Be wary of the edits at small $t$. They are averaged over the queries that flipped, and with few
# cells to edit only the easy ones do.
#
# ## Where it fails
#
# A softmax depends on the scale of its input, and the map's scale is that of the network's scores.
# Eq. 6 takes the map as it comes, and so do we. Where the scores are large, a few
# cells take most of the weight, and the search can run out of them. The setting `scaled=True`
# first divides the map by its peak, much as LayerCAM's code does. Then the weights differ by a
# factor of at most $e$, and the sequence hardly adapts, but it is seldom too short.

# %% tags=["remove-input"]
names = {"wsae, as written": "as written", "wsae, map scaled to a peak of 1": "scaled"}
scales = stored("readings").query("row in @names").replace({"row": names})
show_results(
    scales,
    ["flip_rate", "same_kp", "pairs"],
    "The two readings of Eq. 6 (stored results: 20 species of CUB, ResNet-50).",
    of="the map",
)

# %% [markdown]
# With so few cells to edit, each needs a good counterpart, and one distractor may have none. The
# next chapter brings in more.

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
# **1.** Is it worth adapting? Write the plain alternative, which keeps the same number of cells in
# every photo.


# %% tags=["starter"]
def top_cells(semantic_map, count):
    """True for each of the `count` highest cells of the map, but never for one that is 0."""


# %% tags=["check"]
if check(top_cells):
    cuts = lab.compare({"adaptive": (my_aes, {"t": t}), "3": (my_aes, {"t": 3, "cut": top_cells})})
    show_results(cuts, ["flip_rate", "near_kp", "pairs"], f"Two cuts ({lab.about}).", of="cells")

# %% [markdown]
# **2.** Break the method. The paper's Eq. 8, without the selection function, stops one cell *short*
# of $t$. The library's `wsae` does that with `selection=False`. Find a $t$ for which it leaves
# nothing to edit.
#
# The [solutions](solutions/03_auto_adaptive_sequence.py) stand apart.
