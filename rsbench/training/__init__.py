"""One training loop for all competitors."""
