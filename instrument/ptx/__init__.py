"""PTX: its syntax, one table of its instructions, and their meaning as LLVM IR."""
