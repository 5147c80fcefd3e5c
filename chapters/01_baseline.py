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
# it to name a look-alike instead?** An answer to that question is a *counterfactual explanation*.
# The method of {cite:t}`goyal2019` answers by pointing: "if *this* region looked like *that*
# region of a photo of the other species, the model would change its mind".
#
# ```{admonition} Goals
# - Split a network into a grid of cells and a head that classifies them.
# - Write the greedy search in a dozen lines, and check the library against it.
# - See the two ways in which its answers go wrong.
#
# About 15 minutes to read, and one or two to run in the `demo` profile.
# ```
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
from cfxlib.course.lab import Lab
from cfxlib.course.showing import counted, say, show, show_results, value
from cfxlib.plots.style import overlay, sheet
from cfxlib.plots.swaps import swap_player, swap_rows

# %% [markdown]
# Every chapter starts from a `Lab`, which holds the data and the classifier of a *profile*. The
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
# comes out on top, the class has **flipped**. The third picture pastes the same regions as pixels,
# which is not what the method did, and its title says what the model makes of that.
#
# The pictures in this book follow photos that the model is sure of. The tables take photos at
# random, and their column n says how many.
#
# ## The data and the model
#
# By default the book runs on *toybirds*, which the library draws. A species is a set of five parts,
# and look-alikes differ in one or two, so we know what a good explanation should point to. The
# `photos` profile runs the same code on real birds from CUB {cite:p}`wah2011`.

# %%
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
# ## The idea
#
# Edits are made on cells, not on pixels. With $I$ the query and $I'$ the distractor, the edited
# grid is
#
# $$
# f(I^*) = (\mathbf{1} - \boldsymbol{a}) \circ f(I) + \boldsymbol{a} \circ P f(I')
# $$ (edit)
#
# where the vector $\boldsymbol{a}$ holds a 1 for each query cell that is replaced, and the
# permutation $P$ says which distractor cell goes there. We want the fewest ones in
# $\boldsymbol{a}$ for which the head's top class is the target $c'$.
#
# Trying every set of edits is hopeless, so the search is greedy. It tries each of the
# 49 × 49 = 2,401 single swaps $(i, j)$ and keeps the best:
#
# $$
# (i, j) = \arg\max_{i,\,j} \; \log p\big(c' \mid f(I) \text{ with cell } i \text{ set to }
# f(I')_j\big)
# $$ (greedy)
#
# It then repeats with the cells that are left, until the class flips. In plain PyTorch:


# %%
def try_all(grid, donors, i):
    """The target's log probability with each donor in the place of cell i."""
    edited = grid.repeat(len(donors), 1, 1)  # (49 candidates, channels, 49 cells)
    edited[:, :, i] = donors
    return clf.head(edited.unflatten(2, (7, 7))).log_softmax(1)[:, query.target]


grid, donors = cells[0].flatten(1).clone(), cells[1].flatten(1).T
edits, tables = [], []
while clf.head(grid.unflatten(1, (7, 7))[None]).argmax() != query.target:
    scores = torch.stack([try_all(grid, donors, i) for i in range(49)])  # (49, 49)
    for i, j in edits:  # each cell is used once
        scores[i, :] = scores[:, j] = -torch.inf
    i, j = divmod(int(scores.argmax()), 49)
    grid[:, i] = donors[j]
    edits.append((i, j))
    tables.append(scores.exp())

# %% [markdown]
# The library finds the same edits. It is several times faster, because a swap changes only the
# cells around it in the head's layers, and `search_edits` computes only those.

# %% tags=["nbval-check-output"]
found = cfxlib.search_edits(clf.head, cells[0], cells[1:], query.target)
assert [(edit.query_cell, edit.distractor_cell) for edit in found.edits] == edits
print("flipped:", found.flipped, "with (query cell, distractor cell):", edits)

# %% [markdown]
# ## What the search sees
#
# Figure 2 of {cite:t}`wsae` pictures this exhaustive editing: hold one query cell fixed, and put
# every distractor cell there in turn. Here it is with the head's answers drawn in, for the first
# two cells of the query and for the one that won.

