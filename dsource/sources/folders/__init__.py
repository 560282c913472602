"""Formats with one file for each example: `pictures`, `texts` and `sounds`.

`classes` reads splits and classes from the folders' names, and `label_tables` joins that with the tables and lists
that name the files. Pictures may have `masks` instead, or `boxes` from `box_files`. `image_loader` decodes them.
"""
