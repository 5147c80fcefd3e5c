# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 7. Beyond the papers
#
# **1.** Test each edit against those that are still kept. Two edits may each be needless alone, and
# yet not both.


# %% tags=["answer"]
def pruned(edits, flips):
    kept = list(edits)
    for edit in edits:
        others = [other for other in kept if other != edit]
        kept = others if flips(others) else kept
    return kept


# %% [markdown]
# **2.** With a list of one, the head only confirms the gradient's choice.

# %%
rows = {f"{size}": (my_partswap, {"shortlist": size}) for size in (1, 64)}
say(contrast(lab.compare(rows, weight=weight), "edits", "1", "64"))
