"""The file formats: traces, results and journals. Every module but `conform`, `hashes` and `seal` is its face.

Nothing is imported here, so that a worker can have `rows`, `journal` and `outcome` without pyarrow.
"""
