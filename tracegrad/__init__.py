"""Write a function in ordinary NumPy, and get its derivatives and its machine code."""
