"""Every Python example in the docs runs. The README's runs with nothing but a copy of ipt.py."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from ipt_tools.tests.helpers import ROOT
from test_ipt import make_images

PAGE_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES_BY_PAGE = {
    path.name: examples
    for path in PAGE_PATHS
    if (examples := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.download
@pytest.mark.parametrize("page", EXAMPLES_BY_PAGE)
def test_docs_examples_run(tmp_path, page):
    for label, name in enumerate(["cat", "dog", "owl"]):
        directory = tmp_path / "photos" / name
        directory.mkdir(parents=True)
        images, _ = make_images([label], count=2)
        for index, image in enumerate(images):
            image.save(directory / f"{index}.jpg")
    shutil.copy(tmp_path / "photos" / "owl" / "1.jpg", tmp_path / "new.jpg")
    shutil.copy(ROOT / "ipt.py", tmp_path)
    (tmp_path / "example.py").write_text("\n".join(EXAMPLES_BY_PAGE[page]), "utf-8")

    is_readme = page == "README.md"
    environment = os.environ | {"PYTHONPATH": "" if is_readme else str(ROOT)}
    process = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    if is_readme:
        assert process.stdout.split() == [b"['owl']"]
