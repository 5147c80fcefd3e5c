# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 2. Weighted semantic maps
#
# **1.** A channel's weight may be negative, so a cell's sum can be, and ReLU then rules it out.


# %% tags=["answer"]
def grad_cam(cells, gradient):
    weights = gradient.mean((1, 2), keepdim=True)
    return (weights * cells).sum(0).relu().flatten()


# %% [markdown]
# **2.** Beaks, crowns and tails lie on the outline, so this throws out the parts that matter.

# %%
strict = lab.explain(query, my_ws, cover=1.0)
say(f"Pairs allowed: {int(strict.details.allowed.sum())}. {strict.outcome}")
