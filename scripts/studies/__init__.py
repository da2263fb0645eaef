"""Studies that measure the library. They run from a checkout, and are not in the wheel."""
