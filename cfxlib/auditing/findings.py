"""An audit's results in plain sentences, each with its evidence."""

from collections.abc import Iterator
from typing import Any

from cfxlib.auditing.shortcuts import Test
from cfxlib.words import counted, short


def findings(audit: dict[str, Any]) -> list[dict[str, str]]:
    """The gravest first. Each has its `text`, its `level`, and the `section` with its evidence."""
    return [
        {"level": level, "section": section, "text": text}
        for part in (_shortcuts, _flaws, _mistakes, _clear)
        for level, section, text in part(audit)
    ]


def evidence(test: Test, is_brief: bool = False) -> str:
    """What a test did, and what came of it. If brief, only its most telling trial."""
    own, rival = map(short, test["classes"])
    if test["verdict"] == "not tested":
        return f"{own} against {rival} was not tested for backgrounds: {test['reason']}."
    share = f"{test['share']:z.0%} ({test['low']:z.0%} to {test['high']:z.0%})"
    share += " of the gap between the two classes' scores"
    if test["kind"] == "mark":
        marked = f"{test['marked']['count']} of {test['marked']['of']} photos of {own}"
        lead = f"A mark {test['place']} was seen in {marked}. It accounts for {share}."
    else:
        whose = "The training photos' backgrounds" if test.get("of_training") else "Backgrounds"
        lead = f"{whose} account for {share}."
    wording = {  # for each trial: the change, whose photos it was made to, and its control
        "added": ("With it added", rival, "with a plain patch in its place"),
        "removed": ("With it removed", own, "with as much removed elsewhere"),
        "first": (f"On backgrounds of {rival}", own, "on those of its own class"),
        "second": (f"On backgrounds of {own}", rival, "on those of its own class"),
    }
    trials = sorted(test["trials"].items(), key=lambda one: one[1]["control"] - one[1]["changed"])
    told = [_told(trial, *wording[name]) for name, trial in trials[: 1 if is_brief else None]]
    return " ".join([lead, *told])


def _told(trial: dict[str, Any], change: str, name: str, control: str) -> str:
    count = f"{trial['changed']} of {trial['of']} right answers for {name} turn wrong"
    return f"{change}, {count} ({_range(trial)}), against {trial['control']} {control}."


def _range(entry: dict[str, Any]) -> str:
    return f"{entry['low']:.0%} to {entry['high']:.0%}"


def _shortcuts(audit: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    for test in sorted(
        audit["shortcuts"], key=lambda test: (test["kind"] != "mark", -test["share"])
    ):
        own, rival = map(short, test["classes"])
        cue = "a mark" if test["kind"] == "mark" else "what is around the object"
        lead = f"Shortcut: the model uses {cue} to tell {own} from {rival}."
        yield "grave", "shortcuts", f"{lead} {evidence(test, True)}"


def _flaws(audit: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    if copies := audit["duplicates"]:
        text = f"The training split holds a copy of {len(copies):,} of the {audit['of']:,} test"
        yield "grave", "copies", f"{text} photos, so the accuracy may be too high."
    if doubted := sum(mistake["label_in_doubt"] for mistake in audit["mistakes"]):
        text = f"Check the label of {counted(doubted, 'test photo')}: the model is sure of another"
        yield "warning", "mistakes", f"{text} class, and an independent network agrees."


def _mistakes(audit: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    worst = audit["classes"][0]
    text = f"The model gets {audit['right']:,} of {counted(audit['of'], 'photo')} right: "
    text += f"{audit['accuracy']:.1%} ({_range(audit)})."
    if worst["right"] < worst["of"]:
        text += f" It does worst on {short(worst['name'])}, with {worst['right']:,} of "
        text += f"{worst['of']:,} ({_range(worst)})."
    for most in audit["confusions"][:1]:
        text += f" Its commonest mistake is to take {short(most['label'])} for "
        text += f"{short(most['said'])}, in {most['count']:,} of {counted(most['of'], 'photo')}."
    yield "plain", "accuracy", text
    for found in audit["surveys"][:2]:
        for group in found["groups"][:1]:
            way = f"To turn {short(found['source'])} into {short(found['target'])}"
            share = (
                f"{group['share']:.0%} of the effect, in {group['photos']} of {found['of']} photos"
            )
            change = "mostly change" if group["share"] > 0.5 else "change several things, above all"
            yield "plain", "pairs", f"{way}, grafts {change} {_part(group['name'])} ({share})."


def _part(name: str) -> str:
    known = {"off the object": "something off the object", "the whole object": name}
    return known.get(name) or (
        "one part, which the report pictures" if name.startswith("part ") else f"the {name}"
    )


def _clear(audit: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """What was not found, and what was not looked for. Neither is an all-clear."""
    for test in audit["tests"]:
        if test["verdict"] == "not tested":
            yield "warning", "shortcuts", evidence(test)
        elif test["verdict"] == "not found" and test["kind"] == "mark":
            lead = "Something goes with one class, though this model was not shown to use it."
            yield "warning", "shortcuts", f"{lead} {evidence(test, True)}"
    if weak := [
        t for t in audit["tests"] if (t["kind"], t["verdict"]) == ("background", "not found")
    ]:
        test, coverage = max(weak, key=lambda test: test["share"]), audit["coverage"]
        lead = "Nothing else" if audit["shortcuts"] else "No shortcut"
        pairs = f"{coverage['tested']} of {counted(coverage['pairs'], 'pair')} of rival classes"
        nearest = f"The nearest was for {' and '.join(map(short, test['classes']))}."
        text = f"{lead} beat its control in tests of {pairs}. {nearest} {evidence(test, True)}"
        yield "plain", "shortcuts", text
    if audit["duplicates"] is None:
        text = "The data has no training split, so copies between splits were not looked for."
        yield "plain", "copies", text
