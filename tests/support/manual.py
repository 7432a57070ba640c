"""Reads the README and the pages of docs/, and runs their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Where every example expects its server.
ADDRESS = "127.0.0.1:50051"


def text(page):
    return PAGES[page].read_text()


def blocks(page, language=r"\w*"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text(page), re.MULTILINE | re.DOTALL)
    return [code for named, code in found if re.fullmatch(language, named)]


def block(page, start):
    """The one block that starts like this."""
    (code,) = [each for each in blocks(page) if each.startswith(start)]
    return code


def run_python(code, server):
    """Gives the variables that it leaves."""
    assert ADDRESS in code
    variables = {}
    exec(code.replace(ADDRESS, server.address), variables)
    return variables
