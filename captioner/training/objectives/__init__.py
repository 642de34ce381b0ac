"""The built-in objectives. Each file defines one `objective`, in the same way as a plugin."""

from captioner.models.interface import Reading
from captioner.training.candidate_step import on_candidates
from captioner.training.candidates import Candidates
from captioner.training.references import on_references

__all__ = ["Candidates", "Reading", "on_candidates", "on_references"]
