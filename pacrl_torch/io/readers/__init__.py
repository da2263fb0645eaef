"""One reader for each family of files. Each gives named columns and interprets none."""
