"""The simulated server. It imports no other folder, so a parser's bug cannot cancel itself."""
