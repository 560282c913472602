"""The checks for data that is silently wrong: one per file in `checks`, over evidence that is gathered once."""
