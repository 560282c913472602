"""Tables, in the order that their data flows.

`sheets` reads one file into Arrow, through `delimited` and `header` if it is text. `rows` joins the files of all
splits. `labels` finds the label, and `kinds` decides which of the `columns` each other one is, with `values` to parse
numbers and dates. `column_source` serves rows as they are or encoded, and `source` ties it all together.
"""
