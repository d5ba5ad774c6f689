"""The docs' code runs, their links resolve, and their table names every method."""

import inspect
import operator
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

import fedcomp
from fedcomp_simulations.benchmarks import methods_table
from fedcomp_simulations.workloads.digits import Digits
from fedcomp_simulations.workloads.workload import Schedule
from helpers import BUILT_IN

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def code_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda p: p.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "page.py").write_text("\n".join(code_in(page)))
    made = runpy.run_path(str(script)).values()
    assert any("fedcomp" in str(getattr(x, "__module__", x)) for x in made)


def test_commands_run(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for name in "before.pt", "after.pt":
        torch.save(torch.nn.Linear(100, 100).state_dict(), name)
    text = (ROOT / "docs" / "commands.md").read_text()
    lines = re.findall(r"^fedcomp (.+)", text, re.MULTILINE)
    lines += re.findall(r"`fedcomp (compare .+?)`", (ROOT / "README.md").read_text())
    assert len(lines) > 5
    for line in lines:
        assert command(*shlex.split(line)).out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_api_page_has_every_public_name_with_its_arguments():
    listed = dict(
        re.findall(r"^\| `([\w.]+)\(?(.*?)\)?` \|", (ROOT / "docs/api.md").read_text(), re.M)
    )
    for name in *fedcomp.__all__, *(f"testing.{name}" for name in fedcomp.testing.__all__):
        if arguments := listed[name]:
            found = operator.attrgetter(name)(fedcomp)
            signature = inspect.signature(found.__init__ if isinstance(found, type) else found)
            assert re.findall(r"\w+", arguments) == [p for p in signature.parameters if p != "self"]


def test_the_table_of_methods_is_current(tmp_path):
    def facts(text):
        """Each row's name, source and unbiasedness."""
        table = text.split("<!--")[1]
        return [row.split("|")[1:4] for row in table.splitlines()[3:]]

    written = (ROOT / "docs" / "methods.md").read_text()
    (page := tmp_path / "methods.md").write_text(written)
    methods_table.rewrite(page, methods_table.real_update(Digits(Schedule(2, 2, 1), 0), rounds=1))
    assert facts(page.read_text()) == facts(written)
    assert len(facts(written)) == len(BUILT_IN)
