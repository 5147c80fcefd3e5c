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
# Each chapter so far has shown a few pictures and a small table. **Do the methods rank as the
# papers say, and do the metrics measure what we hope?** This chapter makes the main tables again,
# on the same queries for every method, and then tests the tests.
#
# ```{admonition} Goals
# - Know exactly what each metric counts.
# - Read our results beside the published ones, with their uncertainty.
# - See three ways in which a number can flatter a method.
#
# About 25 minutes to read, and one or two to run in the `demo` profile.
# ```

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]

# %% tags=["imports"]
import pandas as pd
import seaborn as sns
import torch

from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, per_query, say, show, show_results, show_table, value
from cfxlib.course.tables import stored
from cfxlib.evaluation.metrics import keypoint_scores, parts_in
from cfxlib.evaluation.protocol import confusion, make_queries
from cfxlib.evaluation.realism import fid, inception_features
from cfxlib.evaluation.tables import published, wide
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
# A frame with a dot in it earns Near-KP. Two frames whose dots mark the same part earn Same-KP.
#
# ## What the metrics count
#
# | metric | what it counts | better |
# | --- | --- | --- |
# | flipped | the share of attempts that reach the target, also called the *flip ratio* | ↑ |
# | Near-KP | for each edit, ½ for each of its two cells that holds a keypoint | ↑ |
# | Same-KP | for each edit, 1 if its two cells hold the same part, left and right being alike | ↑ |
# | edits | the mean number of edits, over the queries that flipped | ↓ |
# | confidence | the target's mean probability on the counterfactuals | ↑ |
# | L1 | the mean change of a pixel value, on a scale from 0 to 1 | ↓ |
# | FID | how far the counterfactuals are from their originals, in a third network's features | ↓ |
# | sFID, KID | such distances from one half's counterfactuals to the *other* half's photos | ↓ |
# | judge agrees | the share of attempts in which a second classifier sees the target too | ↑ |
#
# Near-KP and Same-KP pool all the edits of the queries that flipped. The "first edit" columns take
# one edit from every query. WSAE-Net's text asks for a keypoint on *both* sides for Near-KP, but
# its baselines' numbers come from code that gives halves, and so do ours.

