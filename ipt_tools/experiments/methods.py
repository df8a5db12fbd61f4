"""The specification of a method: a learner's class, its hyperparameters and the inputs it reads."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from types import ModuleType
from typing import Any

import ipt
from ipt import IPT, Config
from ipt_tools import rivals

# The fields of `Config` that IPT reads only if it tunes prompts.
PROMPT_SETTINGS = {
    "prompt_epochs",
    "prompt_rate",
    "prompt_offset",
    "pool_size",
    "prompt_length",
    "prompts_per_image",
    "key_weight",
}
# The fields of `Config` that IPT reads only if it has example prototypes.
EXAMPLE_SETTINGS = {"example_start", "example_batch", "similarity", "repeat_small_phases"}


@dataclass(frozen=True, eq=False)
class Method:
    """A learner with its hyperparameters. Each run constructs it as `make(**arguments)`.

    Attributes:
        key: The name by which --methods selects it.
        make: The learner's class or factory function, defined at the top level of a module.
        title: Its name in tables and figures. The default is `key`.
        arguments: Keyword arguments of `make`: JSON values, or dataclasses of them.
        stores: A description of what the learner stores between phases.
        names: Whether `learn` gets `text`, the text embeddings of the class names.
        images: Whether `make` gets `backbone`, and the learner reads images, not embeddings.
        joint: Whether it learns all classes in one phase.
        paper: The key of the paper's row to compare it with, if there is one.
        intermediate: Whether intermediate-layer features follow each embedding. `make` then
            gets their dimension as `inner`.
        locked: The settings that no flag overrides, since they define the method or are unused.
        copy_of_ipt: Whether `make` is the class `IPT` of a user's copy of ipt.py.

    Raises:
        TypeError: If `make` is not a top-level class or function.
    """

    key: str
    make: Callable[..., Any]
    title: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    stores: str = ""
    names: bool = False
    images: bool = False
    joint: bool = False
    paper: str = ""
    intermediate: bool = False
    locked: Collection[str] = ()
    copy_of_ipt: bool = False

    def __post_init__(self) -> None:
        # A lambda or a closure can change through captured variables, which no record would show.
        if "<" in getattr(self.make, "__qualname__", "<unnamed>"):
            raise TypeError(
                f"make of the method {self.key!r} must be a top-level class or function, "
                f"got {self.make!r}. Pass its hyperparameters as `arguments`."
            )

    @property
    def config(self) -> Config | None:
        """The `Config` of IPT or of a copy of IPT, and None for any other learner."""
        if self.make is not IPT and not self.copy_of_ipt:
            return None
        return self.arguments.get("config") or Config()

    @property
    def is_built_in(self) -> bool:
        """Whether the learner is defined in this project, and not by a user."""
        return self.make.__module__.partition(".")[0] in ("ipt", "ipt_tools")

    @property
    def reads_embeddings(self) -> bool:
        """Whether it needs frozen-backbone embeddings. IPT does, even when it tunes prompts."""
        return self.config is not None or not self.images

    @property
    def settings(self) -> dict[str, Any]:
        """The `arguments`, with each dataclass among them replaced by its fields."""
        values: dict[str, Any] = {}
        for name, value in self.arguments.items():
            values |= vars(value) if is_dataclass(value) else {name: value}
        return values

    def filter_overrides(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the `overrides` of those settings that this method has and does not lock."""
        unlocked = self.settings.keys() - self.locked
        return {name: value for name, value in overrides.items() if name in unlocked}

    def with_overrides(self, overrides: Mapping[str, Any]) -> Method:
        """Copy the method, applying the `overrides` that `filter_overrides` keeps."""
        overrides = self.filter_overrides(overrides)
        arguments: dict[str, Any] = {}
        for name, value in self.arguments.items():
            if is_dataclass(value) and not isinstance(value, type):
                fields = {key: overrides[key] for key in overrides if key in vars(value)}
                try:
                    arguments[name] = replace(value, **fields)
                except TypeError as error:  # A flag's value has the wrong type: a user error.
                    raise ValueError(str(error)) from error
            else:
                arguments[name] = overrides.get(name, value)
        return replace(self, arguments=arguments)


def variant(
    key: str,
    title: str,
    paper: str = "",
    names: bool = True,
    module: ModuleType = ipt,
    **overrides: Any,
) -> Method:
    """Define a variant of IPT. `key`, `title`, `paper` and `names` are the fields of `Method`.

    Args:
        module: The module that defines `IPT` and `Config`: `ipt`, or an edited copy of it.
        **overrides: Fields of `Config`. They define the variant, so flags do not change them.
    """
    config = module.Config(**overrides)
    locked = {"prompts", *overrides}
    if not config.prompts:
        locked |= PROMPT_SETTINGS
    if config.examples_per_class == 0:
        locked |= EXAMPLE_SETTINGS
    return Method(
        key,
        module.IPT,
        title,
        {"config": config},
        names=names,
        images=config.prompts,
        paper=paper,
        locked=locked,
        copy_of_ipt=module is not ipt,
    )


def make_joint_method(method: Method, key: str, title: str, paper: str) -> Method:
    """A copy of `method` that learns all classes at once: the paper's "Upper Bound"."""
    return replace(method, key=key, title=title, paper=paper, joint=True)


def make_fine_tuning_method(title: str, has_exemplars: bool = True) -> Method:
    """Wrap `rivals.BASELINES[title]` as a method, whose key is `title` in lowercase."""
    make = rivals.BASELINES[title]
    key = title.lower()
    stores = "a tuned backbone, exemplar images" if has_exemplars else "a tuned backbone"
    locked = () if has_exemplars else ("exemplars_per_class",)
    arguments = {"settings": rivals.Settings()}
    return Method(key, make, title, arguments, stores, images=True, paper=key, locked=locked)
