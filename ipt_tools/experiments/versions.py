"""When stored results are out of date: a hash of each learner's code, and two version numbers.

An edit to a learner changes its hash, and so invalidates its runs. The code that all learners share
is not hashed, since rewording one of its errors would then discard days of work. If an edit to it
changes what is computed, raise its version by hand. test_versions.py fails until you do.
"""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

import ipt
from ipt_tools.hashing import hash_value

# The version of the code that embeds an image or a text: the end of ipt.py, acceleration/ and
# data/embeddings.py.
ENCODER_VERSION = 1
# The version of the code that turns embeddings into metrics: ipt.py's evaluation,
# execution/inputs.py and execution/task.py.
RUN_VERSION = 1

IPT_FILE = Path(ipt.__file__)
# ipt.py is the method up to this banner, and shared code after it. Without the banner, all of the
# file is hashed, which can only rerun more than is needed.
SHARED_CODE_BANNER = b"# ---- 6 "
# These learners use only the shared code of ipt.py, so an edit to a loss of IPT spares their runs.
INDEPENDENT_OF_IPT = ("ipt_tools.rivals", "ipt_tools.plus", "ipt_tools.embedding_baselines")
SHARED_PACKAGE = "ipt_tools.acceleration"  # ENCODER_VERSION covers it.
LIBRARY_DIRECTORIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


@cache
def find_source_files(module: str) -> tuple[Path, ...]:
    """Find the source files of `module` and of its imports, except shared code and libraries."""
    ipt.require(get_source_file(module), f"{module} has no source file, so edits would be missed")
    # These packages are included even if they are installed in a library directory.
    own_packages = ("ipt", "ipt_tools", module.partition(".")[0])
    files: list[Path] = []
    queue = [module]
    for name in queue:
        file = get_source_file(name)
        if file is None or file in files or name.startswith(SHARED_PACKAGE):
            continue
        is_installed = any(file.is_relative_to(directory) for directory in LIBRARY_DIRECTORIES)
        if is_installed and name.partition(".")[0] not in own_packages:
            continue
        files.append(file)
        queue += list_imports(name, file)
    if module.startswith(INDEPENDENT_OF_IPT):
        return tuple(file for file in files if file != IPT_FILE)
    return tuple(files)


@cache  # A process keeps running the code that it imported, whatever is edited later.
def hash_code(files: tuple[Path, ...]) -> str:
    """Hash the code in `files`, ignoring comments, docstrings and formatting."""
    programs = []
    for file in files:
        source = file.read_bytes()
        if file == IPT_FILE:
            source = source.partition(SHARED_CODE_BANNER)[0]
        tree = ast.parse(source, optimize=2)  # optimize=2 drops docstrings.
        programs.append(ast.unparse(tree))  # A tree's own fields differ between Python versions.
    return hash_value(programs)


def list_imports(module: str, file: Path) -> Iterator[str]:
    """Yield each name that `module`, in `file`, imports. `from a import b` gives a and a.b."""
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)


def get_source_file(module: str) -> Path | None:
    """The .py file of `module`, or None if it has none."""
    try:
        origin = getattr(sys.modules.get(module), "__file__", None)
        origin = origin or getattr(find_spec(module), "origin", None)
    except ImportError, ValueError:  # `module` is an attribute of a module, or a notebook.
        return None
    return Path(origin) if origin and origin.endswith(".py") else None
