"""The tools around `ipt.py`: experiments, baseline methods, IPT+ and the `ipt` command."""

# These are lazy, since importing torch and scikit-learn would delay `ipt --help`.
lazy from ipt_tools.acceleration.fast_backbone import FastBackbone
lazy from ipt_tools.plus.estimator import IPTPlusClassifier
lazy from ipt_tools.plus.model import IPTPlus, load

__all__ = ["FastBackbone", "IPTPlus", "IPTPlusClassifier", "load"]
