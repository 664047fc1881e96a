"""Terminal, Markdown, CSV and HTML views of analysed data."""
