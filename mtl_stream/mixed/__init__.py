"""The linear mixed model on small dense arrays: weighting, REML, GLS and BLUPs."""
