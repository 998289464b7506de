"""Runs the manual's `python` blocks, and follows its links. Each page continues the README's example."""

import contextlib
import io
import os
import re
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# What a page takes for granted, beyond the README's names.
GIVEN = {
    "planning.md": """
from support.llama import Block, Config, Llama

config = Config(width=32, layers=1, vocab=32)
policy = fshard.ModuleWrapPolicy({Block})
batch = (torch.zeros(128, 4, dtype=torch.int64),) * 2
loss_of = lambda params, batch: functional_call(model, params, batch)
meta_params = dict(Llama(config).to("meta").named_parameters())
""",
}
NEEDS = dict.fromkeys(("context.md", "experts.md", "generation.md", "models.md"), "transformers")
NEEDS |= {"planning.md": "scipy", "migrating.md": "accelerate", "quantized.md": "bitsandbytes"}


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    """Each block's source, moved down to its line so that a traceback points into the page."""
    text = read(page)
    found = (match for match in FENCE.finditer(text) if match[1] == "python")
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


@contextlib.contextmanager
def files_written(folder):
    """Collects the files in `folder` that Python opens for writing, which leaves out `torch.save`'s."""
    written, original = set(), io.open

    def noting(file, mode="r", *args, **kwargs):
        if set(mode) & set("wxa+") and not isinstance(file, int):
            path = Path(os.fsdecode(file)).resolve()
            if path.is_relative_to(folder):
                written.add(str(path.relative_to(folder)))
        return original(file, mode, *args, **kwargs)

    with mock.patch("builtins.open", noting), mock.patch("io.open", noting):
        yield written


def run(page, folder):
    sources = [(README, block) for block in blocks(README)]
    if page != README:
        sources += [("<given>", GIVEN.get(page.name, "")), *((page, block) for block in blocks(page))]
    names = {"__name__": "manual"}
    # These ranks have only Gloo, even on a machine with GPUs.
    on_cpu = mock.patch("fshard.runtime.ranks.mesh.default_device_type", lambda: "cpu")
    with contextlib.chdir(folder), on_cpu, files_written(folder) as written:
        for path, source in sources:
            exec(compile(source, path, "exec"), names)
    return written


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(ranks, page, tmp_path):
    if page.name in NEEDS and find_spec(NEEDS[page.name]) is None:
        pytest.skip(f"needs {NEEDS[page.name]}")
    first, second = ranks(2).run(run, page, tmp_path)
    if NEEDS.get(page.name) == "accelerate":  # it leaves settings in its modules and the environment
        ranks(2).close()
    assert not first & second, "one rank can empty such a file while the other reads it"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", read(page)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page_and_example():
    listed = {ROOT / name for name, _ in links(README)}
    assert not {*PAGES[1:], *(ROOT / "examples").glob("*.py")} - listed
