"""Finding subgroups: penalties, ADMM, the lambda path, refinement and selection."""
