"""TIG-SVQA (Li et al., arXiv 2412.18933): MOS prediction from frames weighted by temporal inconsistency."""
