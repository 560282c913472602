"""Searching for rewrites that make a pipeline faster and leave its data alone."""
