import os

# As the command does, and before the libraries load. Their threads and pools would make each fork dearer.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
