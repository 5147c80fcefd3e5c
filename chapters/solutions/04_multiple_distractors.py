# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 4. Many distractors
#
# **1.** This is the germ of chapter 7's mutual matches.


# %% tags=["answer"]
def two_way(cosine, temperature):
    logits = cosine / temperature
    return logits.log_softmax(1) + logits.log_softmax(0)


# %% [markdown]
# **2.** The cells most like the query's are those in which the two species *agree*, and swapping
# them moves the model least. Without the sequence, the search is free to choose them.

# %%
rows = {f"weight {x}": (my_wsae, {"weight": x}) for x in (0.1, 20)}
pull = lab.compare(rows, quick=True, u=u, t=1)
say(contrast(pull, "edits", "weight 0.1", "weight 20"))
