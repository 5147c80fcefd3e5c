# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Project: invent a method, and beat WSAE-Net
#
# You have built five methods, and know how each one fails. **Can you build a better one?** Write a
# swap method that beats `wsae` on the paper's own table: it must flip as many photos, have a higher
# Same-KP, and take at most one edit more.
#
# > **Goals**
# >
# > - Turn an idea into a function, and the function into a row of a table.
# > - Choose its settings on some photos, and report it on others.
# >
# > An hour or two of work. The page runs in under a minute in the `demo` profile.

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]

# %% tags=["imports"]
import cfxlib
from cfxlib.course.exercises import check_project
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, say, show, show_results

# %% [markdown]
# ## The rules
#
# - Your method may use the classifier, the photos and any pretrained network. It may not read the
#   keypoints, since they score it.
# - Try your ideas on the *practice* queries, which this chapter's `seed` plus 1 draws. Run the
#   final table once, when you have done. Whatever you tune on looks better than it is.
# - Say what the interval allows you to claim. With ten queries that is little, so raise `queries`.
#
# Here is the method to beat, on one practice query.

# %%
lab, practice = Lab(profile, data, seed, queries), Lab(profile, data, seed + 1, queries)
final = {query.sample.name for query in lab.queries[: lab.n]}
fresh = [query for query in practice.queries if query.sample.name not in final] or practice.queries
result = practice.explain(fresh[0], "wsae")
show(result.figure(), f"WSAE-Net ({lab.about}).")

# %% [markdown]
# ## Ideas
#
# | `wsae` | so you could | see |
# | --- | --- | --- |
# | runs out of cells | let the sequence grow, or rank cells with a bonus | chapter 3 |
# | rewards cells that are merely alike | ask for mutual matches | chapters 4 and 7 |
# | ranks by the source's evidence | rank by how the classes differ | SCOUT, in chapter 6 |
# | is greedy | reward the edit that finishes, or prune the needless ones | chapter 7 |
#
# ## Your method
#
# This starter is chapter 1's search over 20 distractors. Give it a table of `allowed` pairs, a
# `bonus`, or both. Each has a row for each of the query's 49 cells, and 49 columns a distractor.


# %% tags=["starter"]
def my_method(clf, photo, distractors, target):
    return cfxlib.swap_cells(clf, photo, distractors, target, shortlist=64)


# %% [markdown]
# Look at what it does before you count anything.

# %%
for query in fresh[:2]:
    show(practice.explain(query, my_method).figure(), f"Your method in practice ({lab.about}).")

# %% tags=["nbval-check-output", "remove-cell"]
print("practice leaves the final queries alone:", fresh[0].sample.name not in final)

# %% [markdown]
# ## The final table

# %% tags=["check"]
table = lab.compare(["wsae", my_method])
show_results(table, ["flip_rate", "same_kp", "edits"], f"The final queries ({lab.about}).")
if check_project(table, "my_method"):
    say(contrast(table, "same_kp", "wsae", "my_method"))

# %% [markdown]
# ## Going further
#
# Toybirds are kind to every method. Run this page with `--profile photos`, and see whether your
# lead survives real birds. Then take one ingredient out at a time, to learn which one earns it.
#
# One [solution](solutions/10_project.py) stands apart.
