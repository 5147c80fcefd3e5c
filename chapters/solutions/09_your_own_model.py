# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 9. Your own model
#
# **1.** A mirror keeps everything that defines a species, so it is the control for the grey.


# %% tags=["answer"]
def changed_answers(model, pictures, change):
    before, after = (model(batch).argmax(1) for batch in (pictures, change(pictures)))
    return float((before != after).float().mean())


# %% [markdown]
# **2.** `partswap` rewards parts that both photos have, and a tag has no counterpart. It goes there
# only when the model leaves it no choice, so a pleasing explanation can hide a bad model.

# %%
marked, plain = ([s for s in photos.test if s.label == label][:6] for label in pair)
show(cfxlib.survey(clf, plain, marked, "partswap").figure(), "A survey by partswap.")
