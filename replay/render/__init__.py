"""Terminal, Markdown, CSV and HTML views. Each takes analysed data and gives text: none reads or writes a file.

`table`, `terminal`, `page` and `plots` are the parts. Each other module is the view of one command.
"""
