# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Evaluation: the papers' tables, and doubts about them
#
# Chapter 5 ended with two numbers that disagreed. **Do the methods rank as the papers say, and do
# the metrics measure what we hope?** This chapter writes the metrics, makes the main tables again
# on the same queries for every method, and then tests the tests.
#
# > **Goals**
# >
# > - Write Same-KP and FID, and know exactly what they count.
# > - Read our results beside the published ones, with their uncertainty.
# > - See three ways in which a number can flatter a method.
# >
# > About 25 minutes to read, and one or two to run in the `demo` profile.

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]

# %% tags=["imports"]
from itertools import product

import pandas as pd
import seaborn as sns
import torch

from cfxlib.course.exercises import check
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, per_query, say, show, show_results, show_table, value
from cfxlib.course.tables import stored
from cfxlib.evaluation import realism
from cfxlib.evaluation.protocol import make_queries
from cfxlib.evaluation.tables import published, wide
from cfxlib.models.labels import accuracy
from cfxlib.plots.style import styled_figure
from cfxlib.plots.swaps import swap_rows

# %%
lab = Lab(profile, data, seed, queries)
query = lab.examples[0]
made = [lab.explain(query, method).details for method in ("goyal", "wsae")]
view, donors = query.sample.view(), [sample.view() for sample in query.distractors(20)]

# %% tags=["remove-input"]
figure = swap_rows(made, ["goyal", "wsae"])
for column, one in enumerate(made):
    views = (view, donors[one.search.edits[0].distractor])
    for ax, shown in zip(figure.axes[column::2], views, strict=True):
        ax.scatter(*shown.keypoints[:, :2].T, s=14, c="white", edgecolors="black")
show(figure, f"Edits are scored by the keypoints (dots) inside their frames ({lab.about}).")

# %% [markdown]
# ## Write a metric
#
# An edit earns a half of **Near-KP** for each of its two frames that holds a dot. It earns 1 of
# **Same-KP** if both hold the same part, left and right being alike. WSAE-Net's text asks for a dot
# on *both* sides for Near-KP, but its baselines' numbers come from code that gives halves, and so
# do ours.


