"""The `select` task, and the studies of BERMIN against its rivals."""
