"""The built-in methods, and the module of each. Importing this loads no PyTorch."""

METHODS = {
    "graft": "graft.graft",
    "goyal": "swap.goyal",
    "vandenhende": "swap.vandenhende",
    "scout": "swap.rivals",
    "dervakos": "swap.rivals",
    "wsae": "swap.wsae",
    "partswap": "swap.partswap",
    "ldce": "diffusion.ldce",
    "cola-dce": "diffusion.cola_dce",
    "quickpaint": "diffusion.quickpaint",
}
FILES = ("explanation.png", "counterfactual.png", "result.json")  # what an explanation saves
AUDIT_FILES = ("report.html", "audit.json")