# %%
def parts_in(view, cell):
    """The numbers of the parts whose keypoints lie in a cell, which is 32 pixels wide."""
    return {int(part) for x, y, part in view.keypoints if y // 32 * 7 + x // 32 == cell}


edit = made[1].search.edits[0]
sides = parts_in(view, edit.query_cell), parts_in(donors[edit.distractor], edit.distractor_cell)
taken, put = (", ".join(lab.data.parts[part] for part in side) or "no part" for side in sides)
say(f"WSAE-Net's first edit takes out: {taken}. It puts in: {put}.")

# %% [markdown]
# To the library, a *metric* is any function from a result to a number. This one scores a result's
# first edit, as the upper half of WSAE-Net's Table 2 does.

# %%
photos = {sample.name: sample for one_set in lab.datasets for sample in one_set.test}


def my_same_kp(result):
    edit = result.edits[0]
    donor = photos[result.distractors[edit.distractor]].view()
    if donor.keypoints is None or result.original.keypoints is None:
        return None
    return bool(parts_in(result.original, edit.query_cell) & parts_in(donor, edit.distractor_cell))


# %% [markdown]
# ## The protocol
#
# Queries and distractors are test photos that the model gets right. A query's target is the class
# that its own class is most often mistaken for, and classes that are never mistaken are skipped.
# Distractors are drawn at random. A seed fixes all of it, so every method meets the same queries.
# Our classifiers have a fitted last layer, where the paper's were fine-tuned in full.

# %% tags=["hide-input"]
overview = []
for one_set, name in product(lab.datasets, lab.models):
    clf = lab.classifier(name, one_set)
    right, asked = accuracy(clf, one_set, None)["value"], len(make_queries(clf, one_set))
    overview.append([f"This run: {one_set.name}", name, f"{right:.1%}", asked])
overview += [[f"Stored: {name}", *rest] for name, *rest, _ in stored("classifiers").values]
overview += [
    ["Paper: CUB, 200 species", "resnet50 / vgg16", "82.0% / 81.5%", "4407 / –"],
    ["Paper: Stanford Dogs", "resnet50 / vgg16", "88.4% / 86.7%", "–"],
]
overview = pd.DataFrame(overview, columns=["data", "model", "accuracy", "queries"])
show_table(overview, "The classifiers, with those of WSAE-Net's Table 1.")

# %% [markdown]
# ## The swap methods
#
# Two rivals are new here. [SCOUT](https://arxiv.org/abs/2004.07769) does not search: it swaps the
# one cell of each photo that attribution maps find most telling.
# [Dervakos et al.](https://arxiv.org/abs/2305.17667) pick, from the whole target class, the photo
# whose list of attributes is closest to the query's, and then run Goyal's search. That needs data
# with attributes.

# %%
tables = []
for one_set in lab.datasets:
    methods = ["goyal", "vandenhende", "scout", "dervakos", "wsae"]
    methods = [m for m in methods if m != "dervakos" or one_set.test[0].attributes]
    for name in lab.models:
        tables.append(lab.compare(methods, model=name, data=one_set, metrics=[my_same_kp]))

# %% tags=["nbval-check-output"]
assert all(
    torch.allclose(*torch.tensor([t.my_same_kp.tolist(), t.single_same_kp.tolist()]))
    for t in tables
)
print("Our metric agrees with the library's, for every method.")

# %% tags=["remove-input"]
lines = pd.concat(one.lines for one in tables)
caption = f"This run ({', '.join(one.name for one in lab.datasets)})."
show_results(lines, ["flip_rate", "my_same_kp", "near_kp", "same_kp", "edits"], caption)

# %% [markdown]
# The last three columns pool all the edits of the queries that flipped, and say so with an n of
# their own. Brackets hold 95% intervals: Wilson's for a rate, and else a bootstrap of whole
# queries. So small a run has wide ones, and here is a larger one on real birds. Compare the *order*
# of the methods with the paper's more than their digits. These birds lack CUB's attributes, so
# Dervakos's method is given the colour at each keypoint.

# %% tags=["remove-input"]
birds = stored("methods", data="CUB, 20 species", model="resnet50").query("row != 'partswap'")
caption = "With WSAE-Net's Table 2 (stored results: 20 species of CUB, ResNet-50)."
show_results(birds, ["flip_rate", "near_kp", "same_kp", "edits"], caption, "methods")
say(contrast(birds, "near_kp", "vandenhende", "wsae"))
say(contrast(birds, "same_kp", "vandenhende", "wsae"))
saving = value(birds, "vandenhende", "candidates") / value(birds, "wsae", "candidates")
say(
    f"WSAE-Net scores {saving:.0f} times fewer pairs than Vandenhende's method, and flips "
    f"{value(birds, 'wsae', 'flip_rate'):.0%} of the queries."
)

# %% [markdown]
# The [results page](../book/reference/results.md#swaps) has the same for VGG-16, and for a small
# sample of the paper's second data set, Stanford Dogs.
#
# The paper's Figure 5 looks at single queries: how sure the model ends up, and how long it took.

# %% tags=["hide-input"]
flips = per_query(tables[0]).query("flipped and method in ['goyal', 'vandenhende', 'wsae']")
figure = styled_figure(7, 3)
ax = figure.subplots()
sns.scatterplot(flips, x="seconds", y="probability", hue="method", style="method", ax=ax)
ax.set(xscale="log", ylabel="the target's final probability")
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
show(figure, f"Each dot is one search that flipped ({lab.about}, n = {lab.n} a method).")

# %% [markdown]
# A search stops at its first flip, so the **final probability** measures the last edit's overshoot,
# not quality.
#
# The paper's Table 3 adds its parts to the two baselines. "WS" is the weighted semantic map of
# chapter 2, and "AES" the sequence of chapter 3.

# %% tags=["remove-input"]
ablation = stored("ablation")
caption = "With WSAE-Net's Table 3 (stored results: 20 species of CUB, ResNet-50, a shortlist)."
show_results(ablation, ["flip_rate", "near_kp", "same_kp"], caption, "ablation")
say(contrast(ablation, "near_kp", "vandenhende", "vandenhende + WS + AES"))
say(contrast(ablation, "flip_rate", "goyal", "goyal + WS + AES"))

# %% [markdown]
# ## Is a painting realistic?
#
# Keypoints cannot score a painting. **FID** asks whether a *set* of edited photos looks like a set
# of real ones, to a third network. It compares the means and covariances of their features:
#
# $$
# \text{FID} = \lVert \mu_1 - \mu_2 \rVert^2
# + \operatorname{tr}\big(\Sigma_1 + \Sigma_2 - 2 (\Sigma_1 \Sigma_2)^{1/2}\big)
# $$
#
# Write each covariance as $X^\top X$, for centred and scaled features $X$. The trace of the root is
# then the sum of the singular values of $X_1 X_2^\top$.


# %% tags=["nbval-check-output"]
def fid(first, second):
    """Between two sets of features, each (photos, 2048)."""
    one, other = ((x - x.mean(0)).double() / (len(x) - 1) ** 0.5 for x in (first, second))
    spread = one.square().sum() + other.square().sum()
    shared = torch.linalg.svdvals(one @ other.T).sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + spread - 2 * shared)


