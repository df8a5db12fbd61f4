"""The LaTeX tables and the PDF figure, which paste into a paper."""

import re
import shutil
import statistics
import subprocess
from dataclasses import replace
from itertools import batched, product
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text

import run_experiments
from ipt_tools.experiments.reporting.latex_text import T1_CHARACTERS, escape_text
from ipt_tools.tests.helpers import (
    delete_output_files,
    read_cells,
    read_output_file,
    read_phases_csv,
    write_embeddings,
)
from test_ipt import make_embeddings

FLAGS = "--data my_files/e.npz --methods mean lda logistic plus"


@pytest.fixture
def generate_latex(run_experiment):
    """A function that runs a command and returns its LaTeX without comments.

    The classes in my_files/e.npz overlap, so that the methods differ in accuracy.
    """
    Path("my_files").mkdir()
    embeddings, _ = make_embeddings(range(4))
    train_noise, test_noise = np.random.default_rng(0).normal(scale=2, size=(2, 48, 16))
    write_embeddings("my_files/e.npz", train=embeddings + train_noise, test=embeddings + test_noise)

    def run_and_read(flags):
        delete_output_files()
        assert run_experiment(flags) == 0
        lines = read_output_file(".tex").splitlines()
        return "\n".join(line for line in lines if not line.startswith("%"))

    return run_and_read


def get_row_cells(source, title):
    """Return the cells of the first row in `source` that has this `title`."""
    line = next(line for line in source.splitlines() if line.startswith(f"{title} & "))
    return line.removesuffix(r" \\").split(" & ")[1:]


def test_latex_has_both_accuracies_with_the_best_incremental_one_in_bold(generate_latex):
    source = generate_latex(FLAGS)
    assert re.findall(r"\\(\w+)rule", source)[:5] == ["top", "cmid", "cmid", "mid", "bottom"]
    labels = set(re.findall(r"\\label\{tab:[\w-]+\}", source))
    assert len(labels) == 2  # The second table has the drift rate.
    assert get_row_cells(source, "Method") == ["AIA", "Final"] * 2

    means = {
        (cell["method"], cell["setting"], cell["metric"]): cell["mean"] for cell in read_cells()
    }
    titles = ["Nearest class mean", "Linear discriminant", "IPT+ [ours]"]
    for index, (setting, metric) in enumerate(product(["PHI 2", "PNI 4"], ["AIA", "final"])):
        accuracies = {title: float(means[title, setting, metric]) for title in titles}
        for title, accuracy in accuracies.items():
            expected = f"{accuracy:.2f}"
            if accuracy == max(accuracies.values()):
                expected = rf"\textbf{{{expected}}}"
            assert get_row_cells(source, title.removesuffix(" [ours]"))[index] == expected
    assert "textbf" not in get_row_cells(source, "Nearest class mean")[0]
    joint_accuracy = f"{float(means['Joint logistic', 'PHI 2', 'final']):.2f}"
    assert get_row_cells(source, "Joint logistic") == ["--", joint_accuracy] * 2


def test_latex_has_paths_only_in_comments(generate_latex):
    Path("my_files/order.txt").write_text("3\n1\n2\n0")
    source = generate_latex(f"{FLAGS} --per-class 5 --held-out --orders my_files/order.txt")
    assert not re.search("files|order.txt|ours|Your|npz", source)
    for phrase in "Scaled down", "a random fifth", "Class orders: 1 custom.":
        assert phrase in get_caption(source)
    for phrase in "my_files/e.npz", "my_files/order.txt", "[ours]", "--per-class 5":
        assert phrase in read_output_file(".tex")


def test_caption_lists_every_nonstandard_setting(generate_latex):
    flags = "--table 2 --methods ipt --increment 6 --set scale=1 epochs=1 --per-class 2"
    caption = get_caption(generate_latex(flags))
    expected = "per-class 2, swap-backbone tiny, weights tiny tiny.pt, scale=1, epochs=1."
    assert f"Non-standard settings: {expected}" in caption
    assert "Non-standard" not in generate_latex("--data my_files/e.npz --methods mean")


def test_latex_has_a_dagger_only_on_cells_that_lack_a_selected_order(generate_latex):
    generate_latex("--data my_files/e.npz --methods mean --orders podnet1")
    generate_latex("--data my_files/e.npz --methods lda --orders podnet1 podnet2")
    source = generate_latex(
        "--data my_files/e.npz --methods mean lda --orders podnet1 podnet2 --report"
    )
    assert all("dagger" in cell for cell in get_row_cells(source, "Nearest class mean"))
    assert not any("dagger" in cell for cell in get_row_cells(source, "Linear discriminant"))
    assert "only some of the orders" in get_caption(source)

    assert "dagger" not in generate_latex(
        "--data my_files/e.npz --methods mean lda --orders podnet1"
    )


