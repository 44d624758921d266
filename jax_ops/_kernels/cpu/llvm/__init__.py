"""Writing LLVM IR in vectors, and making of it an image that `src/rows.cc` runs.

The IR is already in vectors, so no LLVM pass runs. The image is an attribute of the FFI call. It is
mapped when XLA loads the executable, and unmapped with it. The handler checks every buffer against
the image's header, and trusts the code itself, as XLA trusts a cached executable.
"""
