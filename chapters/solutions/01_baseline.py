# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 1. The baseline
#
# **1.** The greater of the two distances, in rows and in columns, must be within reach.


# %% tags=["answer"]
def nearby_pairs(side, reach):
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side))  # (side², 2)
    return (places[:, None] - places).abs().amax(2) <= reach


# %% [markdown]
# The same place is the same part only if both birds have one pose. Chapter 4 does without that.
#
# **2.** The mirror image has no evidence for the target, but swaps can still remove the source's.

# %%
mirrored = clf.features(images[:1].flip(-1))
trick = cfxlib.search_edits(clf.head, grid, mirrored, query.target, shortlist=64)
say(
    f"It flips after {counted(len(trick.edits), 'edit')}."
    if trick.flipped
    else f"Here that is not enough: {trick.reason}."
)