def get_caption(source):
    return re.search(r"\\caption\{(.*)\}", source)[1]


@pytest.mark.parametrize(
    ("flags", "expected_headings"),
    [("", ["PHI", "PNI"]), ("--protocol PNI", ["PNI"]), ("--increment 2", ["Inc$"])],
)
def test_caption_defines_only_the_protocols_of_its_columns(
    generate_latex, flags, expected_headings
):
    caption = get_caption(generate_latex(f"--data my_files/e.npz --methods mean {flags}"))
    assert re.findall(r"PHI|PNI|Inc\$", caption) == expected_headings


def test_caption_describes_class_orders_without_their_keys(generate_latex):
    flags = "--table 2 --methods mean --increment 3 --orders podnet1 podnet3 seed1993"
    assert "Class orders: PODNet's (no.~1, 3); random (seed 1993)." in get_caption(
        generate_latex(flags)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\N{GREEK SMALL LETTER ALPHA}-IPT", r"\ensuremath{\alpha}-IPT"),
        ("Λ_1", r"\ensuremath{\Lambda}\_1"),
        ("cafe\N{COMBINING ACUTE ACCENT} ± 1", r"café $\pm$ 1"),
        ("Ж", r"\iptchar{Ж}{0416}"),
        ("alpha", "alpha"),
    ],
)
def test_escape_text_converts_unicode(text, expected):
    assert escape_text(text) == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_latex_compiles_with_any_title_and_order_file_name(generate_latex, monkeypatch):
    alphabets = "".join(map(chr, range(0x20, 0x460))) + "中🙂" + T1_CHARACTERS
    titles = ["".join(characters) for characters in batched(alphabets, 200, strict=False)]
    methods = [replace(run_experiments.MEAN, key=f"m{i}", title=t) for i, t in enumerate(titles)]
    monkeypatch.setattr(run_experiments, "FIXED", [run_experiments.PLUS, *methods])
    Path("порядок.txt").write_text("3\n1\n2\n0")
    flags = f"{FLAGS} {' '.join(method.key for method in methods)} --increment 2"
    generate_latex(f"{flags} --orders порядок.txt")
    generate_latex(f"{flags} --orders порядок.txt seed1 --report")

    source = read_output_file(".tex")
    packages = re.search(r"\\usepackage\{.*\}", source)[0]
    parts = [r"\documentclass{article}", packages, r"\begin{document}", source, r"\end{document}"]
    Path("paper.tex").write_text("\n".join(parts), "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout
    assert "Overfull" not in result.stdout


def test_accuracy_pdf_has_a_band_of_one_standard_deviation(generate_latex, saved_figures):
    generate_latex("--data my_files/e.npz --methods mean --increment 1 --orders seed1 seed2 seed3")
    accuracies = [float(row["accuracy"]) for row in read_phases_csv() if row["classes"] == "2"]
    deviation = statistics.stdev(accuracies)
    assert deviation > 1
    (band,) = saved_figures["pdf"][0].axes[0].collections
    limits = sorted({y for x, y in band.get_paths()[0].vertices if x == 2})
    mean = statistics.mean(accuracies)
    assert limits == pytest.approx([mean - deviation, mean + deviation], abs=1e-3)


def test_accuracy_pdf_has_no_title_flags_or_paths(generate_latex, saved_figures):
    generate_latex(f"{FLAGS} --per-class 5")
    (figure,) = saved_figures["pdf"]
    texts = [text for text in figure.findobj(Text) if text.get_text()]
    assert figure.get_suptitle() == ""
    assert {"PHI 2", "IPT+"} <= {text.get_text() for text in texts}
    assert not any(re.search("files|npz|--|ours|Your", text.get_text()) for text in texts)
    assert figure.get_figwidth() == 3.25
    assert min(text.get_fontsize() for text in texts) >= 7


def test_figures_render_as_png_and_vector_pdf(generate_latex, rendering):
    generate_latex("--data my_files/e.npz --methods mean --increment 2")
    pdf = next(Path("results").glob("*.pdf")).read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Subtype /Image" not in pdf
    assert b"/Type3" not in pdf
    assert next(Path("results").glob("*.png")).read_bytes().startswith(b"\x89PNG")
