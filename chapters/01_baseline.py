# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The baseline: swap cells until the class flips
#
# A classifier looks at a bird and names its species. **What in the photo would have to change for
# it to name a look-alike instead?** An answer to that question is a **counterfactual**. The method
# of [Goyal et al. (2019)](https://arxiv.org/abs/1904.07451) answers by pointing: "if *this* region
# looked like *that* region of a photo of the other species, the model would change its mind".
#
# > **Goals**
# >
# > - Split a network into a grid of cells and a head that classifies them.
# > - Write the greedy search as three small functions, and check the library against them.
# > - Score a method of your own, and see the two ways in which this one goes wrong.
# >
# > About 15 minutes to read, and one or two to run in the `demo` profile.
#
# These are the chapter's parameters. [Rerun it](../book/reference/running.md) with your own.

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 0  # which of the surest queries the pictures follow [0..100]

# %% tags=["imports"]
import torch
from IPython.display import HTML

import cfxlib
from cfxlib.course.exercises import check
from cfxlib.course.lab import Lab
from cfxlib.course.showing import counted, percent, say, show, show_results, value
from cfxlib.plots.style import maps_on_scale, sheet
from cfxlib.plots.swaps import swap_player, swap_rows

# %% [markdown]
# Every chapter starts from a `Lab`, which holds the data and the classifier of a **profile**. The
# helpers `show` and `say` put a figure or a computed sentence on the page.

# %%
lab = Lab(profile, data, seed, queries)
clf, query = lab.clf, lab.examples[example]
result = lab.explain(query, "goyal")

# %% tags=["remove-input"]
show(result.figure(), f"Goyal's method on one photo ({lab.about}).")

# %% [markdown]
# Read the figure from the left. The photo being explained is the **query**. Beside it is a
# **distractor**: a photo that the model takes for the **target** class. Frames with the same
# number are one **edit**: the query's region is replaced with the distractor's. The chart shows
# the model's belief moving from the **source** class to the target, edit by edit. When the target
# comes out on top, that is a **flip**. The third picture pastes the same regions as pixels, which
# is not what the method did, and its title says what the model makes of that.
#
# The pictures in this book follow photos that the model is sure of. The tables take photos at
# random, and their column n says how many.
#
# ## The data and the model
#
# By default the book runs on **toybirds**, which the library draws. A species is a set of five
# parts, and look-alikes differ in one or two, so we know what a good explanation should point to.
# The `photos` profile runs the same code on real birds from **CUB**.

# %% tags=["hide-input"]
firsts = {sample.label: sample for sample in reversed(lab.data.test)}
labels = sorted(firsts)[:12]
photos = torch.stack([firsts[label].view().image for label in labels])
show(
    sheet(photos.split(6), [lab.data.classes[label] for label in labels]),
    f"One test photo of each of {len(labels)} classes ({lab.data.name}).",
)

# %% [markdown]
# The classifier is a ResNet that was pretrained on ImageNet and then fitted to these classes. We
# cut it in two. The first half, $f$, turns a photo into a 7 × 7 grid of feature vectors, which we
# call **cells**. The second half, the **head** $g$, turns the grid into class scores. Each cell
# describes roughly the square of the photo that it lies over, and the surroundings of that square.

# %% tags=["nbval-check-output"]
[distractor] = query.distractors(1)
images = torch.stack([query.sample.view().image, distractor.view().image])
cells = clf.features(images)  # (2 photos, channels, 7, 7)
print("cells:", tuple(cells.shape))
print("seen as:", [clf.classes[label] for label in clf.head(cells).argmax(1)])

# %% [markdown]
# ## One swap
#
# Edits are made on cells, not on pixels. With $I$ the query and $I'$ the distractor, the edited
# grid is
#
# $$
# f(I^*) = (\mathbf{1} - \boldsymbol{a}) \circ f(I) + \boldsymbol{a} \circ P f(I')
# $$
#
# where the vector $\boldsymbol{a}$ holds a 1 for each query cell that is replaced, and the
# permutation $P$ says which distractor cell goes there. Our first function makes such edits. It
# takes one query cell, and returns a copy of the grid for each cell that is offered in its place.


