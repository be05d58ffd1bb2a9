"""Work that goes through the store: attacks, scores, proofs, checkpoints and focal sets."""
