"""Evidence in, Verdict out. Every way in gathers the one, and everything else reads the other."""
