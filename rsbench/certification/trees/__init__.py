"""Exact proofs for decision trees and their ensembles."""
