# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 3. The auto-adaptive sequence
#
# **1.** Sorting twice gives each cell its rank.


# %% tags=["answer"]
def top_cells(semantic_map, count):
    ranks = semantic_map.argsort(descending=True).argsort()
    return (ranks < count) & (semantic_map > 0)


# %% [markdown]
# A fair comparison gives both cuts about as many pairs. Change the 3 until they have.
#
# **2.** Any $t$ under the top cell's weight will do.

# %%
tiny = float(weights.max()) / 2
stuck = lab.explain(query, "wsae", t=tiny, selection=False, max_distractors=1)
say(f"With t = {tiny:.2f}, {stuck.reason}.")
