"""The row compiler: from a row program, through LLVM, to a kernel that `src/rows.cc` runs."""
