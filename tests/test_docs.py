"""The docs' code samples and the examples run as written, apart from the tutorial's size."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import command, python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    "new_estimator.py": r"SwitchDR +0\.[2-9]",
    "tune_dso_bandwidth.py": r"optimality 0\.[4-9]",
    "tune_interval_estimation.py": r"cumulative_reward .*theta.*\nfinal_value .*theta",
    "with_minari.py": r"20 episodes.*This movie is a",
    "with_stable_baselines3.py": r"optimality 0\.[1-9]",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_samples_run(page, tmp_path):
    if page.name == "tutorial.md":
        for line in "".join(blocks(page, "sh")).splitlines():
            command(*shlex.split(re.sub(r"--rows \d+", "--rows 600", line))[1:], cwd=tmp_path)
    assert python("-c", "\n".join(blocks(page, "python")), cwd=tmp_path).stdout


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    assert re.search(EXAMPLES[example.name], python(example, cwd=tmp_path).stdout)


def test_the_demo_prints_values_and_sentences():
    printed = command("demo", "--rows", "1500").stdout
    assert re.search(r"DSO +-?\d\.\d+", printed) and printed.count("This movie is a") == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
