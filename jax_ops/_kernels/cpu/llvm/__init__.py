"""Writing LLVM IR in vectors, and making of it an image that `src/rows.cc` runs."""
