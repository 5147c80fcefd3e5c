# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 5. CoLa-DCE
#
# **1.** Gradients can be tiny, so the cosine needs a smaller `eps` than its default.


# %% tags=["answer"]
def soft_consensus(push, delta):
    return push * torch.cosine_similarity(push, delta, eps=1e-20).relu()[:, None]


# %% [markdown]
# **2.** Whatever the last steps add is no longer that concept's doing, though a figure would still
# name it.

# %%
for lifted in (0, 150):
    one = lab.explain(query, "cola-dce", k=1, lift_below=lifted)
    say(
        f"With lift_below={lifted} the target reaches {one.probability:.0%}, and the concept "
        f"carried {one.details.concepts.carried:.0%}."
    )