# %% tags=["nbval-check-output"]
edit = made[1].search.edits[0]
sides = [(view, edit.query_cell), (donors[edit.distractor], edit.distractor_cell)]
held = [
    {int(part) for x, y, part in view.keypoints if y // 32 * 7 + x // 32 == cell}
    for view, cell in sides
]
scores = {"near_kp": (bool(held[0]) + bool(held[1])) / 2, "same_kp": float(bool(held[0] & held[1]))}

assert scores == keypoint_scores(*(parts_in(view, cell, (7, 7)) for view, cell in sides))
print([sorted(lab.data.parts[part] for part in parts) for parts in held], scores)

# %% [markdown]
# Brackets hold 95% intervals: Wilson's for a rate, and a bootstrap of whole queries for the rest.
#
# ## The protocol, and Table 1
#
# Queries and distractors are test photos that the model gets right. A query's target is the class
# that its own class is most often mistaken for, and classes that are never mistaken are skipped.
# Distractors are drawn at random. A seed fixes all of it, so every method meets the same queries.

# %% tags=["hide-input"]
overview = []
for one_set in lab.datasets:
    for name in lab.models:
        clf = lab.classifier(name, one_set)
        accuracy = confusion(clf, one_set).trace() / len(one_set.test)
        sizes = [len(one_set.classes), len(one_set.train), len(one_set.test)]
        overview.append(
            [one_set.name, name, *sizes, f"{accuracy:.1%}", len(make_queries(clf, one_set))]
        )
overview += [
    ["CUB (paper)", "resnet50 / vgg16", 200, 5994, 5794, "82.0% / 81.5%", "4407 / –"],
    ["Dogs (paper)", "resnet50 / vgg16", 120, 12000, 8580, "88.4% / 86.7%", "–"],
]
columns = ["data", "model", "classes", "train", "test", "top-1", "queries"]
show_table(pd.DataFrame(overview, columns=columns), "Data and classifiers: WSAE-Net's Table 1.")

# %% [markdown]
# ## Table 2: the swap methods
#
# Two rivals are new here. **SCOUT** {cite:p}`wang2020` does not search: it swaps the one cell of
# each photo that attribution maps find most telling. **Dervakos** {cite:p}`dervakos2023` picks the
# distractor whose list of attributes is closest to the query's and then runs Goyal's search, so it
# appears only for data with attributes. `partswap` is the next chapter's.

# %%
tables = []
for one_set in lab.datasets:
    methods = ["goyal", "vandenhende", "scout", "dervakos", "wsae", "partswap"]
    methods = [m for m in methods if m != "dervakos" or one_set.test[0].attributes]
    tables += [lab.compare(methods, model=name, data=one_set) for name in lab.models]
table = pd.concat(one.lines for one in tables)
metrics = ["flip_rate", "single_near_kp", "single_same_kp", "near_kp", "same_kp", "edits"]
show_results(table, metrics, f"This run ({', '.join(d.name for d in lab.datasets)}).")

# %% [markdown]
# A run that fits in a minute has wide intervals. The stored results below are for 20 species of
# CUB, with the paper's values for all 200 under ours. Our classifiers have a fitted last layer
# where the paper's were fine-tuned in full, so compare the *order* of the methods more than their
# digits.

# %% tags=["remove-input"]
birds = stored("methods", data="CUB, 20 species")
show_results(birds, [*metrics, "seconds"], "Table 2 on 20 species of CUB.", paper="methods")
resnet = birds[birds["model"] == "resnet50"]
say("Take ResNet-50. " + contrast(resnet, "same_kp", "goyal", "wsae"))
say(contrast(resnet, "near_kp", "vandenhende", "wsae"))
say(contrast(resnet, "same_kp", "vandenhende", "wsae"))
ratio = value(resnet, "vandenhende", "seconds") / value(resnet, "wsae", "seconds")
say(f"An exact WSAE-Net search is {ratio:.0f} times faster than Vandenhende's.")

# %% [markdown]
# The paper's second data set is Stanford Dogs, of which we have only an annotated sample.

# %% tags=["remove-input"]
show_results(
    stored("methods", data="Stanford Dogs, 4 breeds"),
    metrics,
    "The 25 annotated dogs of StanfordExtra's sample, with stock ImageNet models. This is a very "
    "small sample, with few distractors. Published: all of Stanford Dogs.",
    paper="methods_dogs",
)

# %% [markdown]
# The paper's Figure 5 looks at single queries: how sure the model ends up, and how long it took.

# %% tags=["hide-input"]
records = per_query(tables[0]).query("method in ['goyal', 'vandenhende', 'wsae']")
figure = styled_figure(9, 3)
left, right = figure.subplots(1, 2)
flips = records.query("flipped")
sns.stripplot(flips, x="method", y="probability", hue="method", jitter=False, ax=left)
sns.scatterplot(flips, x="seconds", y="probability", hue="method", style="method", ax=right)
right.set(xscale="log")
sns.move_legend(right, "upper left", bbox_to_anchor=(1, 1))
show(figure, f"The target's final probability, and against time ({lab.about}, n = {lab.n}).")
means = flips.groupby("method")["probability"].mean()
say(
    "Mean final probability: " + ", ".join(f"{name} {p:.2f}" for name, p in means.items()) + ". "
    "A search stops at its first flip, so this measures the last edit's overshoot, not quality."
)

# %% [markdown]
# ## Table 3: adding WSAE-Net's parts to the baselines
#
# "WS" is the weighted semantic map of chapter 2, and "AES" the sequence of chapter 3.

# %%
added = {
    "": {},
    " + WS without mask + AES": {"weighted_map": True, "sequence": True},
    " + WS": {"mask": "sam", "weighted_map": True},
    " + WS + AES": {"mask": "sam", "weighted_map": True, "sequence": True},
}
rows = {m + name: (m, parts) for m in ("goyal", "vandenhende") for name, parts in added.items()}
metrics = ["flip_rate", "near_kp", "same_kp", "edits", "pairs"]
show_results(lab.compare(rows, quick=True), metrics, f"This run ({lab.about_quick}).")

# %% tags=["remove-input"]
ablation = stored("ablation")
metrics += ["candidates", "seconds"]
show_results(ablation, metrics, "Table 3: 20 species of CUB, ResNet-50, shortlist.", "ablation")
say(contrast(ablation, "near_kp", "vandenhende", "vandenhende + WS + AES"))
say(contrast(ablation, "flip_rate", "goyal", "goyal + WS + AES"))

# %% [markdown]
# ## CoLa-DCE's Table 1: which target?
#
# The paper finds that a near miss is easier to reach than a WordNet neighbour. It measures on
# ImageNet with a large diffusion model, so its FID is not comparable with ours. The published
# values are second-hand, for VGG-16 with batch norm.

# %%
painting = Lab(profile, data, seed, queries, family="diffusion")
rows = {f"ldce, {k}": ("ldce", {"targets": k}) for k in ("wordnet", "activation", "attribution")}
rows["cola-dce, attribution"] = ("cola-dce", {"targets": "attribution"})
targets = pd.concat(painting.compare(rows, model=name).lines for name in painting.models)
metrics = ["flip_rate", "confidence", "judge_rate", "l1", "fid", "sfid", "kid"]
show_results(targets, metrics, f"This run ({painting.data.name}).")

# %% tags=["remove-input"]
larger = stored("targets")
show_results(larger, metrics, "Stored results (toybirds, ResNet-18).")
theirs = published("targets").assign(n="1,000")
show_table(wide(theirs, metrics), "Published: ImageNet, VGG-16 with batch norm.")
say(contrast(larger, "flip_rate", "ldce, wordnet", "ldce, attribution"))
say(contrast(larger, "fid", "ldce, wordnet", "ldce, attribution"))

# %% [markdown]
# Its Figure 3b puts every setting on one plane: realism against success. The best corner is the
# top left. The paper draws it for three classifiers, and we for one.

# %% tags=["hide-input"]
points = larger.pivot(index="row", columns="metric", values="value").reset_index()
figure = styled_figure(7, 3.2)
ax = figure.subplots()
sns.scatterplot(points, x="fid", y="flip_rate", hue="row", style="row", s=70, ax=ax)
ax.set(xlabel="FID", ylabel="flip ratio", ylim=(0, 1.05))
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
show(figure, "FID against flip ratio for the stored results above, whose table gives each n.")

# %% [markdown]
# ## Doubting the metrics
#
# ### Near-KP, when the keypoints also prompt the mask
#
# WSAE-Net prompts SAM with the very keypoints that Near-KP then looks for. To see how much that
# lends it, prompt SAM from the image alone.

# %% tags=["remove-input"]
masks = stored("masks", data="CUB, 20 species")
show_results(masks, ["flip_rate", "near_kp", "same_kp"], "20 species of CUB, ResNet-50, shortlist.")
say(contrast(masks, "near_kp", "SAM, keypoint prompts", "SAM, no annotations"))

# %% [markdown]
# ### Mean edits, when failures are dropped
#
# The mean number of edits leaves out the queries that never flip, and those are the hard ones. So a
# method can improve its score by giving up.

# %%
rows = {f"stop after {n}": ("goyal", {"max_edits": n}) for n in (49, 2, 1)}
quitting = lab.compare(rows, shortlist=64)
show_results(quitting, ["flip_rate", "edits"], f"Goyal's search with a limit ({lab.about}).")

# %% [markdown]
# These are the same searches, cut short. The last is no better a method than the first, which is
# why a metric that counts only flipped queries shows its own n.
#
# ### FID, when the sample is small
#
# FID compares the means and covariances of two sets of features, and small samples estimate those
# badly. Here is the FID between two sets of *unedited* photos, which should be zero.

# %% tags=["hide-input"]
sizes = [n for n in (4, 8, 16, 32) if 2 * n <= len(lab.data.test)]
order = torch.randperm(len(lab.data.test), generator=torch.Generator().manual_seed(seed))
photos = [lab.data.test[index].view().image for index in order[: 2 * sizes[-1]]]
features = inception_features(photos, lab.clf.device)
distances = [fid(features[0::2][:n], features[1::2][:n]) for n in sizes]
figure = styled_figure(5, 2.8)
ax = sns.lineplot(x=sizes, y=distances, marker="o", ax=figure.subplots())
ax.set(xlabel="photos in each set", ylabel="FID", ylim=0)
show(figure, f"FID between two random sets of unedited photos ({lab.data.name}).")
say(
    f"It goes from {distances[0]:.0f} at n = {sizes[0]} to {distances[-1]:.0f} at n = {sizes[-1]}, "
    "with no edit at all. Compare FIDs only at the same n. Ours also use timm's Inception-v3, not "
    "the standard FID weights."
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
# - The [claims page](../book/reference/claims.md) lists what held of both papers, and what did not.
#
# ## Exercises
#
# **1.** What would Near-KP be for cells that are picked at random?

# %% tags=["solution"]
views = [query.sample.view() for query in lab.queries[: lab.n]]
holds = [bool(parts_in(view, cell, (7, 7))) for view in views for cell in range(49)]
say(f"{sum(holds) / len(holds):.2f}, the share of all cells that hold a keypoint.")

# %% [markdown]
# **2.** Break FID: find a "method" with a perfect score against its originals. Does sFID fall for
# it? And what does the autoencoder alone cost, with no edit?

# %% tags=["solution"]
from cfxlib.data.geometry import resized
from cfxlib.evaluation.realism import realism

with torch.no_grad():
    codec = painting.painter
    round_trip = [
        resized(codec.decode(codec.encode(p[None])), 224)[0].clamp(0, 1) for p in photos[:16]
    ]
nothing = realism(features[:16], features[:16])
floor = realism(features[:16], inception_features(round_trip, lab.clf.device))
say(
    f"Changing nothing scores FID {abs(nothing['fid']):.0f} but sFID {nothing['sfid']:.0f}. "
    f"The round trip alone scores FID {floor['fid']:.0f} (n = 16), the floor for the paper's "
    "sampler. The fast one adds only its change to the original, and so can go below it."
)