# %% tags=["hide-input"]
first, tried = tables[0], [0, 1, edits[0][0]]
top_row = [overlay(images[0], torch.arange(49) == i) for i in tried]
bottom_row = [overlay(images[1], first[i], top=float(first.max())) for i in tried]
show(
    sheet([top_row, bottom_row], [f"query cell {i}" for i in tried], ["query", "distractor"], 7),
    "Top: the query cell being replaced. Bottom: the target's probability when each distractor "
    f"cell is put there, brighter being higher ({lab.about}, one query).",
)

# %% tags=["remove-input"]
say(
    f"Before any edit the target has a probability of {found.target_probability:.1%}. The best "
    f"swap lifts it to {first.max():.1%}, and the median swap leaves it at {first.median():.1%}. "
    "Most of the 2,401 candidates are tried for nothing, which later chapters will use."
)

# %% [markdown]
# Move the slider to step through the edits. The pasted pixels only illustrate them: the model was
# given swapped *cells*, and each cell has seen more of its photo than its own square.

# %%
HTML(swap_player(result.details, clf.classes))

# %% [markdown]
# ## Where it fails
#
# Equation {eq}`greedy` rewards one thing, the target's probability. It does not care whether a cell
# shows the bird, nor whether a wing is replaced with a wing. Our data marks the birds' parts with
# *keypoints*, so both can be measured. **Near-KP** is the share of edited cells that hold any
# keypoint. **Same-KP** is the share of edits whose two cells hold the same part.
#
# `cfxlib.compare` scores a list of methods on the same random queries. Later chapters call it as
# `lab.compare`, which fills in the data, the model and the last three arguments.

# %%
results = cfxlib.compare(lab.data, ["goyal"], clf, limit=lab.n, seed=seed, out=lab.runs)
show_results(
    results,
    ["flip_rate", "near_kp", "same_kp", "edits"],
    f"Goyal's method ({lab.about}).",
)

# %% [markdown]
# Below are the queries of that run with the worst scores, in the manner of Figure 1a of
# {cite:t}`wsae`.

# %% tags=["hide-input"]
records = [record for record in results.runs["goyal"] if record["edits"]]
records.sort(key=lambda r: sum(e["near_kp"] + e["same_kp"] for e in r["edits"]) / len(r["edits"]))
worst = [lab.explain(lab.queries[record["index"]], "goyal").details for record in records[:4]]
show(
    swap_rows(worst, [f"{r['source']} to {r['target']}" for r in records[:4]]),
    f"The {len(worst)} least meaningful of {len(records)} explanations ({lab.about}).",
)

# %% tags=["remove-input"]
say(
    f"In this run {1 - value(results, 'goyal', 'near_kp'):.0%} of the edited cells hold no "
    f"keypoint, and {1 - value(results, 'goyal', 'same_kp'):.0%} of the edits do not exchange a "
    "part for the same part. Such edits do move the model, but they tell a person little."
)

# %% tags=["nbval-check-output", "remove-cell"]
print("flips nearly all:", results.flip_rate["goyal"] > 0.8)
print("most edits pair unlike parts:", results.same_kp["goyal"] < 0.5)

# %% [markdown]
# ## What to take away
#
# - A swap counterfactual replaces cells of a feature grid until the head changes its answer.
# - The greedy search is exact for one edit at a time, and its cost is the number of pairs tried.
# - Left to itself it **edits the background** and **swaps parts that do not match**. Chapters 2 and
#   3 mend the first weakness, and chapter 4 the second.
#
# ## Exercises
#
# **1.** `search_edits` takes a table of `allowed` pairs. Allow a cell to be replaced only by the
# cell at the same position. Does the class still flip, and at what price?

# %% tags=["solution"]
in_place = cfxlib.search_edits(
    clf.head, cells[0], cells[1:], query.target, allowed=torch.eye(49, dtype=torch.bool)
)
# Replacing all 49 cells gives the distractor's own grid, so this search cannot fail.
say(f"It flips after {counted(len(in_place.edits), 'edit')}. The free search needed {len(edits)}.")

# %% [markdown]
# **2.** Break the method: use the query's mirror image as the distractor. Can the search reach the
# target without a single cell of the target species?

# %% tags=["solution"]
mirrored = clf.features(images[:1].flip(-1))
trick = cfxlib.search_edits(clf.head, cells[0], mirrored, query.target, shortlist=64)
say(
    f"Yes, after {counted(len(trick.edits), 'edit')}: removing the source's evidence was enough."
    if trick.flipped
    else f"Not here: {trick.reason}."
)
