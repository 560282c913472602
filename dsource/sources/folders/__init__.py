"""Formats with one file for each example: `pictures`, `masks`, `texts` and `sounds`.

`classes` reads splits and classes from the folders' names, and `label_tables` joins that with the tables and lists
that name the files. `image_loader` decodes pictures inside a pipeline.
"""
