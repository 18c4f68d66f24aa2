"""Math functions as inline code on float32 and float64 vectors of any width.

Only rare arguments and a few special functions branch.
No result depends on the other lanes or on their number. docs/accuracy.md has the measured errors.
"""
