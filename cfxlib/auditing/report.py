"""The audit as one page, which needs no other file and no network."""

from collections import Counter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from cfxlib.auditing.findings import evidence
from cfxlib.words import counted, short


def report_html(audit: dict[str, Any]) -> str:
    loader = PackageLoader("cfxlib.auditing", ".")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters |= {"short": short, "counted": counted, "evidence": evidence}
    pages.filters["percent"] = lambda share, digits=0: f"{share:z.{digits}%}"
    confusions = Counter((mistake["label"], mistake["said"]) for mistake in audit["mistakes"])
    numbers = {pair: number for number, (pair, _) in enumerate(confusions.most_common())}
    return pages.get_template("report.html").render(audit, counts=confusions, numbers=numbers)
