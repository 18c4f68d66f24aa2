"""The loop IR, lowering into it, and the LLVM text that every target shares."""
