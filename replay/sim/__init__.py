"""The simulated server. It imports no other folder, so a parser's bug cannot cancel itself.

The face is three modules: `settings`, `server` (in this process) and `child` (in another).
"""
