"""Tables, in the order that their data flows.

`sheets` reads one file into Arrow: through `delimited` and `header` if it is text, and through `workbooks` or
`json_rows`. `rows` joins the files of all splits, and `roles` finds the columns that hold splits and ids. `kinds`
decides which of the `columns` each feature is. `column_source` serves rows as they are or encoded, and `source` ties it
all together.
"""
