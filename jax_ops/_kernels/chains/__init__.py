"""`fuse` between the user's jaxpr and the jobs: finding chains, and transforming them."""