order = torch.randperm(len(lab.data.test), generator=torch.Generator().manual_seed(seed))
unedited = [lab.data.test[index].view().image for index in order[:64]]
features = realism.inception_features(unedited, lab.clf.device)
halves = features[0::2], features[1::2]
assert abs(fid(*halves) / realism.fid(*halves) - 1) < 1e-3
print("Our FID is the library's.")

# %% [markdown]
# CoLa-DCE's Table 1 uses it to compare ways of choosing the target: a neighbour in WordNet (for
# data without WordNet, another member of the class's family), or chapter 5's near miss, by the
# channels' activation or by their relevance, which it calls attribution.

# %%
painting = Lab(profile, data, seed, queries, family="diffusion")
rows = {f"ldce, {kind}": ("ldce", {"targets": kind}) for kind in ("wordnet", "attribution")}
targets = pd.concat(painting.compare(rows, model=name).lines for name in painting.models)

# %% tags=["remove-input"]
metrics = ["flip_rate", "judge_rate", "fid"]
show_results(targets, metrics, f"This run ({painting.data.name}).", of="method, target")
larger = stored("targets")
show_results(larger, metrics, "Stored results (toybirds).", of="method, target")
for name, own in larger.groupby("model"):
    say(f"{name}: " + contrast(own, "flip_rate", "ldce, wordnet", "ldce, attribution"))
show_table(
    wide(published("targets").assign(n="1,000"), metrics, of="method, target"),
    "CoLa-DCE's Table 1, second-hand: ImageNet, VGG-16 with batch norm, a large painter.",
)

# %% [markdown]
# Its Figure 3b puts every setting on one plane: realism against success. The best corner is the
# top left.

# %% tags=["hide-input"]
sweep = stored("concepts").query("row.str.endswith(', spatial')")
points = sweep.pivot(index=["model", "row"], columns="metric", values="value").reset_index()
points["k"] = points["row"].str.removesuffix(", spatial")
figure = styled_figure(8, 3.2)
ax = figure.subplots()
sns.scatterplot(points, x="fid", y="flip_rate", hue="model", style="model", s=70, ax=ax)
for point in points.itertuples():
    ax.annotate(point.k, (point.fid, point.flip_rate), (5, 3), textcoords="offset points")
