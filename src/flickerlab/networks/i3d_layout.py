"""The keys of I3D's tensors in `i3d_pretrained_400.pt`, in hashing order."""

STEM = ("Conv3d_1a_7x7", "Conv3d_2b_1x1", "Conv3d_2c_3x3")
STAGES = (
    ("Mixed_3b", "Mixed_3c"),
    ("Mixed_4b", "Mixed_4c", "Mixed_4d", "Mixed_4e", "Mixed_4f"),
    ("Mixed_5b", "Mixed_5c"),
)
BRANCHES = ("b0", "b1a", "b1b", "b2a", "b2b", "b3b")
UNITS = (*STEM, *(f"{block}.{branch}" for stage in STAGES for block in stage for branch in BRANCHES))
PARAMETER_NAMES = ("conv3d.weight", "bn.bias", "bn.running_mean", "bn.running_var")
"""DeepMind's batch norm has no scale, so the file's `bn.weight` are all ones and are not read."""
LOGITS_KEYS = ("logits.conv3d.weight", "logits.conv3d.bias")
KEYS = (*(f"{unit}.{part}" for unit in UNITS for part in PARAMETER_NAMES), *LOGITS_KEYS)
