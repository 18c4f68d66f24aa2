"""Math functions as inline, branch-free code on float32 and float64 vectors of any width.

No result depends on the other lanes or on their number. docs/accuracy.md has the measured errors.
"""