ax.set(xlabel="FID", ylabel="flipped", ylim=(0, 1.1))
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
show(figure, f"CoLa-DCE with that many concepts (stored results: toybirds, n = {sweep.n.iloc[0]}).")

# %% [markdown]
# ## Where the metrics fail
#
# ### FID, when the sample is small
#
# Small samples estimate a covariance badly. Here is the FID between two sets of *unedited* photos,
# which should be zero.

# %% tags=["hide-input"]
sizes = [n for n in (2, 4, 8, 16, 32) if n <= len(halves[1])]
distances = [fid(halves[0][:n], halves[1][:n]) for n in sizes]
figure = styled_figure(5, 2.8)
ax = sns.lineplot(x=sizes, y=distances, marker="o", ax=figure.subplots())
ax.set(xlabel="photos in each set", ylabel="FID", ylim=0)
show(figure, f"FID between two random sets of unedited photos ({lab.data.name}).")
say(
    f"It goes from {distances[0]:.0f} at n = {sizes[0]} to {distances[-1]:.0f} at n = {sizes[-1]}, "
    "with no edit at all. Compare FIDs only at the same n. Ours also use timm's Inception-v3, not "
    "the standard FID weights."
)

# %% [markdown]
# ### Mean edits, when failures are dropped
#
# The mean number of edits leaves out the queries that never flip, and those are the hard ones. So a
# method can improve its score by giving up. These are the same searches, cut short.

# %%
rows = {f"stop after {n}": ("goyal", {"max_edits": n}) for n in (49, 2, 1)}
quitting = lab.compare(rows, shortlist=64)
show_results(quitting, ["flip_rate", "edits"], f"Goyal's search with a limit ({lab.about}).")

# %% [markdown]
# WSAE-Net's short sequences give up in just this way, so read its edits beside its flips.
#
# ### Near-KP, when the keypoints also prompt the mask
#
# WSAE-Net prompts SAM with the very keypoints that Near-KP then looks for. To see how much that
# lends it, prompt SAM from the image alone.

# %% tags=["remove-input"]
masks = stored("masks", data="CUB, 20 species")
say(
    "On 20 species of CUB: "
    + contrast(masks, "near_kp", "SAM, keypoint prompts", "SAM, no annotations")
)

# %% tags=["nbval-check-output", "remove-cell"]
first = tables[0]
print("wsae beats goyal on both:", first.near_kp_gain["wsae"] > 0, first.same_kp_gain["wsae"] > 0)
print("giving up looks better:", quitting.edits["stop after 1"] < quitting.edits["stop after 49"])

# %% [markdown]
# ## What to take away
#
# - Give every method the same queries, and show n, the failures and an interval.
# - A mean over successes rewards giving up, and FID depends on the size of the sample.
# - None of these metrics says whether an explanation is *right*. The next chapter can.
# - The [claims page](../book/reference/claims.md) lists what held of both papers, and what did not.
#
# ## Exercises
#
# **1.** Ten flips of ten do not prove a rate of 100%. With $p$ the share of $n$ that flipped and
# $z = 1.96$, Wilson's interval is
#
# $$
# \frac{p + z^2 / 2n \;\pm\; z \sqrt{p (1 - p) / n + z^2 / 4n^2}}{1 + z^2 / n}
# $$
#
# Write it. How many flips in a row does it take to show a rate over 99%?


# %% tags=["starter"]
def wilson(flips, n):
    """The low and the high end of the interval."""


# %% tags=["check"]
if check(wilson):
    say(f"It takes {next(n for n in range(1, 9999) if wilson(n, n)[0] > 0.99)} flips in a row.")

# %% [markdown]
# **2.** Break FID: find a "method" with a perfect score against its originals. The library's
# `realism.realism` also gives sFID, which compares one half's edits with the *other* half's
# originals. Does that fall for it? And what does the autoencoder alone cost, with no edit?
#
# The [solutions](solutions/06_evaluation.py) stand apart.
