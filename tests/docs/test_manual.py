"""The pages, commands, options and settings that the README and the manual refer to all exist."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer

from histoatlas_assets.cli import app
from histoatlas_assets.study.settings import Settings
from tests.support.studies import run_cli

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def extract_anchors(text):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_every_page_is_linked():
    linked_pages, broken = {ROOT / "README.md"}, []
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            linked_pages.add(target)
            if not target.exists() or (anchor and anchor not in extract_anchors(PAGES[target])):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []
    assert set(PAGES) <= linked_pages


def test_commands_and_their_options_exist():
    lines = [line for text in PAGES.values() for line in re.findall(r"(?:^|`)histoatlas ([^`\n#\\]+)", text, re.M)]
    assert len(lines) > 20
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line)
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        valid_options = {
            "--help",
            *(name for option in command.params for name in [*option.opts, *option.secondary_opts]),
        }
        assert set(re.findall(r"--[\w-]+", line)) <= valid_options, line


def test_example_settings_are_valid():
    blocks = [tomllib.loads(block) for text in PAGES.values() for block in re.findall(r"```toml\n(.*?)```", text, re.S)]
    study_blocks = [block for block in blocks if set(block) & set(Settings.model_fields)]
    assert len(study_blocks) > 10
    for block in study_blocks:
        Settings.model_validate(block)


@pytest.mark.parametrize("section", Settings.model_fields)
def test_each_settings_section_is_documented(section):
    assert f"`[{section}]`" in PAGES[ROOT / "docs" / "inputs.md"]


def test_cli_version_matches_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert run_cli("--version") == f"histoatlas {project['version']}\n"
