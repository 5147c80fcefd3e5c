"""The tables of the settings page, from each method's own signature and its comments."""

import inspect
import re
from typing import Annotated, Any, Literal, get_args, get_origin

from cfxlib.method import declared_settings
from cfxlib.method_names import METHODS
from cfxlib.methods import resolve


def settings_tables() -> str:
    """Markdown: a section for each method, with every setting's default, values and meaning."""
    functions = {name: resolve(name, {}).function for name in METHODS}
    # A setting that several methods share is explained once, where it first appears.
    shared: dict[str, str] = {}
    sections = []
    for name, function in functions.items():
        shared = meanings(function) | shared
        known, usual = shared | meanings(function), _usual(name)
        rows = []
        for setting, (kind, default) in declared_settings(function).items():
            shown = usual.get(setting, f"`{default!r}`")
            rows.append(f"| `{setting}` | {shown} | {known[setting]}{_values(kind)} |")
        head = "| setting | default | meaning |\n| --- | --- | --- |"
        sections.append("\n".join([f"## {name}\n", f"{inspect.getdoc(function)}\n", head, *rows]))
    return "\n\n".join(sections)


def meanings(function: Any) -> dict[str, str]:
    """The comment beside each parameter, and beside each key of its `**changes`."""
    sources = [inspect.getsource(function).partition(") -> ")[0]]
    classes = list(get_args(function.__annotations__.get("changes")))
    for keys in classes:
        sources.append(inspect.getsource(keys))
        # A TypedDict forgets its base, but its source names it.
        bases = re.findall(r"^class \w+\((?!TypedDict)(\w+)", sources[-1])
        classes += [getattr(inspect.getmodule(keys), name) for name in bases]
    return dict(re.findall(r"^    (\w+): .*  # (.+)$", "\n".join(sources), re.M))


def _usual(name: str) -> dict[str, str]:
    """The defaults that a painter settles as it runs, and the paper sampler's if they differ."""
    if not METHODS[name].startswith("diffusion"):
        return {}
    from cfxlib.diffusion import cola_dce, ldce, quickpaint

    added = cola_dce.ADDED if name == "cola-dce" else {"fast": {}, "paper": {}}
    fast, paper = ldce.PAPER | ldce.SHORTCUTS | added["fast"], ldce.PAPER | added["paper"]
    if name == "quickpaint":
        fast = paper = ldce.FAST | quickpaint.TUNED
    usual = {"size": "the model's own", "angle": "45, in 3 channels"}
    return usual | {
        key: f"`{value!r}`" + f"; paper: `{paper[key]!r}`" * (paper[key] != value)
        for key, value in fast.items()
    }


def _values(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f" ({', '.join(f'`{value}`' for value in get_args(kind))})"
    rules = get_args(kind)[1:] if get_origin(kind) is Annotated else ()
    limits = [limit for rule in rules for limit in getattr(rule, "metadata", [rule])]
    words = {"gt": "over", "ge": "from", "le": "up to"}
    ends = [
        f"{word} {end:g}"
        for limit in limits
        for key, word in words.items()
        if (end := getattr(limit, key, 1e6)) < 1e6
    ]
    return f" ({' '.join(ends)})" if ends else ""