# %%
def swapped(grid, cell, offered):
    """Copies (N, C, 7, 7) of a grid (C, 7, 7), each with one of the offered (N, C) in a cell."""
    copies = grid.repeat(len(offered), 1, 1, 1)
    copies[:, :, cell // 7, cell % 7] = offered
    return copies


grid, donors = cells[0], cells[1].flatten(1).T  # the distractor's 49 cells, row by row
edit = result.edits[0]  # the frames numbered 1 in the opening figure
edited = swapped(grid, edit.query_cell, donors[[edit.distractor_cell]])
before, after = clf.head(torch.cat([grid[None], edited])).softmax(1)[:, query.target].tolist()
say(f"That one swap takes the target from {percent(before)} to {percent(after)}.")

# %% [markdown]
# ## Every swap
#
# We want the fewest edits after which the head's top class is the target $c'$. Trying every *set*
# of edits is hopeless, so the search is greedy. It tries each of the 49 × 49 = 2,401 single swaps
# $(i, j)$, and keeps the best:
#
# $$
# \arg\max_{i,\,j} \; \log p\big(c' \mid f(I) \text{ with cell } i \text{ set to } f(I')_j\big)
# $$


# %%
def score_swaps(head, grid, donors, target):
    """The target's log probability (49, 49) after each swap: query cell by distractor cell."""
    rows = [head(swapped(grid, cell, donors)).log_softmax(1)[:, target] for cell in range(49)]
    return torch.stack(rows)


first = score_swaps(clf.head, grid, donors, query.target)

# %% [markdown]
# [WSAE-Net's paper](https://arxiv.org/abs/2511.12992) pictures this exhaustive editing in its
# Figure 2. Here it is with the head's answers drawn in.

# %% tags=["hide-input"]
best_of = [first.amax(1) / 2.3026, first.amax(0) / 2.3026]
titles = ["query: the best swap out of each cell", "distractor: the best swap from each cell"]
show(
    maps_on_scale(images, best_of, titles, "log₁₀ of the target's probability"),
    f"What one swap can do, cell by cell ({lab.about}, one query).",
)
say(
    f"The best swap lifts the target to {percent(float(first.max().exp()))}, and the median swap "
    f"leaves it at {percent(float(first.median().exp()))}. Most of the 2,401 are tried for nothing."
)

# %% [markdown]
# ## The search
#
# Make the best swap, strike out its two cells, and repeat until the class flips.


# %%
def greedy(head, grid, donors, target, scores):
    """The edits, as (query cell, distractor cell). `scores` are those of the first round."""
    edits = []
    while True:
        for cell, donor in edits:
            scores[cell, :] = scores[:, donor] = -torch.inf
        cell, donor = divmod(int(scores.argmax()), 49)
        [grid] = swapped(grid, cell, donors[[donor]])
        edits.append((cell, donor))
        if head(grid[None].clone()).argmax() == target:
            return edits
        scores = score_swaps(head, grid, donors, target)


edits = greedy(clf.head, grid, donors, query.target, first.clone())

# %% [markdown]
# The library finds the same edits. It is several times faster, because a swap changes only the
# cells around it in the head's layers, and `search_edits` computes only those.

# %% tags=["nbval-check-output"]
found = cfxlib.search_edits(clf.head, cells[0], cells[1:], query.target)
assert [(edit.query_cell, edit.distractor_cell) for edit in found.edits] == edits
print("The library's edits, and ours, as (query cell, distractor cell):", edits)

# %% [markdown]
# Move the slider to step through them. The pasted pixels only illustrate the edits: the model was
# given swapped *cells*, and each cell has seen more of its photo than its own square.

# %% tags=["remove-input"]
HTML(swap_player(result.details, clf.classes))

# %% [markdown]
# ## Score it
#
# To the library, a *method* is any function of the classifier, the photo, its distractors and the
# target. Now that we trust its search, we use it: `swap_cells` computes the cells, runs the greedy
# loop, and keeps what a figure needs. The next three chapters change only what this call is given.
#
# The search rewards one thing, the target's probability. It does not care whether a cell shows the
# bird, nor whether a wing is replaced with a wing. Our data marks the birds' parts with
# **keypoints**, so both can be measured. **Near-KP** is the share of edited cells that hold any
# keypoint. **Same-KP** is the share of edits whose two cells hold the same part.


# %%
def my_goyal(clf, photo, distractors, target, *, max_distractors=1):
    return cfxlib.swap_cells(clf, photo, distractors, target)


options = {"limit": lab.n, "seed": seed, "judge": False, "out": lab.runs}
table = cfxlib.compare(lab.data, [my_goyal], clf, **options)

# %% tags=["remove-input"]
show_results(table, ["flip_rate", "near_kp", "same_kp", "edits"], f"Our method ({lab.about}).")

# %% [markdown]
# `compare` scores any list of methods on the same random queries. Later chapters call it as
# `lab.compare`, which fills in the data, the model and those options.
#
# ## Where it fails
#
# Below are the queries of that run with the worst scores, in the manner of WSAE-Net's Figure 1a.

# %% tags=["hide-input"]
records = [record for record in table.runs["my_goyal"] if record["edits"]]
records.sort(key=lambda r: sum(e["near_kp"] + e["same_kp"] for e in r["edits"]) / len(r["edits"]))
worst = [lab.explain(lab.queries[record["index"]], my_goyal).details for record in records[:3]]
show(
    swap_rows(worst, [f"{r['source']} to {r['target']}" for r in records[:3]]),
    f"The {len(worst)} least meaningful of {len(records)} explanations ({lab.about}).",
)
say(
    f"In this run {1 - value(table, 'my_goyal', 'near_kp'):.0%} of the edited cells hold no "
    f"keypoint, and {1 - value(table, 'my_goyal', 'same_kp'):.0%} of the edits do not exchange a "
    "part for the same part. Such edits do move the model, but they tell a person little."
)

# %% tags=["nbval-check-output", "remove-cell"]
print("flips nearly all:", table.flip_rate["my_goyal"] > 0.8)
print("most edits pair unlike parts:", table.same_kp["my_goyal"] < 0.5)

# %% [markdown]
# ## What to take away
#
# - A swap counterfactual replaces cells of a feature grid until the head changes its answer.
# - The greedy search is exact for one edit at a time, and its cost is the number of pairs tried.
# - Left to itself it *edits the background* and *swaps parts that do not match*. Chapter 2 mends
#   the first weakness, and chapter 4 the second.
#
# ## Exercises
#
# **1.** A first try at matching parts: swap a cell only for one at about the same place.
# `search_edits` takes a table of `allowed` pairs. Write the function that makes it, and run the
# check below, which tries it on the query once it is right.


# %% tags=["starter"]
def nearby_pairs(side, reach):
    """(side², side²): true where two cells are at most `reach` rows and `reach` columns apart.

    Cells are counted row by row.
    """


# %% tags=["check"]
if check(nearby_pairs):
    near = cfxlib.search_edits(clf.head, grid, cells[1:], query.target, allowed=nearby_pairs(7, 1))
    say(f"It takes {counted(len(near.edits), 'edit')}, and the free search took {len(edits)}.")

# %% [markdown]
# **2.** Break the method: use the query's mirror image as the distractor. Can the search reach the
# target without a single cell of the target species?
#
# The [solutions](solutions/01_baseline.py) stand apart.
