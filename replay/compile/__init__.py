"""Sources, lengths, text, arrivals and recipes, compiled into a trace."""
