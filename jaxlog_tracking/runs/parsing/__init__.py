"""Reading a CSV file of metrics, whether the tracker, another logger or a spreadsheet saved it.

`blocks` decodes the file, `header` finds the columns, `cells` turns lines into numbers, with `numbers` for
local spellings, and `table` puts the rows in order.
"""
