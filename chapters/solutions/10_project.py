# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 10. Project
#
# One answer of many: rule no pair out, so that the search cannot run dry, and pay a bonus for
# chapter 7's mutual matches on the object, with that chapter's weight of a half.

# %% tags=["answer"]
from cfxlib.models.parts import objectness, patch_features
from cfxlib.swap.partswap import part_matches


def my_method(clf, photo, distractors, target):
    patches, attention = patch_features([photo, *distractors], clf.device, side=21)
    matches = part_matches(patches, objectness(patches, attention), clf.grid, temperature=0.07)
    return cfxlib.swap_cells(clf, photo, distractors, target, bonus=matches / 2, shortlist=64)
