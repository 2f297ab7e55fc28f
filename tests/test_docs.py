"""The manual against the code."""

import inspect
import re
import runpy

import pytest
import yaml

import negaposi_recipe
from negaposi_recipe.config.fields import flatten_keys
from negaposi_recipe.config.loader import list_shipped_configs, read_defaults
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_reference_has_every_key_with_its_default():
    page = (ROOT / "docs/config.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|.*\| (.+) \|$", page, re.M)
    assert {key: yaml.safe_load(default) for key, default, _ in rows} == flatten_keys(read_defaults())
    assert "None" not in [meaning for *_, meaning in rows]
    script = runpy.run_path(str(ROOT / "scripts/write_config_reference.py"))
    assert page == script["render_page"](), "run scripts/write_config_reference.py"


@pytest.mark.parametrize("name", negaposi_recipe.__all__)
def test_the_api_page_has_each_signature(name):
    parameters = inspect.signature(getattr(negaposi_recipe, name)).parameters.values()
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert f"`{name}{signature}`" in (ROOT / "docs/api.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_names_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert set(re.findall(r"--config ([a-z][a-z0-9_]*)(?=[\s`])", text)) <= list_shipped_configs().keys()
