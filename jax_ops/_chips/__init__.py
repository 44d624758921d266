"""What each Ascend product accepts, and the checks and reports made from that."""
