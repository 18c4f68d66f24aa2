"""How large and how deep a program may be. docs/limits.md gives the reasons."""

MOST_AXES = 64  # as in NumPy
MOST_OPERATIONS = 1_000_000  # in one trace
# These two keep every walk inside Python's default limit on recursion.
MOST_NESTED_TRACES = 64
MOST_TREE_LEVELS = 100
